"""Files as the tools wrote them, judged by their owners' own rasters and by pycocotools."""

import json
import shutil
from collections import Counter

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image
from pycocotools.coco import COCO
from rasterio import warp

from tests.annotations.making import photos, prepared
from tests.running import refusal

pytestmark = pytest.mark.usefixtures("here")


def test_labelme(labelled):
    folder = labelled / "labelme"
    names = np.array(
        (folder / "labels.txt").read_text().split("\n")[1:] + ["(ignored)"] * 235, object
    )
    names[0] = "background"
    got = prepared(folder / "annotated", folder / "annotated")
    assert len(got) == 3
    for stem, labels in got.items():
        assert (
            labels == names[np.array(Image.open(folder / f"expected/{stem}.png"))]
        ).mean() > 0.999


def test_labelmes_primitives(labelled):
    (labels,) = prepared(labelled / "labelme/primitives", labelled / "labelme/primitives").values()
    areas = Counter(labels.ravel())
    assert labels.shape == (450, 560) and len(areas) == 8
    assert areas["rectangle"] == 101 * 101 + 152 * 103
    assert areas["circle"] == pytest.approx(np.pi * (30**2 + 41**2), rel=0.03)


@pytest.mark.parametrize("folder", ["coco-rle", "coco-polygons"])
def test_coco(folder, labelled):
    (file,) = (labelled / folder).rglob("*.json")
    got, coco = prepared(labelled / folder / "images", file), COCO(file)
    for image in coco.imgs.values():
        want = np.full((image["height"], image["width"]), "background", object)
        for shape in coco.imgToAnns[image["id"]]:
            want[coco.annToMask(shape) > 0] = coco.cats[shape["category_id"]]["name"]
        assert np.array_equal(got[image["file_name"].removesuffix(".jpg")], want)


def test_coco_s_run_lengths_give_their_owners_masks(labelled):
    (file,) = (labelled / "coco-rle").glob("*.json")
    names = {own["id"]: own["name"] for own in json.loads(file.read_text())["categories"]}
    got = prepared(labelled / "coco-rle/images", file)
    assert len(got) == 2
    for stem, labels in got.items():
        want = np.array(Image.open(labelled / f"coco-rle/expected/{stem}.png"))
        assert (labels == np.vectorize(names.get)(want, "background")).mean() > 0.999


def test_yolo_finds_its_names(labelled):
    got = prepared(labelled / "yolo/images", labelled / "yolo/labels")
    assert len(got) == 8 and all({*x.ravel()} == {"background", "Pothole"} for x in got.values())


def test_cvat_names_what_it_leaves_out(labelled, capsys):
    photos("images", "2007_000515.jpg", "2007_000528.jpg", "2007_000529.jpg", size=(375, 500))
    photos("images", "2007_000549.jpg", size=(500, 375))
    got = prepared("images", labelled / "cvat")
    assert "1 tag, 2 cuboid" in capsys.readouterr().out
    assert np.sum(got["2007_000515"] == "Other object") == pytest.approx(259.07 * 254.03, rel=0.01)
    assert got["2007_000528"][150, 250] == "cat"


def test_label_studio(labelled):
    photos("images", "000000000025.jpg", size=(426, 640))
    (labels,) = prepared("images", labelled / "label-studio/polygons.json").values()
    (task,) = json.loads((labelled / "label-studio/polygons.json").read_text())
    points = np.multiply(task["annotations"][0]["result"][0]["value"]["points"], (6.4, 4.26))
    assert np.sum(labels == "Airplane") == pytest.approx(shapely.Polygon(points).area, rel=0.01)


def moved(file, crs, suffix):
    meta, _, shapes, values = pyogrio.raw.read(file)
    shapes = shapely.transform(
        shapely.from_wkb(shapes),
        lambda xy: np.column_stack(warp.transform(meta["crs"], crs, *xy.T)),
    )
    out = file.stem + suffix
    pyogrio.raw.write(
        out, shapely.to_wkb(shapes), values, meta["fields"], geometry_type="Polygon", crs=crs
    )
    return out


MOVES = pytest.mark.parametrize(
    "move",
    [None, ("EPSG:4326", ".geojson"), ("EPSG:3857", ".gpkg"), ("EPSG:5070", ".shp")],
    ids=str,
)


@MOVES
@pytest.mark.filterwarnings("ignore")  # a shapefile shortens field names; the judge has no place
def test_buildings(move, labelled):
    file = labelled / "buildings/buildings.geojson"
    (labels,) = prepared(
        labelled / "buildings/scene.tif", moved(file, *move) if move else file
    ).values()
    with rasterio.open(labelled / "buildings/expected.tif") as expected:
        assert np.array_equal(labels == "buildings", expected.read(1) > 0)


@MOVES
def test_sparse_land_cover(move, labelled, here):
    file, scene = labelled / "land-cover/training_data.shp", labelled / "land-cover/scene.gtif"
    (labels,) = prepared(
        scene, moved(file, *move) if move else file, "--field", "id", "--unlabelled", "ignore"
    ).values()
    assert [np.sum(labels == name) for name in "12345"] == [383, 16, 145, 106, 68]
    assert min(json.loads((here / "out/dataset.json").read_text())["train_pixels"]) > 0


def test_a_rasters_no_data_value_is_asked_about(labelled, capsys):
    both = labelled / "land-cover/scene.gtif", labelled / "land-cover/expected.gtif"
    assert "--unlabelled" in refusal(capsys, "prepare", *both, "--out", "out")
    for choice, others in dict(ignore=0, background=61_782).items():
        (labels,) = prepared(*both, "--unlabelled", choice).values()
        assert [np.sum(labels == name) for name in ("background", "1", "5")] == [others, 383, 68]
        shutil.rmtree("out")
