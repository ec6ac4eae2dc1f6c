"""The detail head, its loss, its backbones and its augmentation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS

from mmseg_volo.data.augmentation import RandomLighting, RandomView
from mmseg_volo.data.building import build_dataset
from mmseg_volo.heads import CrossEntropyDiceLoss
from mmseg_volo.recipes.loading import load_config
from mmseg_volo.recipes.machine import Machine
from mmseg_volo.recipes.planning import Request
from mmseg_volo_lite.labels.scheme import Scheme
from mmseg_volo_lite.scoring.drawing import errors_shown, overlaid
from tests.judging import assert_same, distance, leaves


def planned(shapes, **parts):
    request = Request(machine=Machine(cores=1, memory=4), parts=dict(pretrained=False, **parts))
    init_default_scope("mmseg")
    return load_config("quickstart", data_root=shapes, planned_for=request)


@pytest.mark.parametrize("backbone", ["convnet_pico", "volo_pico", "transnext_pico", "resnet10t"])
def test_the_fused_head_is_the_plain_one_and_gives_a_score_for_each_pixel(
    backbone, shapes, monkeypatch
):
    cfg = planned(shapes, backbone=backbone)
    cfg.model.decode_head.norm_cfg = dict(type="BN")
    model, image = MODELS.build(cfg.model).double(), torch.randn(2, 3, 45, 70).double()

    def results():
        logits = model.train()(model.pad(image))
        gradients = torch.autograd.grad(
            logits.square().mean(), [*model.parameters()], allow_unused=True
        )
        return logits, torch.cat([x.flatten() for x in gradients if x is not None])

    def prediction():
        with torch.no_grad():
            return model.eval().float()(model.pad(image.float()))

    fused = results()
    monkeypatch.setenv("MMSEG_VOLO_BACKEND", "plain")
    assert all(distance(a, b) < 1e-6 for a, b in zip(fused, results()))
    plain = prediction()
    monkeypatch.delenv("MMSEG_VOLO_BACKEND")
    assert distance(prediction(), plain) < 1e-4
    assert plain.shape[2:] == model.pad(image).shape[2:]


@given(st.integers(2, 6), st.booleans(), st.integers(0, 100))
def test_the_loss_is_its_formula(classes, weighted, seed):
    torch.manual_seed(seed)
    labels = torch.randint(classes - 1, (2, 9, 7))  # the last class does not occur
    labels[0, :3] = 255
    weights = torch.rand(classes).double() + 0.5 if weighted else torch.ones(classes).double()

    def formula(logits):
        counted, terms = labels != 255, {}
        for number in labels[counted].unique().tolist():
            chance, is_it = logits.softmax(1)[:, number][counted], labels[counted] == number
            score = (
                2 * chance[is_it].sum() / (chance.sum() + is_it.sum() + 1 + counted.sum() / 1000)
            )
            terms[number] = weights[number] * -((score + 0.02) / 1.02).log()
        dice = sum(terms.values()) / weights[list(terms)].sum()
        return F.cross_entropy(logits, labels, weights, ignore_index=255) + dice / 2

    loss = CrossEntropyDiceLoss(class_weight=weights.tolist())
    for backend in "auto", "plain":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MMSEG_VOLO_BACKEND", backend)
            assert_same(lambda logits: loss(logits, labels), formula, leaves((2, classes, 9, 7)))


def test_a_batch_without_labels_teaches_nothing():
    (logits,) = leaves((1, 3, 4, 4))
    loss = CrossEntropyDiceLoss()(logits, torch.full((1, 4, 4), 255))
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


@given(st.integers(0, 999), st.sampled_from([0.3, 1.0, 2.0]), st.sampled_from([1, 3, 10]))
def test_labels_stay_on_their_pixels(seed, ratio, bands):
    np.random.seed(seed)
    labels = np.random.randint(2, size=(6, 8), dtype=np.uint8).repeat(40, 0).repeat(40, 1)
    sample = dict(img=np.dstack([labels.astype(np.float32)] * bands), gt_seg_map=labels)
    view = RandomView(2**30, (48, 64), ratio, zoom=1.35, focus_prob=0.5, mirror=True, turn=True)(
        sample
    )
    assert view["img"].shape == (48, 64, bands)
    image, seen = view["img"][..., -1], view["gt_seg_map"]
    clear = (abs(image - 0.5) > 0.45) & (seen != 255)
    assert clear.mean() > 0.5 and (image.round() == seen)[clear].all()


@pytest.mark.parametrize("bands", [1, 3, 5])
def test_lighting_keeps_the_order_of_levels(bands):
    ramp = np.dstack([np.arange(256, dtype=np.uint8)[None]] * bands)
    lit = RandomLighting(0.3)(dict(img=ramp))["img"]
    assert (
        lit.shape == ramp.shape
        and (lit != ramp).any()
        and (np.diff(lit.astype(int), axis=1) >= 0).all()
    )


def test_kept_images_give_the_same_samples(shapes):
    def samples(megabytes):
        dataset = build_dataset(
            planned(shapes, cache_mb=megabytes, scale=0.5).train_dataloader.dataset
        )
        np.random.seed(0)
        return torch.stack([dataset[number % 3]["inputs"] for number in range(9)])

    assert torch.equal(samples(0), samples(100))


@pytest.mark.parametrize(
    ("meta", "background"),
    [
        (dict(classes=["cat", "_background_"]), 1),
        (dict(classes=["soil", "weed"], train_pixels=[9, 1]), 0),
        (dict(classes=["sky", "road"], train_pixels=[1, 1]), None),
        (dict(classes=["background", "weed"], background=None), None),
    ],
)
def test_overlays_leave_a_background_unpainted(meta, background):
    scheme = Scheme.from_meta(Scheme.from_meta(meta).to_meta())
    photo, mask = np.full((1, 2, 3), 101, np.uint8), np.array([[0, 1]], np.uint8)
    untouched = (overlaid(photo, mask, scheme) == photo).all(2)[0]
    assert untouched.tolist() == [number == background for number in range(2)]


def test_errors_are_told_apart():
    labels, mask = np.array([[[0, 1, 255, 0, 1]], [[0, 1, 1, 1, 0]]], np.uint8)
    scheme = Scheme.from_meta(dict(classes=["background", "weed"]))
    *fine, extra, missed = errors_shown(np.zeros((1, 5, 3), np.uint8), labels, mask, scheme)[0]
    assert not np.any(fine) and extra.argmax() == 0 and missed.argmax() == 2


def test_every_trained_weight_of_a_timm_backbone_gets_a_gradient():
    network = MODELS.build(
        dict(type="TimmPyramid", arch="mobilenetv3_small_050", out_indices=[0, 1, 2])
    )
    sum(x.sum() for x in network(torch.randn(2, 3, 64, 64))).backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in network.parameters())
