"""Upsampling with cross-entropy in Triton. Of full size, only one float per pixel is written."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mmseg_volo.ops.cpu.memory import constant
from mmseg_volo.ops.resample import bilinear_matrix, tap_tables, taps_of

_BLOCK, _MOST_CLASSES = 256, 256


@triton.jit
def _two_taps(index, weight, place):
    first, second = 2 * place, 2 * place + 1
    return (
        tl.load(index + first), tl.load(index + second),
        tl.load(weight + first), tl.load(weight + second),
    )  # fmt: skip


@triton.jit
def loss_kernel(
    planes, labels, weights, rows, row_weights, columns, column_weights, lse, losses, hits,
    height, width, classes, full_height, full_width, BLOCK: tl.constexpr,
):  # fmt: skip
    """A thread takes one full-size pixel through the planes of all classes."""
    program, runs = tl.program_id(0), tl.cdiv(full_height * full_width, BLOCK)
    image, place = (program // runs).to(tl.int64), program % runs * BLOCK + tl.arange(0, BLOCK)
    live = place < full_height * full_width
    top, bottom, of_top, of_bottom = _two_taps(rows, row_weights, place // full_width % full_height)
    left, right, of_left, of_right = _two_taps(columns, column_weights, place % full_width)
    pixel = image * full_height * full_width + place
    label = tl.load(labels + pixel, live, -1).to(tl.int32)
    peak, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    chosen, plane = tl.zeros((BLOCK,), tl.float32), planes + image * classes * height * width
    for kind in range(classes):
        upper, lower = plane + top * width, plane + bottom * width
        logit = of_top * (of_left * tl.load(upper + left) + of_right * tl.load(upper + right))
        logit += of_bottom * (of_left * tl.load(lower + left) + of_right * tl.load(lower + right))
        smaller = tl.exp(-tl.abs(logit - peak))
        total = tl.where(logit > peak, total * smaller + 1, total + smaller)
        peak, chosen = tl.maximum(peak, logit), tl.where(label == kind, logit, chosen)
        plane += height * width
    own_lse = peak + tl.log(total)
    tl.store(lse + pixel, own_lse, live)
    tl.store(losses + program, tl.sum((own_lse - chosen) * tl.load(weights + pixel, live, 0.0), 0))
    tl.store(hits + program, tl.sum(((label >= 0) & (chosen == peak)).to(tl.int32), 0))


@triton.jit
def _three_cells(logits, cell, step, place, length, live):
    """The logits of a cell and of its two neighbours along one axis."""
    before = tl.load(logits + cell - step, live & (place > 0), 0.0).to(tl.float32)
    after = tl.load(logits + cell + step, live & (place < length - 1), 0.0).to(tl.float32)
    return before, tl.load(logits + cell, live, 0.0).to(tl.float32), after


@triton.jit
def _blend(shares, cells):
    return (
        tl.load(shares) * cells[0] + tl.load(shares + 1) * cells[1] + tl.load(shares + 2) * cells[2]
    )


@triton.jit
def grad_kernel(
    logits, labels, weights, lse, upstream, grad,
    row_users, row_shares, column_users, column_shares, row_taps, column_taps,
    height, width, classes, full_height, full_width, CLASSES: tl.constexpr,
):  # fmt: skip
    """A small cell gathers from the full-size pixels that read it, so no atomics are needed.

    Their logits all come from the 3x3 cells around it, which stay in registers.
    """
    cell, kind = tl.program_id(0).to(tl.int64), tl.program_id(1) * CLASSES + tl.arange(0, CLASSES)
    image, row, column = cell // width // height, cell // width % height, cell % width
    own, live, step = cell * classes + kind, kind < classes, width * classes
    left = _three_cells(logits, own - classes, step, row, height, live & (column > 0))
    middle = _three_cells(logits, own, step, row, height, live)
    right = _three_cells(logits, own + classes, step, row, height, live & (column < width - 1))
    total = tl.zeros((CLASSES,), tl.float32)
    row_users, row_shares = row_users + row * row_taps, row_shares + 3 * row * row_taps
    column_users += column * column_taps
    column_shares += 3 * column * column_taps
    for down in range(row_taps):
        shares = row_shares + 3 * down
        line = _blend(shares, left), _blend(shares, middle), _blend(shares, right)
        start = (image * full_height + tl.load(row_users + down)) * full_width
        for across in tl.range(column_taps, loop_unroll_factor=4):
            pixel = start + tl.load(column_users + across)
            logit = _blend(column_shares + 3 * across, line)
            share = tl.load(shares + 1) * tl.load(column_shares + 3 * across + 1)
            # The bound keeps the tables' padding, whose share is zero, finite.
            softmax = tl.exp(tl.minimum(logit - tl.load(lse + pixel), 0.0))
            softmax = tl.where(kind == tl.load(labels + pixel).to(tl.int32), softmax - 1, softmax)
            total += share * tl.load(weights + pixel) * softmax
    tl.store(grad + own, total * tl.load(upstream), live)


@lru_cache(maxsize=32)
def _taps(size_in: int, size_out: int, align_corners: bool, device: torch.device) -> tuple:
    """The two small positions that each full-size one reads, and their weights."""
    return taps_of(bilinear_matrix(size_in, size_out, align_corners), device, at_least=2)


@lru_cache(maxsize=32)
def _users(size_in: int, size_out: int, align_corners: bool, device: torch.device) -> tuple:
    """The full-size positions that read each small one, and how they weigh it and each side."""
    matrix = bilinear_matrix(size_in, size_out, align_corners)
    users, weight = tap_tables(matrix.T.tocsr())
    around = np.arange(size_in)[:, None, None] + np.arange(3)
    shares = np.pad(matrix.toarray(), ((0, 0), (1, 1)))[users[..., None], around]
    shares[weight == 0] = 0
    return constant(users, device, torch.int32), constant(shares, device, torch.float32)


def _both_axes(tables: Any, logits: Tensor, labels: Tensor, align_corners: bool) -> list[Tensor]:
    """What `tables` gives for the rows, then for the columns, in one list."""
    sizes = zip(logits.shape[1:3], labels.shape[1:])
    return [table for size in sizes for table in tables(*size, align_corners, logits.device)]


@torch.library.custom_op("mmseg_volo::cross_entropy", mutates_args=())
def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, the number of correct pixels, and the (B, H, W) log-sum-exp.

    Args:
        logits: (B, h, w, classes).
        labels: (B, H, W), negative where ignored.
        weights: (B, H, W), float32, zero where ignored.
    """
    programs = len(labels) * triton.cdiv(labels.shape[1:].numel(), _BLOCK)
    lse, losses = weights.new_empty(labels.shape), weights.new_empty(programs)
    hits = labels.new_empty(programs, dtype=torch.int32)
    inputs = [x.contiguous() for x in (logits.movedim(3, 1), labels, weights)]
    taps = _both_axes(_taps, logits, labels, align_corners)
    sizes = (*logits.shape[1:], *labels.shape[1:])
    with torch.cuda.device_of(logits):
        loss_kernel[(programs,)](*inputs, *taps, lse, losses, hits, *sizes, _BLOCK, num_warps=8)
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
    """The (B, h, w, classes) gradient of the logits, from the scalar one of the loss."""
    inputs = [x.contiguous() for x in (logits, labels, weights)]
    grad, users = logits.new_empty(logits.shape), _both_axes(_users, logits, labels, align_corners)
    run = min(triton.next_power_of_2(logits.shape[3]), _MOST_CLASSES)
    sizes = (users[0].shape[1], users[2].shape[1], *logits.shape[1:], *labels.shape[1:])
    with torch.cuda.device_of(logits):
        grad_kernel[logits.shape[:3].numel(), triton.cdiv(logits.shape[3], run)](
            *inputs, lse, upstream, grad, *users, *sizes, run, num_warps=1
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
