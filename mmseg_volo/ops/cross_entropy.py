"""Bilinear upsampling and cross-entropy in one pass, without the full-size logits."""

from functools import lru_cache
from typing import Any

import torch
from scipy import sparse
from torch import Tensor

from mmseg_volo.ops.backend import at_least_float32, chunk_elements, uses_triton
from mmseg_volo.ops.cpu.memory import constant
from mmseg_volo.ops.resample import bilinear_map, bilinear_matrix


@lru_cache(maxsize=8)
def _row_bands(
    batch: int, size_in: int, size_out: int, align_corners: bool, rows: int, device: torch.device
) -> list[tuple[slice, slice, Tensor]]:
    """For each band of the batch's output rows: its source rows, and the matrix between them."""
    one_image = bilinear_matrix(size_in, size_out, align_corners)
    whole = sparse.kron(sparse.eye_array(batch), one_image, "csr")
    bands = []
    for top in range(0, batch * size_out, rows):
        band = whole[top : top + rows]
        source = slice(band.indices.min(), band.indices.max() + 1)
        matrix = constant(band[:, source].toarray(), device, torch.float64)
        bands.append((slice(top, top + rows), source, matrix))
    return bands


@torch.compiler.disable
def _banded(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool, with_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the number of correct pixels, and the loss's gradient."""
    batch, height, width, classes = logits.shape
    source = at_least_float32(logits).reshape(batch * height, -1)
    grad = torch.zeros_like(source)
    widen = bilinear_map(width, labels.shape[2], align_corners)
    rows = max(chunk_elements(logits, on_cpu=2**21) // (labels.shape[2] * classes), 1)
    bands = _row_bands(batch, height, labels.shape[1], align_corners, rows, logits.device)
    labels, weights = labels.flatten(0, 1)[..., None], weights.flatten(0, 1)[..., None]
    losses, hits = [], []
    for band, needed, matrix in bands:
        label, weight, matrix = labels[band], weights[band].to(source), matrix.to(source)
        counted, label = label >= 0, label.clamp_min(0)
        full = widen.apply((matrix @ source[needed]).view(-1, width, classes), 1)
        peak = full.amax(2, keepdim=True)
        margin = full.gather(2, label) - peak
        total = full.sub_(peak).mul_(1.4426950408889634).exp2_().sum(2, keepdim=True)
        losses.append(((total.log() - margin) * weight).sum())
        hits.append(((margin == 0) & counted).sum())
        if with_grad:
            full.mul_(weight / total).scatter_add_(2, label, -weight)
            grad[needed].addmm_(matrix.t(), widen.transposed.apply(full, 1).flatten(1))
    return torch.stack(losses).sum(), torch.stack(hits).sum(), grad.view(logits.shape)


class _CrossEntropy(torch.autograd.Function):
    """The gradient is made in forward, while each band is in cache, and kept at the small size."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(logits.device.type, enabled=False):
            loss, hits, grad = _banded(logits, labels, weights, align_corners, logits.requires_grad)
        ctx.save_for_backward(grad)
        ctx.mark_non_differentiable(hits)
        return loss, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.saved_tensors[0] * grad, None, None, None


def upsampled_cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool = False
) -> tuple[Tensor, Tensor]:
    """Resize logits to the labels' size and compare them.

    Args:
        logits: (B, h, w, classes).
        labels: (B, H, W), int64, negative where ignored.
        weights: (B, H, W), float32, zero where ignored.

    Returns:
        The weighted sum of the pixels' losses, and how many pixels have their label on top.
    """
    if uses_triton(logits):
        from mmseg_volo.ops.gpu.cross_entropy import cross_entropy

        return cross_entropy(logits, labels, weights, align_corners)[:2]
    return _CrossEntropy.apply(logits, labels, weights, align_corners)
