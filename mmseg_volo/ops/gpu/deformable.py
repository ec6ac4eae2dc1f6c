"""Deformable attention in Triton. The values' gradient is summed with atomics.

A program takes `BLOCK` readers, each one head of one cell, whose `WIDTH` is padded to `LANES`.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mmseg_volo.ops.cpu.memory import constant

_BLOCK = 32


@triton.jit
def _readers(count, cells, heads, BLOCK):
    """This program's readers, which exist, and each one's row for its image's first cell."""
    reader = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return reader, reader < count, reader // (cells * heads) * cells * heads + reader % heads


@triton.jit
def _cell_and_fraction(pointers, live, length):
    """Along one axis. A NaN reads outside, and goes on in its fraction."""
    place = tl.load(pointers, live, 0.0)
    cell = tl.floor(place)
    near = (cell >= -1) & (cell < length)
    return tl.where(near, cell, -2.0).to(tl.int32), place - cell


@triton.jit
def _level(levels, index):
    """Its first cell, its height and its width."""
    row = levels + 3 * index
    return tl.load(row), tl.load(row + 1), tl.load(row + 2)


@triton.jit
def _neighbour(first, live, level, y, x, heads, WIDTH, LANES):
    """Where the values of cell (y, x) of this level lie, and which of them exist."""
    start, height, width = level
    lane = tl.arange(0, LANES)[None, :]
    inside = live & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    row = first + (start + y * width + x).to(tl.int64) * heads
    return row[:, None] * WIDTH + lane, inside[:, None] & (lane < WIDTH)


@triton.jit
def sample_kernel(
    value, places, weights, levels, out, count, cells, heads, taps, points,
    WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    reader, live, first = _readers(count, cells, heads, BLOCK)
    total = tl.zeros((BLOCK, LANES), tl.float32)
    for index in range(taps):
        level, tap = _level(levels, index // points), reader * taps + index
        x, across = _cell_and_fraction(places + 2 * tap, live, level[2])
        y, down = _cell_and_fraction(places + 2 * tap + 1, live, level[1])
        weight = tl.load(weights + tap, live, 0.0)
        for k in tl.static_range(4):
            at, exists = _neighbour(first, live, level, y + k // 2, x + k % 2, heads, WIDTH, LANES)
            share = (down if k // 2 else 1 - down) * (across if k % 2 else 1 - across)
            total += (weight * share)[:, None] * tl.load(value + at, exists, 0.0).to(tl.float32)
    lane = tl.arange(0, LANES)[None, :]
    tl.store(out + reader[:, None] * WIDTH + lane, total, live[:, None] & (lane < WIDTH))


@triton.jit
def grad_kernel(
    value, places, weights, levels, grad, value_grad, places_grad, weights_grad,
    count, cells, heads, taps, points,
    WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    reader, live, first = _readers(count, cells, heads, BLOCK)
    lane = tl.arange(0, LANES)[None, :]
    upstream = tl.load(grad + reader[:, None] * WIDTH + lane, live[:, None] & (lane < WIDTH), 0.0)
    upstream = upstream.to(tl.float32)
    for index in range(taps):
        level, tap = _level(levels, index // points), reader * taps + index
        x, across = _cell_and_fraction(places + 2 * tap, live, level[2])
        y, down = _cell_and_fraction(places + 2 * tap + 1, live, level[1])
        weight = tl.load(weights + tap, live, 0.0)
        sample = tl.zeros((BLOCK,), tl.float32)
        along_x, along_y = sample, sample
        for k in tl.static_range(4):
            at, exists = _neighbour(first, live, level, y + k // 2, x + k % 2, heads, WIDTH, LANES)
            of_row = down if k // 2 else 1 - down
            of_column = across if k % 2 else 1 - across
            part = (weight * of_row * of_column)[:, None] * upstream
            tl.atomic_add(value_grad + at, part, exists, sem="relaxed")
            dot = tl.sum(upstream * tl.load(value + at, exists, 0.0).to(tl.float32), 1)
            sample += of_row * of_column * dot
            along_x += (k % 2 * 2 - 1) * of_row * dot
            along_y += (k // 2 * 2 - 1) * of_column * dot
        tl.store(weights_grad + tap, sample, live)
        tl.store(places_grad + 2 * tap, weight * along_x, live)
        tl.store(places_grad + 2 * tap + 1, weight * along_y, live)


@lru_cache(maxsize=8)
def _level_table(sides: tuple[int, ...], device: torch.device) -> Tensor:
    sizes = np.reshape(sides, (-1, 2))
    areas = sizes.prod(1)
    return constant(np.column_stack([areas.cumsum() - areas, sizes]), device, torch.int32)


def _launch(kernel: Any, inputs: tuple[Tensor, ...], sides: list[int], *others: Tensor) -> None:
    value, places, weights = (x.contiguous() for x in inputs)
    batch, cells, heads, width = value.shape
    count, levels = batch * cells * heads, _level_table(tuple(sides), value.device)
    sizes = count, cells, heads, weights.shape[3], places.shape[4]
    tiles = width, triton.next_power_of_2(width), _BLOCK
    with torch.cuda.device_of(value):
        kernel[(triton.cdiv(count, _BLOCK),)](
            value, places, weights, levels, *others, *sizes, *tiles
        )


@torch.library.custom_op("mmseg_volo::weighted_samples", mutates_args=())
def weighted_samples(value: Tensor, places: Tensor, weights: Tensor, sides: list[int]) -> Tensor:
    """For each cell and head, the weighted sum of bilinear samples.

    Args:
        value: (B, N, heads, D), as is the result.
        places: (B, N, heads, levels, points, 2) in float32, in cells of each level.
        weights: (B, N, heads, levels * points) in float32.
        sides: each level's height and width in turn.
    """
    out = value.new_empty(value.shape)
    _launch(sample_kernel, (value, places, weights), sides, out)
    return out


@torch.library.custom_op("mmseg_volo::weighted_samples_backward", mutates_args=())
def _backward(
    grad: Tensor, value: Tensor, places: Tensor, weights: Tensor, sides: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    value_grad = value.new_zeros(value.shape, dtype=torch.float32)
    others = places.new_empty(places.shape), weights.new_empty(weights.shape)
    _launch(grad_kernel, (value, places, weights), sides, grad.contiguous(), value_grad, *others)
    return value_grad.to(value.dtype), *others


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.sides = inputs[3]


weighted_samples.register_fake(lambda value, *rest: value.new_empty(value.shape))
_backward.register_fake(lambda grad, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))
weighted_samples.register_autograd(
    lambda ctx, grad: (*_backward(grad, *ctx.saved_tensors, ctx.sides), None), setup_context=_save
)
