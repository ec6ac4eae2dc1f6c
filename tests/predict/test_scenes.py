"""Scenes, maps and videos, with a model that was trained on georeferenced tiles."""

import json
import shutil

import cv2
import numpy as np
import pytest
import rasterio
import torch
from PIL import Image
from rasterio.transform import from_origin

from mmseg_volo_lite import Predictor, UserError
from mmseg_volo_lite.predict import predictor, writers
from mmseg_volo_lite.prepare.shapes import draw_scene
from tests.predict.tiles import NAMES, VALUES, miou, mosaic, save
from tests.running import metrics, refusal, run


def test_a_work_dir_and_a_checkpoint_need_no_config(model, tmp_path, capsys):
    data = model.parent / "data"
    shutil.copy(model / "iter_200.pth", lone := tmp_path / "lone.pth")
    assert run("test", lone, "--work-dir", tmp_path / "tested") == 0
    assert run("predict", lone, data / "images/val", "--out", tmp_path) == 0
    capsys.readouterr()
    assert run("score", tmp_path, data / "labels/val", "--dataset", data, "--json") == 0
    score = json.loads(capsys.readouterr().out)["mIoU"]
    assert score == pytest.approx(metrics(tmp_path / "tested")["mIoU"], abs=0.01)
    assert run("test", model) == 0
    assert metrics(model / "test")["mIoU"] == metrics(model)["mIoU"]


def test_a_checkpoints_own_config_names_no_function(model, tmp_path, capsys):
    checkpoint, marker = torch.load(model / "iter_200.pth"), tmp_path / "made"
    code = f"dict(type='os.mkdir', path={str(marker)!r}), dict(type='PackSegInputs')"
    for holder in checkpoint["meta"], checkpoint["message_hub"]["runtime_info"]:
        holder["cfg"] = holder["cfg"].replace("dict(type='PackSegInputs')", code)
    torch.save(checkpoint, tmp_path / "bad.pth")
    assert "os.mkdir" in refusal(capsys, "test", tmp_path / "bad.pth")
    assert Predictor("demo", tmp_path / "bad.pth")(draw_scene(0)[0]).shape == (128, 128)
    assert not marker.exists()


def test_a_mosaic_needs_a_scale_and_then_scores_like_its_tiles(model, tmp_path, capsys, caplog):
    image, labels = mosaic(6)
    Image.fromarray(image).save(path := tmp_path / "mosaic.png")
    message = refusal(capsys, "predict", model, path, "--out", tmp_path)
    assert all(word in message for word in ("mosaic.png", "--scale keep", "--scale fit"))
    assert run("predict", model, path, "--out", tmp_path, "--scale", "keep") == 0
    assert "windows of 128x128" in caplog.text
    tiles, starts = Predictor(model), range(0, 768, 128)
    by_tile = np.block([[tiles(image[y : y + 128, x : x + 128]) for x in starts] for y in starts])
    got = miou(np.array(Image.open(tmp_path / "masks/mosaic.png")), labels)
    assert got > miou(by_tile, labels) - 2 > 50


def test_fit_is_for_the_same_view_with_more_pixels(model):
    image = draw_scene(999)[0]
    large = Predictor(model, scale="fit")(image.repeat(5, 0).repeat(5, 1))
    assert (large[2::5, 2::5] == Predictor(model)(image)).mean() > 0.995


@pytest.mark.parametrize("in_strips", [False, True])
def test_a_geotiff_is_resampled_and_keeps_its_place_and_gaps(
    in_strips, model, tmp_path, monkeypatch
):
    image = mosaic(3)[0].clip(1)
    want = Predictor(model, scale="keep")(image)
    finer = image.repeat(2, 0).repeat(2, 1)
    finer[:40, :70] = 0
    scene = save(tmp_path / "scene.tif", finer, metres=0.25, nodata=0, compress="lzw")
    if in_strips:
        monkeypatch.setattr(predictor, "_MOST_VALUES_IN_MEMORY", 0)
    for _ in range(2):  # the second time over the first's files
        assert run("predict", model, scene, "--out", tmp_path, "--confidence") == 0
    with rasterio.open(scene) as source, rasterio.open(tmp_path / "masks/scene.tif") as mask:
        assert (mask.crs, mask.transform, mask.shape) == (
            source.crs,
            source.transform,
            source.shape,
        )
        assert mask.profile["tiled"] and mask.compression
        assert np.array_equal(mask.dataset_mask(), source.dataset_mask())
        assert (mask.read(1)[::2, ::2] == VALUES[want])[128:].mean() > 0.99
        assert mask.tags(1)["CLASS_20"] == NAMES[1]
        palette = json.loads((model.parent / "data/dataset.json").read_text())["palette"]
        assert list(mask.colormap(1)[300][:3]) == palette[3]
        with rasterio.open(tmp_path / "confidence/scene.tif") as confidence:
            assert confidence.transform == source.transform
            assert np.array_equal(confidence.dataset_mask(), source.dataset_mask())
    assert {path.name for path in tmp_path.glob("*/*")} == {"scene.tif", "scene.jpg"}


def test_a_large_plain_image_is_written_in_strips_with_a_small_overlay(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr(writers, "LARGEST_PHOTO", 10**5)
    monkeypatch.setattr(writers, "_OVERLAY_SIDE", 150)
    image, predict = mosaic(3)[0], Predictor(model, scale="keep")
    Image.fromarray(image).save(path := tmp_path / "large.png")
    for _ in range(2):
        assert predict.write(path, tmp_path, confidence=True) == (1, [])
    mask = Image.open(tmp_path / "masks/large.png")
    assert mask.mode == "P" and np.array_equal(mask, predict(image))
    best = predict.probabilities(image).max(0)
    assert np.abs(np.array(Image.open(tmp_path / "confidence/large.png")) - 255 * best).max() < 0.51
    assert Image.open(tmp_path / "overlays/large.jpg").size == (128, 128)


def test_a_world_file_gives_a_place(model, tmp_path):
    Image.fromarray(draw_scene(0)[0]).save(tmp_path / "a.png")
    (tmp_path / "a.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    assert run("predict", model, tmp_path / "a.png", "--out", tmp_path) == 0
    with rasterio.open(tmp_path / "masks/a.tif") as mask:
        assert mask.transform == from_origin(100, 200, 2, 2)


def test_a_scene_that_fails_or_is_interrupted_leaves_no_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(predictor, "_MOST_VALUES_IN_MEMORY", 0)
    scene, predict = save(tmp_path / "scene.tif", mosaic(5)[0]), Predictor(model)
    run_windows, calls = predict._backend.run, []

    def interrupted(windows):
        calls.append(1)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return run_windows(windows)

    monkeypatch.setattr(predict._backend, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        predict.write(scene, tmp_path / "out")
    scene.write_bytes(scene.read_bytes()[: 10**6])
    (fault,) = predict.write(scene, tmp_path / "out")[1]
    assert "scene.tif cannot be read" in fault
    assert (tmp_path / "out/masks").is_dir() and not list(tmp_path.glob("out/*/*"))


def test_a_map_far_coarser_than_the_tiles_is_refused(model, tmp_path):
    with pytest.raises(UserError, match="pixels of 30 m"):
        Predictor(model)(save(tmp_path / "a.tif", draw_scene(0)[0], metres=30))


def test_a_video_gives_masks_and_an_overlay_video(model, tmp_path, capsys):
    codec, path = cv2.VideoWriter.fourcc(*"FFV1"), tmp_path / "clip.avi"
    writer, frames = cv2.VideoWriter(str(path), codec, 12, (128, 128)), []
    for seed in range(20):
        frames.append(draw_scene(seed)[0])
        writer.write(frames[-1][..., ::-1].copy())
    writer.release()
    for _ in range(2):
        assert run("predict", model, path, "--out", tmp_path) == 0
    masks = sorted(tmp_path.glob("masks/clip/*.png"))
    assert len(masks) == 20 and np.array_equal(Image.open(masks[7]), Predictor(model)(frames[7]))
    overlay = cv2.VideoCapture(str(tmp_path / "overlays/clip.mp4"))
    assert (overlay.get(cv2.CAP_PROP_FRAME_COUNT), overlay.get(cv2.CAP_PROP_FPS)) == (20, 12)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "clip.avi ends after" in refusal(capsys, "predict", model, path, "--out", tmp_path / "b")
