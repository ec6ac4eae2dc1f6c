"""The head under the stitcher, and through each command."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.config import Config
from mmseg.structures import SegDataSample
from PIL import Image

from mmseg_volo import Predictor
from mmseg_volo.models.views import merged_views
from tests.judging import distance
from tests.mask2former.small import TEXT, segmentor
from tests.running import ROOT, finish, metrics, run, same_weights, start, weights


def plain_scores(model, image):
    """(classes, H, W), for a normalised (3, H, W) image."""
    height, width = image.shape[1:]
    padded = F.pad(image, (0, -width % 32, 0, -height % 32))[None]
    classes, masks = model.decode_head(model.backbone(padded))
    masks = F.interpolate(masks[-1], padded.shape[2:], mode="bilinear")[0].sigmoid()
    scores = torch.einsum("qc,qhw->chw", classes[-1][0].softmax(1)[:, :-1], masks)
    return scores[:, :height, :width]


def normalised(model, image):
    return (image.flip(0) - model.data_preprocessor.mean) / model.data_preprocessor.std


@pytest.mark.parametrize("classes", [5, 40])
@pytest.mark.parametrize("out", [(70, 100), (45, 171)], ids=str)
@pytest.mark.parametrize("mode", ["whole", "slide"])
@torch.no_grad()
def test_scores_are_as_defined(mode, out, classes, monkeypatch):
    monkeypatch.setattr("mmseg_volo_lite.predict.arithmetic.Arithmetic.band_elements", 2**13)
    model, image = segmentor(num_classes=classes).eval(), torch.randint(256, (3, 70, 100))
    model.test_cfg.update(mode=mode, crop_size=(50, 60), stride=(20, 40))
    windows = [np.s_[:, y : y + 50, x : x + 60] for y in (0, 20) for x in (0, 40)]
    total, count = torch.zeros(classes, 70, 100), torch.zeros(1, 70, 100)
    for window in windows if mode == "slide" else [np.s_[:]]:
        total[window] += plain_scores(model, normalised(model, image)[window])
        count[window] += 1
    want = F.interpolate((total / count)[None], out, mode="bilinear")[0]
    sample = SegDataSample(metainfo=dict(ori_shape=out))
    (got,) = model.test_step(dict(inputs=[image], data_samples=[sample]))
    assert (got.pred_sem_seg.data[0] == want.argmax(0)).float().mean() > 0.999
    assert distance(got.seg_logits.data, want) < 1e-4


@pytest.mark.parametrize("with_probabilities", [False, True])
@torch.no_grad()
def test_views_are_averaged_after_a_softmax(with_probabilities):
    model, image = segmentor().eval(), torch.randint(256, (3, 40, 50))
    plain, mirrored = (plain_scores(model, normalised(model, x)) for x in (image, image.flip(2)))
    want = (plain.softmax(0) + mirrored.flip(2).softmax(0)).argmax(0)
    metas = [dict(ori_shape=(40, 50), flip=x, flip_direction="horizontal") for x in (False, True)]
    views = [[SegDataSample(metainfo=meta)] for meta in metas]
    batch = dict(inputs=[[image], [image.flip(2)]], data_samples=views)
    (got,) = merged_views(model, model.test_step, batch, with_probabilities)
    assert (got.pred_sem_seg.data[0] == want).float().mean() > 0.999


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "small.py"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def train(config, shapes):
    return partial(run, "train", config, "--data-root", shapes, "--work-dir")


@pytest.fixture(scope="module")
def learnt(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = "randomness.seed=0", "default_hooks.checkpoint.interval=75", "train_cfg.batch_size=2"
    assert train(folder, "--iters", 150, "--cfg-options", *options) == 0
    return folder


def test_it_learns_and_test_repeats_its_figure(learnt, tmp_path):
    validated = metrics(learnt)["mIoU"]
    assert validated > 30  # background alone gives about 20
    assert run("test", learnt, "--work-dir", tmp_path) == 0
    assert metrics(tmp_path)["mIoU"] == validated
    assert run("test", learnt, "--work-dir", tmp_path, "--tta", "--amp") == 0
    assert metrics(tmp_path)["mIoU"] == pytest.approx(validated, abs=10)


def test_a_resumed_run_ends_with_the_same_weights(train, tmp_path):
    flags = "--iters", 4, "--amp", "--cfg-options", "default_hooks.checkpoint.interval=2"
    assert train(tmp_path / "run", *flags) == 0
    shutil.move(tmp_path / "run/iter_4.pth", tmp_path)
    (tmp_path / "run/last_checkpoint").unlink()
    assert train(tmp_path / "run", "--resume", *flags) == 0
    assert same_weights(tmp_path / "iter_4.pth", tmp_path / "run/iter_4.pth")


def test_ranks_and_passes_give_one_process_s_step(
    config, shapes, tmp_path, unused_port, monkeypatch
):
    monkeypatch.setattr(torch, "rand", torch.rand)  # the config replaces it
    (tmp_path / "pinning.py").write_text(
        "import torch\nfrom tests.mask2former.small import same_points\ntorch.rand = same_points"
    )
    (tmp_path / "own.py").write_text(
        f"""_base_ = {str(config)!r}
custom_imports = dict(imports=["mmseg_volo", "pinning"])
randomness = dict(seed=1)
optim_wrapper = dict(_delete_=True, optimizer=dict(type="SGD", lr=1.0))
param_scheduler = []
train_cfg = dict(max_iters=1, batch_size=5)"""
    )
    monkeypatch.syspath_prepend(tmp_path)
    own, data = tmp_path / "own.py", ("--data-root", shapes, "--work-dir")
    assert run("train", own, *data, tmp_path / "one") == 0
    env = dict(PORT=str(unused_port), PYTHONPATH=f"{tmp_path}:{ROOT}", CUDA_VISIBLE_DEVICES="")
    passes = "--cfg-options", "train_cfg.micro_batch_size=1"
    finish(
        start(
            "bash", ROOT / "tools/dist_train.sh", own, 2, *data, tmp_path / "two", *passes, env=env
        )
    )
    one, two = (weights(tmp_path / name / "iter_1.pth") for name in ("one", "two"))
    assert max(distance(two[name], one[name]) for name in one if "cls_embed" in name) < 1e-3
    assert distance(*(torch.cat([x.flatten() for x in w.values()]) for w in (one, two))) < 1e-3


def test_the_exported_file_gives_the_same_masks_and_confidence(learnt, shapes, tmp_path):
    assert run("export", learnt, "--out", tmp_path / "model.onnx") == 0
    photo = np.asarray(Image.open(min((shapes / "images/val").iterdir())))
    scene = np.tile(photo, (3, 3, 1))[:-7, :-20]
    for image, settings in (photo[:-9], {}), (photo, dict(tta=True)), (scene, dict(scale="keep")):
        ours, exported = (Predictor(x, **settings) for x in (learnt, tmp_path / "model.onnx"))
        mask, shares = ours(image), exported.probabilities(image)
        assert (exported(image) == mask).mean() > 0.999
        assert (shares.argmax(0) == mask).mean() > 0.99
        np.testing.assert_allclose(shares.sum(0), 1, atol=1e-5)
        assert np.abs(shares - ours.probabilities(image)).mean() < 1e-4
        assert np.median(shares.max(0)) > 0.6  # a softmax of four such scores stays below 0.5


def test_predict_gives_the_masks_that_test_scores(learnt, shapes, tmp_path):
    smaller = "--cfg-options", "test_pipeline.1.scale=(100,100)"  # so that they must be padded
    assert run("test", learnt, "--work-dir", tmp_path / "t", "--out", tmp_path / "a", *smaller) == 0
    assert run("predict", learnt, shapes / "images/val", "--out", tmp_path / "b", *smaller) == 0
    for path in (tmp_path / "b/masks").iterdir():
        tested, predicted = (np.asarray(Image.open(x)) for x in (tmp_path / "a" / path.name, path))
        assert (tested == predicted).mean() > 0.9995


def test_fine_tuning_on_other_classes_and_bands(learnt, config, tmp_path):
    import tifffile

    for folder in "images", "labels":
        (tmp_path / folder).mkdir()
    random = np.random.default_rng(0)
    for number in range(5):
        image = random.integers(4000, size=(70, 90, 5), dtype=np.uint16)
        tifffile.imwrite(tmp_path / f"images/{number}.tif", image, planarconfig="contig")
        labels = np.uint8(image[..., 0] > 3000)
        Image.fromarray(labels).save(tmp_path / f"labels/{number}.png")
    assert run("prepare", tmp_path / "images", tmp_path / "labels", "--out", tmp_path / "data") == 0
    options = "--cfg-options", f"load_from={learnt}", "balance_classes=True"
    words = "--data-root", tmp_path / "data", "--work-dir", tmp_path / "run", "--iters", 2
    assert run("train", config, *words, *options) == 0
    head = Config.fromfile(tmp_path / "run/config.py").model.decode_head
    common, rare, no_object = head.loss_cls.class_weight
    assert common < 1 < rare and no_object == 0.1
    assert Predictor(tmp_path / "run").probabilities(image).shape == (2, 70, 90)
