"""Upsampling with cross-entropy in Triton. Of full size, only one float per pixel is written.

Each axis is a table of taps (`resample.taps_of`). Classes come `CLASSES` at a time.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmseg_volo.ops.resample import bilinear_matrix, taps_of

_BLOCK, _CLASSES = 32, 32


@triton.jit
def _upsampled(source, image, y, x, kind, live):
    """(BLOCK, CLASSES) logits of the full-size pixels (y, x), from two taps on each axis."""
    logits, rows, row_weights, columns, column_weights, height, width, classes = source
    total = tl.zeros((x.shape[0], kind.shape[0]), tl.float32)
    mask = live[:, None] & (kind < classes)[None, :]
    for corner in tl.static_range(4):
        down, across = 2 * y + corner // 2, 2 * x + corner % 2
        cell = (image * height + tl.load(rows + down, live, 0)) * width + tl.load(
            columns + across, live, 0
        )
        share = tl.load(row_weights + down, live, 0.0) * tl.load(column_weights + across, live, 0.0)
        total += share[:, None] * tl.load(
            logits + cell[:, None] * classes + kind[None, :], mask, 0.0
        ).to(tl.float32)
    return tl.where((kind < classes)[None, :], total, float("-inf"))


@triton.jit
def loss_kernel(
    logits, labels, weights, rows, row_weights, columns, column_weights, lse, losses, hits,
    images, height, width, classes, full_height, full_width,
    BLOCK: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    pixel = program * BLOCK + tl.arange(0, BLOCK)
    image, y, x = (
        pixel // full_width // full_height,
        pixel // full_width % full_height,
        pixel % full_width,
    )
    live = image < images
    source = (logits, rows, row_weights, columns, column_weights, height, width, classes)
    label = tl.load(labels + pixel, live, -1)
    peak, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    chosen = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, classes, CLASSES):
        kind = first + tl.arange(0, CLASSES)
        part = _upsampled(source, image, y, x, kind, live)
        new_peak = tl.maximum(peak, tl.max(part, 1))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(part - new_peak[:, None]), 1)
        chosen += tl.sum(tl.where(kind[None, :] == label[:, None], part, 0.0), 1)
        peak = new_peak
    own_lse = peak + tl.log(total)
    tl.store(lse + pixel, own_lse, live)
    tl.store(losses + program, tl.sum((own_lse - chosen) * tl.load(weights + pixel, live, 0.0), 0))
    tl.store(hits + program, tl.sum(((label >= 0) & (chosen == peak)).to(tl.int32), 0))


@triton.jit
def grad_kernel(
    logits, labels, weights, rows, row_weights, columns, column_weights, lse, upstream, grad,
    row_users, row_shares, column_users, column_shares, row_taps, column_taps,
    images, height, width, classes, full_height, full_width,
    BLOCK: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    """Each small cell gathers from the full-size pixels that read it, so no atomics are needed."""
    program, runs = tl.program_id(0).to(tl.int64), tl.cdiv(classes, CLASSES)
    cell = program // runs * BLOCK + tl.arange(0, BLOCK)
    kind = program % runs * CLASSES + tl.arange(0, CLASSES)
    image, row, column = cell // width // height, cell // width % height, cell % width
    live = image < images
    source = (logits, rows, row_weights, columns, column_weights, height, width, classes)
    total = tl.zeros((BLOCK, CLASSES), tl.float32)
    for tap in range(row_taps * column_taps):
        down, across = row * row_taps + tap // column_taps, column * column_taps + tap % column_taps
        y, x = tl.load(row_users + down), tl.load(column_users + across)
        pixel = (image * full_height + y) * full_width + x
        share = tl.load(row_shares + down) * tl.load(column_shares + across)
        share *= tl.load(weights + pixel, live, 0.0)
        part = _upsampled(source, image, y, x, kind, live)
        softmax = tl.exp(part - tl.load(lse + pixel, live, 0.0)[:, None])
        is_label = kind[None, :] == tl.load(labels + pixel, live, -1)[:, None]
        total += share[:, None] * (softmax - is_label.to(tl.float32))
    mask = live[:, None] & (kind < classes)[None, :]
    tl.store(grad + cell[:, None] * classes + kind[None, :], total * tl.load(upstream), mask)


@lru_cache(maxsize=32)
def _axis(size_in: int, size_out: int, align_corners: bool, device: torch.device) -> list[tuple]:
    """The two taps of each full-size position, and the positions that each small one feeds."""
    matrix = bilinear_matrix(size_in, size_out, align_corners)
    return [taps_of(matrix, device, at_least=2), taps_of(matrix.T.tocsr(), device)]


def _axes(logits: Tensor, labels: Tensor, align_corners: bool) -> list[tuple[Tensor, ...]]:
    rows, columns = (
        _axis(logits.shape[i], labels.shape[i], align_corners, logits.device) for i in (1, 2)
    )
    return [of_rows + of_columns for of_rows, of_columns in zip(rows, columns)]


@torch.library.custom_op("mmseg_volo::cross_entropy", mutates_args=())
def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the number of correct pixels, and each pixel's log-sum-exp."""
    programs = triton.cdiv(labels.numel(), _BLOCK)
    lse, losses = weights.new_empty(labels.shape), weights.new_empty(programs)
    hits = labels.new_empty(programs, dtype=torch.int32)
    inputs, taps = (
        [x.contiguous() for x in (logits, labels, weights)],
        _axes(logits, labels, align_corners)[0],
    )
    with torch.cuda.device_of(logits):
        loss_kernel[(programs,)](
            *inputs,
            *taps,
            lse,
            losses,
            hits,
            *logits.shape,
            *labels.shape[1:],
            _BLOCK,
            _CLASSES,
            num_warps=8,
        )
    return losses.sum(), hits.sum(), lse


@torch.library.custom_op("mmseg_volo::cross_entropy_backward", mutates_args=())
def _cross_entropy_backward(
    upstream: Tensor,
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    lse: Tensor,
    align_corners: bool,
) -> Tensor:
    inputs, grad = (
        [x.contiguous() for x in (logits, labels, weights)],
        logits.new_empty(logits.shape),
    )
    taps, users = _axes(logits, labels, align_corners)
    programs = triton.cdiv(logits.shape[:3].numel(), _BLOCK) * triton.cdiv(
        logits.shape[3], _CLASSES
    )
    sizes = (users[0].shape[1], users[2].shape[1], *logits.shape, *labels.shape[1:])
    with torch.cuda.device_of(logits):
        grad_kernel[(programs,)](
            *inputs, *taps, lse, upstream, grad, *users, *sizes, _BLOCK, _CLASSES, num_warps=8
        )
    return grad


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[2])
    ctx.mark_non_differentiable(*output[1:])
    ctx.align_corners = inputs[3]


def _backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor, None, None, None]:
    return _cross_entropy_backward(grad, *ctx.saved_tensors, ctx.align_corners), None, None, None


cross_entropy.register_fake(
    lambda logits, labels, weights, _: (
        weights.new_empty(()),
        labels.new_empty(()),
        weights.new_empty(labels.shape),
    )
)
_cross_entropy_backward.register_fake(
    lambda upstream, logits, *rest: logits.new_empty(logits.shape)
)
cross_entropy.register_autograd(_backward, setup_context=_save)
