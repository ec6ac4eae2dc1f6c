"""MMSegmentation's losses under our heads and its own, against stock and plain definitions."""

import json
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.models import losses
from mmseg.models.decode_heads import decode_head
from mmseg.registry import MODELS
from mmseg.structures import OHEMPixelSampler, SegDataSample
from torchvision.ops import sigmoid_focal_loss

from mmseg_volo import UserError

WEIGHTS = [0.5, 2.0, 3.0]
CE = dict(type="CrossEntropyLoss")
SIGMOID = dict(CE, use_sigmoid=True)
DICE = dict(type="DiceLoss")
FOCAL = dict(type="FocalLoss")
LOVASZ = dict(type="LovaszLoss", reduction="none")
TVERSKY = dict(type="TverskyLoss")
HAUSDORFF = dict(type="HuasdorffDisstanceLoss")
OHEM = dict(type="OhemCrossEntropy", min_kept=20)
EVERY_LOSS = [CE, SIGMOID, DICE, FOCAL, LOVASZ, TVERSKY, HAUSDORFF, OHEM]
BY_LOSS = dict(type="OHEMPixelSampler", min_kept=20)
BY_PROBABILITY = dict(BY_LOSS, thresh=0.3)


def short(value):
    return ",".join(map(str, value.values())) if isinstance(value, dict) else None


def head_with(loss, kind="FusedFCNHead", **options):
    sizes = dict(in_channels=4, channels=4, num_classes=3)
    return MODELS.build(dict(type=kind, loss_decode=loss, **sizes | options))


def batch(channels=3, ignored=255):
    """Logits and labels, of which the last four columns are ignored."""
    labels = torch.randint(max(channels, 2), (2, 7, 10))
    if ignored is not None:
        labels[..., 6:] = ignored
    return torch.randn(2, channels, 7, 10, dtype=torch.float64), labels


def measured(head, logits, labels):
    samples = [SegDataSample(gt_sem_seg=PixelData(data=label[None])) for label in labels]
    return head.loss_by_feat(logits, samples)


def loss_and_grad(head, logits, labels):
    logits = logits.clone().requires_grad_()
    results = measured(head, logits, labels)
    total = sum(value.mean() for name, value in results.items() if "loss" in name)
    return total.detach().double(), torch.autograd.grad(total, logits)[0]


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-6)


def unpatched():
    """MMSegmentation as it is without this package."""
    stack = ExitStack()
    files = losses.cross_entropy_loss, losses.lovasz_loss, losses.huasdorff_distance_loss
    classes = [MODELS.get(loss["type"]) for loss in EVERY_LOSS]
    for owner in *files, *classes, OHEMPixelSampler, decode_head:
        for name, value in list(vars(owner).items()):
            if "mmseg_volo" in getattr(getattr(value, "__code__", None), "co_filename", ""):
                stack.enter_context(patch.object(owner, name, value.__wrapped__))
    return stack


@pytest.mark.parametrize(
    ("loss", "options", "ignored"),
    [
        (dict(CE, reduction="sum", loss_weight=0.4), {}, 255),
        (dict(CE, reduction="none"), {}, 255),
        (dict(CE, avg_non_ignore=True), {}, 255),
        (dict(CE, class_weight=WEIGHTS), {}, None),
        (dict(CE, class_weight=WEIGHTS), dict(ignore_index=1), 1),
        (dict(CE, class_weight=WEIGHTS, avg_non_ignore=True), dict(ignore_index=1), 1),
        (dict(CE, class_weight=WEIGHTS), dict(sampler=BY_LOSS), None),
        ([CE, LOVASZ], dict(sampler=BY_LOSS), 255),
        (CE, dict(sampler=BY_PROBABILITY), 255),
        (dict(SIGMOID, avg_non_ignore=True), {}, 255),
        (SIGMOID, dict(num_classes=2, out_channels=1), 255),
        (
            dict(SIGMOID, class_weight=[3.0], avg_non_ignore=True),
            dict(num_classes=2, out_channels=1, sampler=BY_LOSS),
            255,
        ),
        (DICE, {}, None),
        (dict(DICE, use_sigmoid=False, naive_dice=True, eps=1.0, reduction="sum"), {}, None),
        (dict(DICE, activate=False, ignore_index=0, loss_weight=3.0), {}, None),
        (dict(FOCAL, gamma=1.5, alpha=0.25), dict(), "as targets"),
        (dict(LOVASZ, class_weight=WEIGHTS, classes=[0, 2]), {}, 255),
        (dict(LOVASZ, per_image=True, reduction="mean"), {}, 255),
        (dict(LOVASZ, loss_type="binary"), dict(num_classes=2, out_channels=1), 255),
        (dict(TVERSKY, class_weight=WEIGHTS), {}, 255),
        (HAUSDORFF, {}, None),
    ],
    ids=short,
)
def test_stock_numbers_are_kept_where_stock_is_right(loss, options, ignored):
    as_targets = ignored == "as targets"
    logits, labels = batch(options.get("out_channels", 3), None if as_targets else ignored)

    def result(kind):
        head = head_with(loss, kind, **options)
        if as_targets:
            return head.loss_decode(logits, F.one_hot(labels).movedim(-1, 1))
        return loss_and_grad(head, logits.float(), labels)

    with unpatched():
        want = result("FCNHead")
    assert_close(result("FusedFCNHead"), want)
    assert_close(result("FCNHead"), want)


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=short)
@pytest.mark.parametrize("kind", ["FusedFCNHead", "FCNHead"])
@pytest.mark.parametrize("channels", [1, 3])
def test_ignored_pixels_do_not_count(loss, kind, channels):
    shape = dict(num_classes=max(channels, 2), out_channels=channels)
    if loss is not DICE:
        loss = dict(loss, class_weight=WEIGHTS[: shape["num_classes"]])
    for sampler in None, BY_LOSS, BY_PROBABILITY:
        for ignored in 255, 7, -1:
            head = head_with(loss, kind, sampler=sampler, ignore_index=ignored, **shape)
            logits, labels = batch(channels, ignored)
            value, grad = loss_and_grad(head, logits, labels)
            assert value > 0 and grad[..., :6].any() and not grad[..., 6:].any()
            logits[..., 6:] = 9 * torch.randn_like(logits[..., 6:])
            assert_close(loss_and_grad(head, logits, labels), (value, grad))


@pytest.mark.parametrize("loss", [*EVERY_LOSS, dict(LOVASZ, per_image=True)], ids=short)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("labelled", [0, 1])
def test_a_batch_with_hardly_a_label_trains(loss, channels, labelled):
    head = head_with(loss, num_classes=max(channels, 2), out_channels=channels)
    logits, labels = batch(channels)
    labels.view(-1)[labelled:] = 255
    value, grad = loss_and_grad(head, logits, labels)
    assert value.isfinite() and grad.isfinite().all()


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=short)
def test_a_single_channel_stands_for_class_one(loss):
    head = head_with(loss, num_classes=2, out_channels=1)
    labels = batch(1, None)[1]
    right = 2.0 * labels[:, None] - 1 + 0.1 * torch.rand(2, 1, 7, 10)
    assert loss_and_grad(head, right, labels)[0] < loss_and_grad(head, -right, labels)[0]
    assert measured(head, right, labels)["acc_seg"].item() == pytest.approx(100)


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=short)
def test_mixed_precision_is_close_to_float32(loss):
    logits, labels = batch()
    head = head_with(loss if loss is DICE else dict(loss, class_weight=WEIGHTS), sampler=BY_LOSS)
    with torch.autocast("cpu", torch.bfloat16):
        got = loss_and_grad(head, logits.bfloat16(), labels)[0]
    want = loss_and_grad(head, logits.bfloat16().float(), labels)[0]
    assert got.item() == pytest.approx(want.item(), rel=0.05)


def test_focal_loss_is_torchvision_s():
    logits, labels = batch()
    targets = F.one_hot(labels[..., :6]).movedim(-1, 1).double()
    each = sigmoid_focal_loss(logits[..., :6], targets, alpha=0.25, gamma=1.5)
    want = F.pad(each * torch.tensor(WEIGHTS)[:, None, None], (0, 4))
    for reduction, reduced in dict(none=want, sum=want.sum(), mean=want.mean()).items():
        loss = dict(FOCAL, alpha=0.25, gamma=1.5, class_weight=WEIGHTS, reduction=reduction)
        assert_close(measured(head_with(loss), logits, labels)["loss_focal"], reduced)


def test_dice_is_that_of_the_labelled_pixels_alone():
    logits, labels = batch()
    with unpatched():
        want = head_with(DICE).loss_decode(logits[..., :6], labels[..., :6])
    assert_close(measured(head_with(DICE), logits, labels)["loss_dice"], want)


def test_sigmoid_class_weights_go_by_class():
    logits, labels = batch(ignored=None)
    want = F.binary_cross_entropy_with_logits(
        logits.movedim(1, -1), F.one_hot(labels).double(), pos_weight=torch.tensor(WEIGHTS)
    )
    got = measured(head_with(dict(SIGMOID, class_weight=WEIGHTS)), logits, labels)["loss_ce"]
    assert_close(got.double(), want)


@pytest.mark.parametrize("suffix", [".npy", ".json"])
def test_class_weights_from_a_file(tmp_path, suffix):
    np.save(tmp_path / "weights.npy", WEIGHTS)
    (tmp_path / "weights.json").write_text(json.dumps(WEIGHTS))
    file = str(tmp_path / f"weights{suffix}")
    logits, labels = batch()
    want = F.cross_entropy(logits, labels, torch.tensor(WEIGHTS).double(), ignore_index=255)
    for others in [], [DICE]:
        head = head_with([dict(CE, class_weight=file), *others])
        assert_close(measured(head, logits, labels)["loss_ce"], want)
    heads = (head_with(dict(OHEM, class_weight=weights)) for weights in (file, WEIGHTS))
    assert_close(*(loss_and_grad(head, logits, labels) for head in heads))


@pytest.mark.parametrize(
    ("loss", "named"),
    [
        (dict(CE, class_weight=[1.0, 2.0]), "class_weight has 2 values"),
        (dict(TVERSKY, class_weight=[1.0, -2.0, 1.0]), "class_weight"),
        (dict(CE, use_mask=True), "use_mask"),
        (dict(DICE, reduction="average"), "reduction='average'"),
        (dict(FOCAL, alpha=[0.5, 0.5]), "alpha"),
        (dict(LOVASZ, loss_type="binary"), "out_channels=1"),
        (dict(LOVASZ, classes=[3]), "classes"),
        (dict(type="BoundaryLoss"), "BoundaryLoss"),
        (dict(type="SiLogLoss"), "SiLogLoss"),
        (dict(type="mmseg.models.losses.kldiv_loss.KLDivLoss"), "KLDivLoss"),
    ],
    ids=short,
)
@pytest.mark.parametrize("kind", ["FusedFCNHead", "FCNHead"])
def test_what_cannot_work_is_refused_when_the_head_is_built(loss, named, kind):
    with pytest.raises(UserError, match=named):
        head_with(loss, kind)


def test_a_hook_on_a_loss_and_a_subclass_of_one_are_called():
    class Doubled(losses.CrossEntropyLoss):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    logits, labels = batch()
    plain, hooked = head_with(CE), head_with(CE)
    hooked.loss_decode.register_forward_hook(lambda module, inputs, output: 2 * output)
    want = 2 * measured(plain, logits, labels)["loss_ce"]
    for head in hooked, head_with(dict(type=Doubled)):
        assert_close(measured(head, logits, labels)["loss_ce"], want)
