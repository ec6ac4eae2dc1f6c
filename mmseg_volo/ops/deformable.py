"""Multi-scale deformable attention, in which each cell of a pyramid reads a few places in it."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.ops import definitions
from mmseg_volo.ops.backend import (
    at_least_float32,
    chosen_backend,
    inspected,
    tracing,
    tuned_for_cpu,
    uses_triton,
)
from mmseg_volo.ops.cpu.memory import constant
from mmseg_volo.ops.cpu.neighbours import chosen_dots

Sizes = tuple[tuple[int, int], ...]  # each level's height and width
_BORDER = 2  # cells of zeros around a level: enough for all four neighbours of a place outside


@lru_cache(maxsize=8)
def _own_places(sizes: Sizes, points: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(N, 1, levels, points, 2): each cell's centre, in the cells of every level. x comes first."""
    centres = []
    for height, width in sizes:
        grid = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).reshape(-1, 2)
        centres.append((grid + 0.5) / (width, height))
    places = np.concatenate(centres)[:, None] * np.flip(sizes, 1) - 0.5
    return constant(places[:, None, :, None].repeat(points, 3), device, dtype)


class _Taps(NamedTuple):
    """Each is (B * N * heads, levels * points)."""

    rows: Tensor  # of the sheet's table, for the neighbour above and to the left
    across: Tensor  # how far the place lies beyond that neighbour, from 0 to 1
    down: Tensor

    def shares(self, weights: Tensor) -> Iterator[Tensor]:
        """The weights, divided among the four neighbours in reading order."""
        below = weights * self.down
        for row in weights - below, below:
            right = row * self.across
            yield row - right
            yield right


class _Sheet:
    """All levels one below the other, with borders, as a table of one row per cell and head.

    On it, a place's four neighbours are always the same numbers of rows apart.
    """

    def __init__(
        self, sizes: Sizes, batch: int, heads: int, points: int, device: torch.device
    ) -> None:
        self.sizes, self.heads = sizes, heads
        self.width = max(width for _, width in sizes) + 2 * _BORDER
        *self.tops, self.height = np.cumsum([_BORDER, *(h + _BORDER for h, _ in sizes)]).tolist()
        self.steps = (0, heads, self.width * heads, (self.width + 1) * heads)

        # For each of a cell's places, in the order of (heads, levels, points).
        level = np.tile(np.arange(len(sizes)).repeat(points), heads)
        head = np.arange(heads).repeat(len(sizes) * points)
        top = np.arange(batch)[:, None, None] * self.height + np.array(self.tops)[level]
        self.first_rows = constant((top * self.width + _BORDER) * heads + head, device, torch.int32)
        self.lengths = constant(np.flip(sizes, 1)[level].T.copy(), device, torch.float32)

    def levels_of(self, table: Tensor) -> list[Tensor]:
        """Views of (B, h, w, heads, D)."""
        sheet = table.view(-1, self.height, self.width, self.heads, table.shape[1])
        return [
            sheet[:, top : top + height, _BORDER : _BORDER + width]
            for top, (height, width) in zip(self.tops, self.sizes)
        ]

    def table_of(self, value: Tensor) -> Tensor:
        table = value.new_zeros(len(value) * self.height * self.width * self.heads, value.shape[3])
        parts = value.split([height * width for height, width in self.sizes], 1)
        for level, part in zip(self.levels_of(table), parts):
            level.copy_(part.unflatten(1, level.shape[1:3]))
        return table

    def taps(self, places: Tensor) -> _Taps:
        each = places.shape[3] * places.shape[4]
        cells, fractions = [], []
        for along, lengths in zip(places.flatten(2, 4).unbind(3), self.lengths):
            along = along.clamp_min(-_BORDER).clamp_max_(lengths)
            cell = along.floor()
            fractions.append(along.sub_(cell).view(-1, each))
            cells.append(cell.nan_to_num_().int())  # a NaN goes on in its fraction
        rows = self.first_rows.add(cells[0], alpha=self.heads)
        rows.add_(cells[1], alpha=self.width * self.heads)
        return _Taps(rows.view(-1, each), *fractions)


_sheet = lru_cache(maxsize=8)(_Sheet)


def _table_grad(sheet: _Sheet, taps: _Taps, weights: Tensor, grad: Tensor, length: int) -> Tensor:
    """Sorted by the row that they read, the taps gather their gradients instead of scattering."""
    rows, order = taps.rows.flatten().sort(stable=True)
    readers = order.int().div_(weights.shape[1], rounding_mode="trunc")
    counts = rows.new_zeros(length - sheet.steps[-1])
    counts.index_add_(0, rows, torch.ones_like(rows))  # `bincount` would make a GPU wait
    starts = (counts.cumsum(0) - counts).int()
    total = grad.new_zeros(length, grad.shape[1])
    for step, share in zip(sheet.steps, taps.shares(weights)):
        how: dict[str, Any] = dict(mode="sum", per_sample_weights=share.take(order))
        total[step : step + len(starts)] += F.embedding_bag(readers, grad, starts, **how)
    return total


def _dots(sheet: _Sheet, taps: _Taps, table: Tensor, grad: Tensor) -> Iterator[Tensor]:
    """For each of the four neighbours, its value times its reader's gradient."""
    count, each = taps.rows.shape
    starts = each * torch.arange(count + 1, dtype=torch.int32, device=grad.device)
    for step in sheet.steps:
        if tuned_for_cpu(grad):
            yield chosen_dots(grad, table[step:], starts, taps.rows.flatten()).view(count, each)
        else:
            yield (table[step:][taps.rows] * grad[:, None]).sum(2)


class _WeightedSamples(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, places: Tensor, weights: Tensor, sizes: Sizes) -> Tensor:
        ctx.save_for_backward(value, places, weights)
        ctx.sheet = sheet = _sheet(sizes, len(value), value.shape[2], places.shape[4], value.device)
        table, taps = sheet.table_of(value.detach()), sheet.taps(places)
        total, *others = (
            F.embedding_bag(taps.rows, table[step:], mode="sum", per_sample_weights=share)
            for step, share in zip(sheet.steps, taps.shares(weights.view(taps.rows.shape)))
        )
        for term in others:
            total += term
        return total.view(value.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        value, places, weights = ctx.saved_tensors
        sheet, grad = ctx.sheet, grad.reshape(-1, value.shape[3]).contiguous()
        table, taps = sheet.table_of(value), sheet.taps(places)
        by_tap = weights.view(taps.rows.shape)

        table_grad = _table_grad(sheet, taps, by_tap, grad, len(table))
        value_grad = torch.cat([level.flatten(1, 2) for level in sheet.levels_of(table_grad)], 1)

        upper_left, upper_right, lower_left, lower_right = _dots(sheet, taps, table, grad)
        upper = upper_left.lerp(upper_right, taps.across)
        lower = lower_left.lerp(lower_right, taps.across)
        along_x = (upper_right - upper_left).lerp_(lower_right - lower_left, taps.down)
        places_grad = torch.stack([along_x * by_tap, (lower - upper) * by_tap], 2)
        weights_grad = upper.lerp(lower, taps.down)
        return value_grad, places_grad.view(places.shape), weights_grad.view(weights.shape), None


def deformable_attention(value: Tensor, offsets: Tensor, logits: Tensor, sizes: Sizes) -> Tensor:
    """For each cell and head, a weighted mean of bilinear samples. Outside a level is zero.

    Args:
        value: (B, N, heads, D), the cells of each level in turn, in row-major order.
        offsets: (B, N, heads, levels, points, 2), from the cell's own centre, in cells of the level
            that is read. x comes first.
        logits: (B, N, heads, levels * points), under one softmax.

    Returns:
        (B, N, heads, D).
    """
    if inspected() or tracing():
        return definitions.deformable_attention(value, offsets, logits, sizes)
    offsets = at_least_float32(offsets)  # half types cannot tell the cells of a large map apart
    places = offsets + _own_places(sizes, offsets.shape[4], offsets.device, offsets.dtype)
    # A softmax over a leading axis is vectorised; over a last axis of twelve it is not.
    weights = logits.movedim(3, 0).softmax(0, offsets.dtype).movedim(0, 3).contiguous()
    # The kernel has never run on a GPU, so `auto` does not choose it.
    if chosen_backend() == "triton" and uses_triton(value):
        from mmseg_volo.ops.gpu.deformable import weighted_samples

        return weighted_samples(value, places, weights, np.ravel(sizes).tolist())
    with torch.autocast(value.device.type, enabled=False):
        mixed = _WeightedSamples.apply(value.to(places.dtype), places.contiguous(), weights, sizes)
    return mixed.to(value.dtype)
