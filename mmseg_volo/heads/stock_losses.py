"""Corrections to MMSegmentation's losses, which `compat` puts in place for every head.

Each takes the stock function first, then that function's arguments. Where stock is right, its
numbers are kept. Logits are (B, C, H, W) and labels (B, H, W), unless they have the same shape:
then the labels are already targets, one for each logit.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from mmseg.models.losses.dice_loss import dice_loss
from mmseg.models.losses.focal_loss import py_sigmoid_focal_loss
from mmseg.models.losses.utils import get_class_weight, weight_reduce_loss
from torch import Tensor, nn

from mmseg_volo.ops.backend import at_least_float32


def losses_of(head: Any) -> list[Any]:
    """A head's loss modules, whether it has one or several."""
    several = isinstance(head.loss_decode, nn.ModuleList)
    return list(head.loss_decode) if several else [head.loss_decode]


def for_softmax(logits: Tensor) -> Tensor:
    """A softmax over one channel is always 1. Over (0, logit), it is the logit's sigmoid."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def _targets(logits: Tensor, labels: Tensor) -> Tensor:
    """One-hot labels in the logits' shape. A single channel stands for class 1."""
    channels = logits.shape[1]
    first = 1 if channels == 1 else 0
    classes = torch.arange(first, first + channels, device=labels.device)
    return labels.unsqueeze(1) == classes.view(-1, *[1] * (labels.dim() - 1))


def _times(weight: Tensor | None, factor: Tensor) -> Tensor:
    return factor if weight is None else weight * factor


def weigh_by_class(
    class_weight: Tensor, labels: Tensor, ignore_index: int, avg_non_ignore: bool
) -> tuple[Tensor, Tensor]:
    """Each pixel's weight, 0 where it is ignored, and what a weighted mean divides by.

    `class_weight` is (classes,). The weights have the shape of `labels`.
    """
    counted = labels != ignore_index
    weights = class_weight[labels.where(counted, 0)] * counted
    # Stock's mean counts ignored pixels too, which it can do only if their label has a weight.
    if not avg_non_ignore and 0 <= ignore_index < len(class_weight):
        return weights, class_weight[labels].sum()
    return weights, weights.sum()


def softmax_cross_entropy(
    stock: Callable,
    pred: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    class_weight: Tensor | None = None,
    reduction: str = "mean",
    avg_factor: Any = None,
    ignore_index: int = -100,
    avg_non_ignore: bool = False,
) -> Tensor:
    """Stock looks up a class weight for the ignored label, and crashes."""
    if class_weight is not None and reduction == "mean" and avg_factor is None:
        by_class = at_least_float32(class_weight)
        avg_factor = weigh_by_class(by_class, label, ignore_index, avg_non_ignore)[1]
    options = class_weight, reduction, avg_factor, ignore_index, avg_non_ignore
    return stock(for_softmax(pred), label, weight, *options)


def sigmoid_cross_entropy(
    stock: Callable,
    pred: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    avg_factor: Any = None,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    avg_non_ignore: bool = False,
    **_: Any,
) -> Tensor:
    """Stock lays class weights along the image's width, and one channel needs a labelled pixel."""
    if pred.dim() == label.dim() + 1 and pred.shape[1] == 1:
        counted = label != ignore_index
        label, weight = label.where(counted, 0), _times(weight, counted)
        ignore_index = -100  # the weights now say which pixels count
        if class_weight is not None and len(class_weight) == 2:
            weight, class_weight = weight * class_weight[label], None
        if avg_non_ignore and reduction == "mean" and avg_factor is None:
            avg_factor = counted.sum()
    elif pred.dim() == 4 and class_weight is not None and class_weight.dim() == 1:
        class_weight = class_weight[:, None, None]
    options = reduction, avg_factor, class_weight, ignore_index, avg_non_ignore
    return stock(pred, label, weight, *options)


def dice(
    stock: Callable,
    loss: Any,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    avg_factor: Any = None,
    reduction_override: str | None = None,
    ignore_index: int = 255,
    **_: Any,
) -> Tensor:
    """Stock counts ignored pixels, rejects a sampler's weights, and inverts a single channel."""
    if pred.shape == target.shape:
        return stock(loss, pred, target, weight, avg_factor, reduction_override)
    channels = pred.shape[1]
    counted = target != ignore_index
    # The loss's own `ignore_index` leaves a class's channel out, if it is a class.
    if loss.ignore_index is not None and loss.ignore_index not in range(max(channels, 2)):
        counted = counted & (target != loss.ignore_index)
    if weight is not None and weight.shape == target.shape:
        counted, weight = counted * weight, None
    if loss.activate:
        pred = pred.sigmoid() if loss.use_sigmoid or channels == 1 else pred.softmax(1)
    return loss.loss_weight * dice_loss(
        pred * counted.unsqueeze(1),
        _targets(pred, target) * counted.unsqueeze(1),
        weight,
        eps=loss.eps,
        reduction=reduction_override or loss.reduction,
        naive_dice=loss.naive_dice,
        avg_factor=avg_factor,
        ignore_index=loss.ignore_index if channels > 1 else None,
    )


def focal(
    _stock: Callable,
    loss: Any,
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    avg_factor: Any = None,
    reduction_override: str | None = None,
    ignore_index: int = 255,
    **_: Any,
) -> Tensor:
    """Stock crashes on a CPU, and on a GPU it needs mmcv's compiled operator."""
    channels, class_weight, counted = pred.shape[1], loss.class_weight, None
    if pred.shape != target.shape:
        counted = target != ignore_index
        if channels == 1 and class_weight is not None and len(class_weight) == 2:
            counted = counted * pred.new_tensor(class_weight)[target.where(counted, 0)]
            class_weight = None
        counted, target = counted.reshape(-1, 1), _targets(pred, target)
    pixels_first = pred.movedim(1, -1)
    rows = pixels_first.reshape(-1, channels)
    reduction = reduction_override or loss.reduction
    result = loss.loss_weight * py_sigmoid_focal_loss(
        rows,
        target.movedim(1, -1).reshape(rows.shape),
        weight=None if weight is None else weight.reshape(len(rows), -1),
        gamma=loss.gamma,
        alpha=loss.alpha,
        class_weight=class_weight,
        valid_mask=counted,
        reduction=reduction,
        avg_factor=avg_factor,
    )
    return result.view(pixels_first.shape).movedim(-1, 1) if reduction == "none" else result


def _relabel_ignored(labels: Tensor, heads_index: int | None, own_index: int) -> Tensor:
    return labels if heads_index is None else labels.where(labels != heads_index, own_index)


def ohem_cross_entropy(
    stock: Callable,
    loss: Any,
    score: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int | None = None,
    **_: Any,
) -> Tensor:
    """Stock rejects a head's arguments and a file of weights, and is NaN if no pixel is hard."""
    loss.class_weight = get_class_weight(loss.class_weight)
    target = _relabel_ignored(target, ignore_index, loss.ignore_label)
    if weight is not None:
        target = target.where(weight > 0, loss.ignore_label)
    result = stock(loss, for_softmax(score), target)
    if result.isnan() or (target == loss.ignore_label).all():
        return (score * 0).sum()  # still NaN if the logits are
    return result


def tversky(stock: Callable, loss: Any, pred: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Stock takes the pixels that its head ignores for the last class."""
    target = _relabel_ignored(target, options.get("ignore_index"), loss.ignore_index)
    return stock(loss, for_softmax(pred), target, **options)


def lovasz(
    stock: Callable, loss: Any, cls_score: Tensor, label: Tensor, *args: Any, **options: Any
) -> Tensor:
    """Stock crashes on any type but float32, and its multi-class form on a single channel."""
    logits = cls_score if is_lovasz_hinge(loss) else for_softmax(cls_score)
    return stock(loss, logits.float(), label, *args, **options)


def is_lovasz_hinge(loss: Any) -> bool:
    """Whether a `LovaszLoss` was built with `loss_type="binary"`, which it does not keep."""
    return loss.cls_criterion.__name__ == "lovasz_hinge"


def lovasz_of_pixels(
    stock: Callable, probs: Tensor, labels: Tensor, *args: Any, **options: Any
) -> Tensor:
    """Stock returns an empty tensor if no pixel is labelled, and crashes if only one is."""
    if len(labels) == 0:
        return probs.sum()
    return stock(probs.view(len(labels), -1), labels, *args, **options)


def hausdorff(
    stock: Callable, loss: Any, pred: Tensor, target: Tensor, *args: Any, **options: Any
) -> Tensor:
    """Stock trains ignored pixels to be background. Here they are so already, and cost nothing."""
    target = _relabel_ignored(target, options.get("ignore_index"), loss.ignore_index)
    pred = for_softmax(pred)
    background = pred.new_full((pred.shape[1], 1, 1), -torch.inf)
    background[0] = 0
    pred = pred.where((target != loss.ignore_index).unsqueeze(1), background)
    return stock(loss, pred, target, *args, **options)


def hausdorff_of_distances(
    _stock: Callable,
    seg_soft: Tensor,
    gt: Tensor,
    *,
    seg_dtm: Tensor,
    gt_dtm: Tensor,
    class_weight: Tensor | None = None,
    ignore_index: int = 255,
    **reducing: Any,
) -> Tensor:
    """Stock rejects any class weights, and counts a class twice in place of an ignored one."""
    by_class = ((seg_soft - gt.unsqueeze(1)) ** 2 * (seg_dtm**2 + gt_dtm**2)).mean((0, 2, 3))
    by_class = _times(class_weight, by_class)
    foreground = [index for index in range(1, len(by_class)) if index != ignore_index]
    return weight_reduce_loss(by_class[foreground].sum() / len(by_class), **reducing)


@torch.no_grad()
def hardest_pixels(stock: Callable, sampler: Any, seg_logit: Tensor, seg_label: Tensor) -> Tensor:
    """Stock's ranking crashes unless every loss gives exactly one number for each pixel."""
    if sampler.thresh is not None:
        return stock(sampler, for_softmax(seg_logit), seg_label)
    labels, ignore_index = seg_label.squeeze(1).long(), sampler.context.ignore_index
    options = dict(weight=None, ignore_index=ignore_index, reduction_override="none")
    results = [loss(seg_logit, labels, **options) for loss in losses_of(sampler.context)]
    maps = []  # (B, H, W) each
    for result in results:
        if result.dim() > labels.dim():  # one number for each class and pixel
            maps.append(result.sum(1))
        elif result.dim() == labels.dim():
            maps.append(result)
    if not maps:  # every loss is one of whole regions
        logits = for_softmax(seg_logit)
        maps = [F.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none")]
    counted = labels != ignore_index
    ranking = torch.stack(maps).sum(0)[counted].argsort(descending=True)
    kept = seg_logit.new_zeros(len(ranking))
    kept[ranking[: sampler.min_kept * len(labels)]] = 1
    return seg_logit.new_zeros(labels.shape).masked_scatter(counted, kept)


def accuracy(stock: Callable, pred: Tensor, *args: Any, **options: Any) -> Tensor:
    """Stock takes a single channel to say "background" everywhere."""
    return stock(for_softmax(pred), *args, **options)
