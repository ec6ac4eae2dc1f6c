import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmseg.evaluation import IoUMetric
from PIL import Image

from mmseg_volo import UserError
from mmseg_volo.engine.metric import ExactIoUMetric
from tests.running import metrics, refusal, run


def with_classes(metric, count):
    metric.dataset_meta = dict(classes=[str(number) for number in range(count)])
    return metric


@given(st.integers(0, 999), st.integers(2, 40))
def test_the_metric_matches_stock_on_small_counts(seed, classes):
    torch.manual_seed(seed)
    labels, masks = torch.randint(classes, (2, 3, 1, 7, 5))
    labels[..., 0] = 255
    samples = [
        dict(gt_sem_seg=dict(data=a), pred_sem_seg=dict(data=b)) for a, b in zip(labels, masks)
    ]
    ours, stock = (with_classes(metric, classes) for metric in (ExactIoUMetric(), IoUMetric()))
    for metric in ours, stock:
        metric.process({}, samples)
    got = ours.evaluate(3)
    for name, value in stock.evaluate(3).items():
        assert got[name] == pytest.approx(value, abs=0.006)


def test_the_metric_is_exact_past_two_to_the_32_pixels():
    metric, pixels = with_classes(ExactIoUMetric(), 2), np.zeros((4097, 8193), np.uint8)
    for _ in range(129):
        metric.add(pixels, pixels, "image", "label")
    metric.evaluate(129)
    assert metric.confusion.counts[0, 0] == 129 * pixels.size > 2**32


def test_a_label_outside_the_classes_does_not_vanish():
    with pytest.raises(UserError, match=r"a\.png holds the value 3"):
        with_classes(ExactIoUMetric(), 3).add(
            np.full((2, 2), 3), np.zeros((2, 2), int), "a.jpg", "a.png"
        )


def test_score_gives_the_challenge_kit_s_figures(real_data, capsys):
    labels = real_data / "ade20k/annotations/validation"
    assert (
        run("score", real_data / "ade20k_predictions", labels, "--dataset", "ade20k", "--json") == 0
    )
    figures = json.loads(capsys.readouterr().out)
    assert (round(figures["mIoU"], 4), round(figures["aAcc"], 4)) == (37.0913, 81.9022)


def test_train_test_and_score_agree(trained, shapes, tmp_path, capsys):
    before = (trained / "report.html").read_bytes(), metrics(trained)
    assert (
        run("test", trained / "config.py", trained, "--work-dir", trained, "--out", tmp_path) == 0
    )
    assert before == ((trained / "report.html").read_bytes(), metrics(trained))
    capsys.readouterr()
    assert run("score", tmp_path, shapes / "labels/val", "--dataset", shapes, "--json") == 0
    assert json.loads(capsys.readouterr().out) == metrics(trained / "test")
    assert metrics(trained / "test").items() <= metrics(trained).items()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "no prediction"),
        (lambda path: Image.new("L", (9, 9)).save(path), "9x9"),
        (lambda path: Image.new("L", (128, 128), 4).save(path), "value 4"),
        (lambda path: Image.new("L", (128, 128), 255).save(path), "value 255"),
    ],
)
def test_score_names_a_bad_prediction(spoil, cause, shapes, tmp_path, capsys):
    spoil(shutil.copytree(shapes / "labels/val", tmp_path / "masks") / "012.png")
    message = refusal(
        capsys, "score", tmp_path / "masks", shapes / "labels/val", "--dataset", shapes
    )
    assert cause in message and "012.png" in message
