"""Maps and videos as people have them, and output folders that let us down."""

import os
import resource
import shutil
import signal
import struct
from contextlib import contextmanager
from pathlib import PureWindowsPath

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.transform import from_origin

from mmseg_volo_lite import Predictor, UserError, files, provenance
from mmseg_volo_lite.images.pictures import read_image
from mmseg_volo_lite.images.reading import ImageFormat
from mmseg_volo_lite.images.video import Video
from mmseg_volo_lite.predict import predictor
from mmseg_volo_lite.prepare.shapes import draw_scene
from tests.predict.tiles import VALUES, mosaic, save
from tests.running import metrics, run

TILE = draw_scene(0)[0].clip(1)


@pytest.fixture(scope="module")
def predict(model):
    return Predictor(model)


def read(path):
    with rasterio.MemoryFile(path.read_bytes()) as file, file.open() as raster:
        return raster.read(1)


def save_video(path, frames, codec="FFV1"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


POINTS = [GroundControlPoint(y, x, 7 + x, 9 - y) for y, x in [(0, 0), (99, 0), (0, 99)]]
UNMEASURABLE = {
    "mars": dict(crs="IAU_2015:49910", transform=from_origin(0, 0, 9, 9)),
    "off the projection": dict(crs="EPSG:32633", transform=from_origin(5e9, 6e9, 9, 9)),
    "metres as degrees": dict(crs="EPSG:4326", transform=from_origin(5e5, 6e6, 9, 9)),
    "points without a CRS": dict(crs=rasterio.CRS(), gcps=POINTS),
}


@pytest.mark.parametrize("place", UNMEASURABLE.values(), ids=UNMEASURABLE)
def test_a_map_of_unknown_resolution_goes_by_its_size(place, predict, tmp_path):
    path = tmp_path / "a.tif"
    with rasterio.open(path, "w", "GTiff", 128, 128, 3, dtype="uint8", **place) as file:
        file.write(TILE.transpose(2, 0, 1))
    assert predict.write(path, tmp_path) == (1, [])
    with rasterio.open(path) as source, rasterio.open(tmp_path / "masks/a.tif") as mask:
        assert (mask.crs, mask.transform) == (source.crs, source.transform)
        assert len(mask.gcps[0]) == len(source.gcps[0])
        assert np.array_equal(mask.read(1), VALUES[predict(TILE)])


def test_a_map_that_would_shrink_to_nothing_is_refused(predict, tmp_path):
    with pytest.raises(UserError, match=r"a\.tif .* only 1x1"):
        predict(save(tmp_path / "a.tif", TILE, metres=1e-5))


@pytest.mark.parametrize("most_values", [0, 2**26])
def test_no_data_gives_one_mask_however_it_is_marked(most_values, predict, tmp_path, monkeypatch):
    monkeypatch.setattr(predictor, "_MOST_VALUES_IN_MEMORY", most_values)
    image = TILE.copy()
    image[:30] = 0
    save(tmp_path / "a.tif", image, nodata=0)
    save(tmp_path / "b.tif", image)
    band = '<PAMRasterBand band="{}"><NoDataValue>0</NoDataValue></PAMRasterBand>'
    bands = "".join(map(band.format, "123"))
    (tmp_path / "b.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    shown = image.any(2) * np.uint8(255)
    with rasterio.open(save(tmp_path / "c.tif", TILE), "r+") as raster:
        raster.write_mask(shown)
    save(tmp_path / "d.tif", np.dstack([TILE, shown]), photometric="rgb", alpha="yes")
    assert predict.write(tmp_path, tmp_path) == (4, [])
    for name in "bcd":
        assert np.array_equal(read(tmp_path / f"masks/{name}.tif"), read(tmp_path / "masks/a.tif"))
        assert np.array_equal(predict(tmp_path / f"{name}.tif"), predict(tmp_path / "a.tif"))
        in_training = [read_image(tmp_path / f"{x}.tif", ImageFormat()) for x in (name, "a")]
        assert np.array_equal(*in_training)


def test_a_damaged_scene_is_blamed_and_not_its_mask(predict, tmp_path, monkeypatch):
    monkeypatch.setattr(predictor, "_MOST_VALUES_IN_MEMORY", 0)
    path = save(tmp_path / "a.tif", mosaic(2)[0], compress="deflate", blockysize=1)
    with rasterio.open(path) as raster:
        offset = int(raster.get_tag_item("BLOCK_OFFSET_0_255", "TIFF", 1))
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 20)
    (fault,) = predict.write(path, tmp_path)[1]
    assert fault.startswith(f"{path} cannot be read")


def test_names_need_not_be_utf8(predict, tmp_path):
    name = os.fsdecode("été".encode("latin-1"))
    (folder := tmp_path / name).mkdir()
    save(tmp_path / "a.tif", TILE).rename(folder / f"{name}1.tif")
    Image.fromarray(TILE).save(folder / f"{name}2.png")
    (folder / f"{name}2.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    save_video(tmp_path / "a.avi", [TILE]).rename(folder / f"{name}3.avi")
    assert predict.write(folder, folder) == (3, [])
    for number in 1, 2:
        assert np.array_equal(read(folder / f"masks/{name}{number}.tif"), VALUES[predict(TILE)])
    assert len(list(Video(folder / f"overlays/{name}3.mp4"))) == 1


def test_a_video_that_was_cut_loses_its_old_frames(model, tmp_path, caplog):
    predict, frame = Predictor(model, scale="keep"), mosaic(3)[0][:128]
    for count in 3, 2:
        path = save_video(tmp_path / "a.avi", [frame] * count)
        assert predict.write(path, tmp_path, confidence=True) == (1, [])
        assert len(list(tmp_path.glob("*/a/*.png"))) == 2 * count
    assert caplog.text.count("larger scene") == 2  # once for each video, not for each frame


def test_a_phones_video_is_turned_upright(tmp_path):
    path = save_video(tmp_path / "a.mp4", [TILE[:64]], "mp4v")
    (stored,), content = Video(path), bytearray(path.read_bytes())
    quarter_turn = (0, 2**16, 0, -(2**16), 0, 0, 0, 0, 2**30)
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, *quarter_turn)
    path.write_bytes(content)
    assert np.array_equal(*Video(path), np.rot90(stored, -1))


@pytest.mark.parametrize(("name", "room"), [("a.png", 300), ("a.tif", 1000), ("a.avi", 5000)])
def test_a_full_disk_ends_the_run_and_keeps_the_earlier_faults(name, room, predict, tmp_path):
    Image.fromarray(TILE).save(tmp_path / "a.png")
    save(tmp_path / "a.tif", TILE)
    save_video(tmp_path / "a.avi", [draw_scene(seed)[0] for seed in range(6)])
    inputs = "absent.png", tmp_path / name, shutil.copy(tmp_path / name, tmp_path / f"b{name}")
    with room_for(room):
        done, (absent, full, stopped) = predict.write(inputs, tmp_path / "out")
    assert "absent.png" in absent and "Free some space" in full and "1 of 2" in stopped
    assert not done and not list(tmp_path.glob("out/*/*.*"))


def test_one_inputs_trouble_spares_the_others(predict, tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        Image.fromarray(TILE).save(tmp_path / f"in/{name}.png")
    (tmp_path / "in/loop.png").symlink_to("loop.png")
    (tmp_path / "masks/a.png").mkdir(parents=True)
    done, (taken, loop) = predict.write(tmp_path / "in", tmp_path)
    assert done == 1 and "a.png" in taken and "loop.png" in loop


def test_large_scenes_that_start_alike_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "_START_BYTES", 1000)
    may, june, mask = (tmp_path / name for name in ("may", "june", "mask"))
    may.write_bytes(bytes(5000) + b"m" * 5000)
    june.write_bytes(bytes(5000) + b"j" * 5000)
    mask.write_text(provenance.prediction_note(may))
    with pytest.raises(UserError, match="another image"):
        provenance.check_replaceable(mask, june)


def test_inputs_may_lie_on_several_drives(monkeypatch):
    paths = [PureWindowsPath(x) for x in ("C:/p/a.png", "D:/p/a.png", "//nas/p/a.png", "D:/b.png")]
    monkeypatch.setattr(files, "Path", PureWindowsPath)
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "abspath", str)
        names = files.distinct_stems(paths)
    assert names == [r"C\p\a", r"D\p\a", r"nas\p\a", "b"]


@pytest.mark.parametrize(("mode", "bands"), [("L", 1), ("RGBA", 4), ("P", 3), ("CMYK", 3)])
def test_a_pil_image_keeps_the_bands_that_its_file_would(mode, bands):
    array = predictor._as_path_or_array(Image.fromarray(TILE).convert(mode))
    assert np.atleast_3d(array).shape[2] == bands


def test_an_export_is_tested_as_its_run_is_at_any_size(model, tmp_path, capsys):
    data = shutil.copytree(model.parent / "data", tmp_path / "data")
    image, labels = mosaic(3)
    scene = save(data / "images/val/large.tif", image, metres=0.25)
    Image.fromarray(labels).save(data / "labels/val/large.png")
    exported = tmp_path / "a.onnx"
    assert run("export", model, "--out", exported) == 0
    for tested, name in (model, "run"), (exported, "onnx"):
        assert run("test", tested, "--data-root", data, "--work-dir", tmp_path / name) == 0
    want = metrics(tmp_path / "run")
    assert metrics(tmp_path / "onnx")["mIoU"] == pytest.approx(want["mIoU"], abs=0.02)

    assert run("predict", exported, scene, "--out", tmp_path) == 0
    truth = save(tmp_path / "truth.tif", read(tmp_path / "masks/large.tif"))
    capsys.readouterr()
    assert run("score", tmp_path / "masks/large.tif", truth, "--dataset", data) == 0
    assert "mIoU 100" in capsys.readouterr().out
