"""Scenes as training data."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from mmseg_volo import Predictor
from mmseg_volo_lite.images import scenes
from mmseg_volo_lite.images.pictures import read_image
from mmseg_volo_lite.labels.scheme import stored_scheme
from mmseg_volo_lite.prepare import splitting
from tests.annotations.making import geotiff, photos, prepared
from tests.running import refusal, run

pytestmark = pytest.mark.usefixtures("here")
RANDOM = np.random.default_rng(0)


def blocks(height, width, side=10):
    return (
        RANDOM.integers(3, size=(height // side, width // side), dtype=np.uint8)
        .repeat(side, 0)
        .repeat(side, 1)
    )


def tiles(split):
    return sorted(Path("out/images", split).iterdir())


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("bands", "dtype"), [(1, "uint16"), (3, "uint8"), (4, "uint8"), (7, "float32")]
)
def test_tiles_hold_the_scenes_pixels_labels_and_place(bands, dtype, on_disk, monkeypatch):
    if on_disk:
        monkeypatch.setattr(scenes, "LARGEST_WHOLE", 0)
    pixels = RANDOM.integers(1, 250, (bands, 230, 310)).astype(dtype)
    pixels[:, :20, :30] = 0
    geotiff("scene.tif", pixels, nodata=0), geotiff("labels.tif", labels := blocks(230, 310))
    assert np.array_equal(prepared("scene.tif", "labels.tif")["scene"], labels.astype(str))
    kind = stored_scheme(Path("out")).image_format
    whole = read_image(Path("scene.tif"), kind)
    assert kind.bands == bands
    for tile in tiles("train") + tiles("val"):
        with rasterio.open(tile) as file:
            top, left = (
                (5_000_000 - int(file.bounds.top)) // 2,
                (int(file.bounds.left) - 500_000) // 2,
            )
            assert np.array_equal(
                read_image(tile, kind), whole[top : top + file.height, left : left + file.width]
            )


def test_two_dates_of_one_place_hold_out_the_same_side():
    for date in "may", "june":
        geotiff(f"images/{date}.tif", RANDOM.integers(9999, size=(2, 400, 400), dtype=np.uint16))
    geotiff("labels.tif", blocks(400, 400))
    prepared("images", "labels.tif")
    trained, held = ({tile.stem.partition("_")[2] for tile in tiles(x)} for x in ("train", "val"))
    assert held and not held & trained


def test_only_large_photos_are_cut(monkeypatch):
    monkeypatch.setattr(splitting, "LARGEST_WHOLE", 10_000)
    Path("labels").mkdir()
    for name, size in dict(a=(40, 60), b=(40, 60), large=(200, 300)).items():
        photos("images", f"{name}.png", size=size)
        Image.fromarray(blocks(*size)).save(f"labels/{name}.png")
    assert prepared("images", "labels")["large"].shape == (200, 300)
    assert {tile.name for tile in tiles("train") + tiles("val") if "large" not in tile.name} == {
        "a.png",
        "b.png",
    }


@pytest.mark.parametrize("size", [(2, 2), (20, 30), (300, 400)])
def test_a_lone_image_is_cut_and_can_be_predicted_whole(size):
    photos(".", "photo.png", size=size)
    Image.fromarray(labels := np.tri(*size, dtype=np.uint8)).save("mask.png")
    assert np.array_equal(prepared("photo.png", "mask.png")["photo"] == "1", labels)
    assert (
        run(
            "train",
            "quickstart",
            "--from-scratch",
            "--data-root",
            "out",
            "--work-dir",
            "run",
            "--iters",
            1,
        )
        == 0
    )
    assert Predictor("run")("photo.png").shape == size


def test_a_label_raster_is_resampled_or_refused(capsys):
    geotiff("scene.tif", RANDOM.integers(255, size=(3, 200, 200), dtype=np.uint8))
    geotiff("coarse.tif", coarse := blocks(40, 30, 5), pixel=10, west=500_100)
    want = np.full((200, 200), "(ignored)", object)
    want[:, 50:] = coarse.repeat(5, 0).repeat(5, 1).astype(str)
    assert np.array_equal(prepared("scene.tif", "coarse.tif", out="x")["scene"], want)
    geotiff("far.tif", blocks(200, 200), west=600_000)
    assert "elsewhere" in refusal(capsys, "prepare", "scene.tif", "far.tif", "--out", "out")


def square(west, kind="Polygon", **properties):
    ring = [
        [west, 5_000_000],
        [west + 20, 5_000_000],
        [west + 20, 4_999_980],
        [west, 4_999_980],
        [west, 5_000_000],
    ]
    geometry = dict(type=kind, coordinates=[ring] if kind == "Polygon" else ring)
    return dict(type="Feature", geometry=geometry, properties=properties)


def collection(*features, crs="EPSG:32632"):
    content = dict(
        type="FeatureCollection",
        crs=dict(type="name", properties=dict(name=crs)),
        features=features,
    )
    Path("map.geojson").write_text(json.dumps(content))
    return "scene.tif", "map.geojson"


def test_what_a_map_cannot_give_is_named(capsys):
    geotiff("scene.tif", RANDOM.integers(255, size=(3, 200, 200), dtype=np.uint8))
    both = collection(
        square(500_000, use="a"), square(500_100, "LineString"), square(900_000, use="b")
    )
    assert np.sum(prepared(*both, "--field", "use", out="x")["scene"] == "a") == 100
    said = capsys.readouterr().out
    assert "1 LineString" in said and "1 polygons lie outside" in said
    assert "Choose from use" in refusal(capsys, "prepare", *both, "--field", "kind", "--out", "out")
    assert "elsewhere" in refusal(capsys, "prepare", *collection(square(900_000)), "--out", "out")
    assert "EPSG" in refusal(
        capsys, "prepare", *collection(square(0), crs="my.prj"), "--out", "out"
    )


def test_bands_in_separate_files_are_stacked(capsys):
    fine, coarse = (
        RANDOM.integers(9999, size=(side, side), dtype=np.uint16) for side in (200, 100)
    )
    geotiff("bands/T1_B02_10m.tif", fine), geotiff("bands/T1_B03_10m.tif", fine + 1)
    geotiff("bands/T1_B11_20m.tif", coarse, pixel=4), geotiff("labels.tif", blocks(200, 200))
    assert "mmseg-volo stack" in refusal(capsys, "prepare", "bands", "labels.tif", "--out", "out")
    assert run("stack", "bands", "--bands", "B11", "B02", "--out", "stacked") == 0
    with rasterio.open("stacked/T1.tif") as file:
        assert np.array_equal(
            file.read(), [coarse.repeat(2, 0).repeat(2, 1), fine]
        ) and file.res == (2, 2)
    prepared("stacked", "labels.tif")
    assert stored_scheme(Path("out")).image_format.bands == 2


def test_a_maps_transparent_part_is_no_background():
    pixels = RANDOM.integers(255, size=(4, 200, 200), dtype=np.uint8)
    pixels[3] = 255 * (np.arange(200) < 120)
    geotiff("scene.tif", pixels, photometric="rgb", alpha="yes")
    labels = prepared(*collection(square(500_000)))["scene"]
    assert (labels[:, 120:] == "(ignored)").all() and "(ignored)" not in labels[:, :120]
