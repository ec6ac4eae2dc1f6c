"""The manual's page on deployment, run as written, with the lite package installed alone."""

import json
import shlex
import shutil

import cv2
import numpy as np
import onnxruntime
import pytest
import rasterio
from PIL import Image

from mmseg_volo_lite import Predictor
from mmseg_volo_lite.prepare.shapes import draw_scene
from tests.predict.tiles import mosaic, save
from tests.running import ROOT, examples, finish, metrics, run, start

ALONE = dict(PYTHONPATH="")


@pytest.fixture(scope="module")
def deployed(model, tmp_path_factory):
    """A folder in which all of the page's commands have been run."""
    folder = tmp_path_factory.mktemp("deployed")
    for name, source in dict(run=model, data=model.parent / "data", lite=ROOT / "lite").items():
        shutil.copytree(source, folder / name)
    images = {
        "photo.jpg": draw_scene(500)[0],
        "folder/smaller.png": draw_scene(501)[0][:75, :101],
        "folder/larger.png": mosaic(2)[0][:170, :233],
        "more/inner/a.png": draw_scene(502)[0],
        "mosaic.png": mosaic(3)[0],
        "sharper.png": draw_scene(503)[0].repeat(4, 0).repeat(4, 1),
    }
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)
    save(folder / "scene.tif", mosaic(4)[0], metres=0.4)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for line in "".join(examples("deployment.md", "sh")).splitlines():
            program, *words = shlex.split(line)
            if program == "mmseg-volo":
                assert run(*words) == 0, line
            else:
                finish(start(program, *words, env=ALONE))
    return folder


def test_the_lite_install_has_no_pytorch_and_says_what_needs_it(deployed):
    names = finish(start(deployed / "lite-env/bin/pip", "list", env=ALONE)).split()
    assert "opencv-python-headless" in names
    assert not {"torch", "mmengine", "opencv-python"} & set(names)
    lite = deployed / "lite-env/bin/mmseg-volo"
    for words in ("train", "demo"), ("predict", "run", "photo.jpg", "--out", "a"):
        assert "needs PyTorch" in finish(start(lite, *words, cwd=deployed, env=ALONE), 2)
    for words in (
        ("prepare", "data/images/val", "data/labels/val", "--out", "again"),
        ("score", "data/labels/val", "data/labels/val", "--dataset", "data"),
    ):
        finish(start(lite, *words, cwd=deployed, env=ALONE))


def test_the_exported_file_gives_the_runs_masks_and_score(deployed):
    for name in "smaller.png", "larger.png":
        ours, lite = (
            np.array(Image.open(deployed / x / "masks" / name)) for x in ("out", "lite-out")
        )
        assert (ours == lite).mean() > 0.999 and ours.any()
    ours, lite = (
        rasterio.open(deployed / x / "masks/scene.tif").read() for x in ("out", "lite-out")
    )
    assert (ours == lite).mean() > 0.999
    want = metrics(deployed / "run")["mIoU"]
    assert metrics(deployed / "lite-test")["mIoU"] == pytest.approx(want, abs=0.01)


@pytest.mark.parametrize("name", ["folder/smaller.png", "mosaic.png"])
def test_they_agree_over_test_time_views(name, deployed):
    models = (Predictor(deployed / x, scale="keep", tta=True) for x in ("run", "model.onnx"))
    want, got = (model.probabilities(deployed / name) for model in models)
    assert np.abs(got - want).max() < 1e-3


def test_the_python_examples(deployed, monkeypatch):
    monkeypatch.chdir(deployed)
    with_predictor, with_runtime = examples("deployment.md")
    exec(with_predictor, names := {})
    assert (names["done"], names["faults"]) == (2, [])
    assert np.array_equal(names["probabilities"].argmax(0), names["mask"])
    exec(with_runtime, names)
    assert names["mask"].shape == (1, 128, 128)


def test_the_specs_page_is_enough_to_repeat_predict(deployed, monkeypatch):
    monkeypatch.chdir(deployed)
    exec(examples("spec.md")[0], {})
    session = onnxruntime.InferenceSession("any_size.onnx")
    spec = json.loads(session.get_modelmeta().custom_metadata_map["spec"])
    image, typical, rule = mosaic(3)[0][:300], spec["trained"]["typical"], spec["resize"]
    fit = min(max(rule["scale"]) / max(typical), min(rule["scale"]) / min(typical))
    factor = min(fit, max(rule["min_side"] / min(typical), 1)) * rule["ratio"]
    height, width = (int(side * factor + 0.5) for side in image.shape[:2])
    resized = cv2.resize(image, (width, height)).astype(np.float32)
    (side, _), (stride, _) = spec["window"], spec["stride"]
    taper = (
        np.sin(np.pi * (np.arange(side) + 0.5) / side) ** 2 if spec["tapered"] else np.ones(side)
    )
    total = np.zeros((height, width, len(spec["classes"])))
    for top in [*range(0, height - side, stride), height - side]:
        for left in [*range(0, width - side, stride), width - side]:
            place = slice(top, top + side), slice(left, left + side)
            (scores,) = session.run(["scores"], dict(image=resized[place].transpose(2, 0, 1)[None]))
            scores = cv2.resize(scores[0].transpose(1, 2, 0), (side, side))
            total[place] += scores * np.outer(taper, taper)[..., None]
    want = Predictor(deployed / "model.onnx", scale="keep")(image)
    assert (total.argmax(2) == want).mean() > 0.9999
