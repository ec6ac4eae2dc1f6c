"""Predictions back into the tools, and finding bad labels."""

import csv
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

from mmseg_volo_lite.labels.formats.tracing import Prediction
from mmseg_volo_lite.labels.scheme import Scheme
from mmseg_volo_lite.predict.annotating import FORMATS, AnnotationWriter
from tests.annotations.making import geotiff, photos, prepared
from tests.running import metrics, refusal, run

SCHEME = Scheme.from_meta(dict(classes=["background", 'a & <b> "c"', "图: 1"]))


def blobs(seed, size, grain):
    """Three classes, with holes, islands and specks."""
    field = np.random.default_rng(seed).random((size[0] // grain + 2, size[1] // grain + 2, 3))
    mask = cv2.resize(field, size[::-1], interpolation=cv2.INTER_CUBIC).argmax(2).astype(np.uint8)
    mask[0, :3] = range(3)
    return mask


def written(folder, format, masks):
    writer = AnnotationWriter(format, folder, SCHEME, list(masks))
    for name, mask in masks.items():
        photos(folder / "images", f"{name}.png", size=mask.shape)
        SCHEME.write_mask(file := folder / f"{name}.png", mask)
        writer.add(Prediction(folder / f"images/{name}.png", name, file, SCHEME))
    writer.close()
    return folder / format


@pytest.mark.parametrize("format", FORMATS)
@given(
    st.integers(0, 999),
    st.tuples(st.integers(1, 150), st.integers(3, 150)),
    st.sampled_from([1, 4, 12, 60]),
)
def test_masks_come_back(format, tmp_path_factory, seed, size, grain):
    folder, masks = (
        tmp_path_factory.mktemp("trip"),
        dict(a=blobs(seed, size, grain), b=np.zeros(size, np.uint8)),
    )
    got = prepared(folder / "images", written(folder, format, masks), out=folder / "out")
    assert (got["b"] == "background").all()
    for number, name in enumerate(SCHEME.classes[1:], 1):
        want, found = masks["a"] == number, got["a"] == name
        assert (want & found).sum() >= (0.9 if format == "yolo" else 0.98) * (want | found).sum()


def test_pycocotools_reads_our_file_and_a_disc_has_few_points(tmp_path):
    mask = cv2.circle(blobs(0, (300, 400), 20), (150, 150), 120, 0, -1)
    coco = COCO(
        written(tmp_path, "coco", dict(a=cv2.circle(mask, (150, 150), 100, 1, -1)))
        / "annotations.json"
    )
    drawn = np.zeros_like(mask)
    for shape in coco.anns.values():
        drawn[coco.annToMask(shape) > 0] = shape["category_id"]
    assert (drawn == mask).mean() > 0.99 and len(coco.anns[1]["segmentation"][0]) < 2 * 100


def test_gdal_reads_a_scenes_polygons_in_place_and_without_seams(trained, shapes, here):
    photo = np.array(Image.open(next((shapes / "images/val").iterdir())))
    geotiff("scene.tif", np.tile(photo, (5, 2, 1)).transpose(2, 0, 1))
    assert (
        run("predict", trained, "scene.tif", "--scale", "keep", "--out", "o", "--format", "geojson")
        == 0
    )
    meta, _, polygons, (names,) = pyogrio.raw.read("o/geojson/scene.geojson")
    classes = json.loads((shapes / "dataset.json").read_text())["classes"]
    with rasterio.open("o/masks/scene.tif") as file:
        mask, bounds = file.read(1), shapely.box(*file.bounds)
    assert (
        meta["crs"] == "EPSG:32632"
        and len(names)
        and bounds.covers(shapely.from_wkb(polygons)).all()
    )
    for name in set(names):
        is_it = (mask == classes.index(name)).view(np.uint8)
        assert np.sum(names == name) == cv2.connectedComponents(is_it, connectivity=4)[0] - 1
    assert np.array_equal(prepared("scene.tif", "o/geojson")["scene"], np.array(classes)[mask])


@pytest.mark.parametrize("format", ["labelme", "coco"])
def test_a_correction_is_never_replaced(format, trained, shapes, here, capsys):
    words = ("predict", trained, shapes / "images/val", "--out", "o", "--format", format)
    assert run(*words) == run(*words) == 0
    file = next(Path("o", format).glob("*.json"))
    file.write_text(corrected := json.dumps(json.loads(file.read_text()), indent=2))
    assert "edited" in refusal(capsys, *words) and file.read_text() == corrected


def test_one_file_for_all_images_loses_none(trained, shapes, here, capsys):
    first, second, _ = sorted((shapes / "images/val").iterdir())
    assert run("predict", trained, first, "--out", "o", "--format", "cvat") == 0
    assert first.stem in refusal(
        capsys, "predict", trained, second, "--out", "o", "--format", "cvat"
    )


def test_the_least_confident_images_are_listed(trained, shapes, here, capsys):
    assert run("predict", trained, shapes / "images/val", "--out", "o", "--confidence") == 0
    listed = [Path(line.split()[0]).stem for line in capsys.readouterr().out.splitlines()[-3:]]
    assert listed == sorted(listed, key=lambda x: np.mean(Image.open(f"o/confidence/{x}.png")))


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_bad_labels_rank_first_and_names_stay_text(here):
    Path("d").mkdir(), Path("d/dataset.json").write_text(json.dumps(dict(classes=SCHEME.classes)))
    good, speck = blobs(0, (60, 60), 12), np.zeros((60, 60), np.uint8)
    speck[0, 0] = 1
    pairs = {
        "=1+1": (good[:, ::-1], good),
        "blank": (0 * good, good),
        "good": (good, good),
        "speck": (0 * good, speck),
    }
    for name, both in pairs.items():
        for folder, mask in zip(("labels", "masks"), both):
            SCHEME.write_mask(Path(folder, f"{name}.png"), mask)
    assert run("score", "masks", "labels", "--dataset", "d") == 0
    rows = rows_of("per_image.csv")
    assert [row["image"] for row in rows] == ["blank.png", "'=1+1.png", "speck.png", "good.png"]
    assert float(rows[0]["Recall background"]) == pytest.approx(100 * np.mean(good == 0), abs=0.01)
    Path("per_image.csv").write_text("mine")
    assert (
        run("score", "masks", "labels", "--dataset", "d") == 0
        and Path("per_image.csv").read_text() == "mine"
    )


@pytest.mark.parametrize("with_config", [False, True])
def test_the_training_split_can_be_scored(with_config, trained, shapes, here):
    shutil.copytree(trained, "run")
    assert run("test", *["run/config.py"] * with_config, "run", "--split", "train") == 0
    assert {row["image"] for row in rows_of("run/test_on_train/per_image.csv")} == {
        x.name for x in (shapes / "images/train").iterdir()
    }
    scores = metrics(Path("run/test_on_train"))
    iou, dice = (max(scores[key].values()) for key in ("IoU", "Dice"))
    assert dice == pytest.approx(200 * iou / (100 + iou))
