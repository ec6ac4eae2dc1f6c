"""Cross-entropy plus the logarithm of each class's Dice score over the batch.

Class weights teach a rare class quickly, but make it too large. Dice has its optimum at the right
area, but hardly a gradient while a class is never predicted. Its logarithm has both virtues.
"""

from typing import Any

import torch
from torch import Tensor

from mmseg_volo.ops.backend import at_least_float32, inspected

_FLOOR = 0.02  # added to a score, which bounds its logarithm's slope
_SPECK = 0.001  # of the batch's pixels: a class that covers less has little say


def _dice_term(overlap: Tensor, predicted: Tensor, labelled: Tensor, shares: Tensor) -> Tensor:
    """From (classes,) sums of probabilities and of labels. Only classes that occur count."""
    score = 2 * overlap / (predicted + labelled + 1 + _SPECK * labelled.sum())
    shares = shares * (labelled > 0)
    return (shares * ((1 + _FLOOR) / (score + _FLOOR)).log()).sum() / shares.sum().clamp_min(1e-12)


def _by_definition(logits: Tensor, labels: Tensor, weights: Tensor, dice_weight: float) -> Tensor:
    log_probabilities = at_least_float32(logits).log_softmax(1)
    classes = torch.arange(logits.shape[1], device=logits.device)
    targets = labels[:, None] == classes[:, None, None]
    probabilities = log_probabilities.exp() * (labels >= 0)[:, None]
    axes = (0, 2, 3)
    labelled, surprise = targets.sum(axes), -log_probabilities.where(targets, 0).sum(axes)
    cross_entropy = (weights * surprise).sum() / (weights * labelled).sum().clamp_min(1e-12)
    overlap, predicted = (probabilities * targets).sum(axes), probabilities.sum(axes)
    return cross_entropy + dice_weight * _dice_term(overlap, predicted, labelled, weights)


class _OnCpu(torch.autograd.Function):
    """`_by_definition`, with the gradient worked out by hand in the probabilities' own memory."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, dice_weight: float
    ) -> tuple[Tensor, Tensor]:
        # (classes, pixels): with few classes, only the pixels are many enough to vectorise over.
        planes = torch.empty(logits.transpose(0, 1).shape, dtype=weights.dtype)
        shifted = planes.copy_(logits.transpose(0, 1)).flatten(1)
        shifted -= shifted.amax(0)
        counted, label = (labels >= 0).flatten().to(weights), labels.clamp_min(0).flatten()
        margin = shifted.gather(0, label[None])[0]
        powers = shifted.mul_(1.4426950408889634).exp2_()
        total = powers.sum(0)
        scale = counted / total  # of the powers, to probabilities that are zero where ignored
        right = margin.exp() * scale

        pixel_weights = weights.take(label) * counted
        pixel_weights /= pixel_weights.sum().clamp_min(1e-12)
        cross_entropy = (total.log() - margin) @ pixel_weights
        overlap, labelled = (label.bincount(x, len(weights)) for x in (right, counted))
        with torch.enable_grad():
            sums = overlap.requires_grad_(), (powers @ scale).requires_grad_()
            dice = dice_weight * _dice_term(*sums, labelled, weights)
            by_overlap, by_predicted = torch.autograd.grad(dice, sums)

        # Through a softmax: probability * (its own gradient - the mean gradient of its pixel).
        at_label = by_overlap.take(label) * right
        common = pixel_weights - at_label - (by_predicted @ powers) * scale
        for row, own in zip(powers, by_predicted):
            row *= (common + own).mul_(scale)
        powers.scatter_add_(0, label[None], (at_label - pixel_weights)[None])
        ctx.save_for_backward(planes)
        ctx.mark_non_differentiable(hits := (margin == 0).to(counted) @ counted)
        return cross_entropy + dice.detach(), hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        return (ctx.saved_tensors[0] * grad).transpose(0, 1), None, None, None


def cross_entropy_and_dice(
    logits: Tensor, labels: Tensor, class_weights: Tensor, dice_weight: float
) -> tuple[Tensor, Tensor]:
    """The loss, and how many pixels have their label on top.

    Args:
        logits: (B, classes, H, W).
        labels: (B, H, W), int64, negative where ignored.
        class_weights: (classes,), for both terms.
    """
    dtype = torch.promote_types(logits.dtype, torch.float32)
    weights = class_weights.to(logits.device, dtype, non_blocking=True)
    with torch.autocast(logits.device.type, enabled=False):
        if logits.is_cpu and not inspected():
            return _OnCpu.apply(logits, labels, weights, dice_weight)
        hits = (logits.argmax(1) == labels).sum()
        return _by_definition(logits, labels, weights, dice_weight), hits
