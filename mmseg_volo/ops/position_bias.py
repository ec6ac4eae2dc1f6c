"""TransNeXt's continuous position bias, from a small table and never as a whole matrix.

Each axis has few distinct query-to-key offsets, and resizing is linear and separable. So the MLP
runs on one table of (row offset, column offset), and each axis reads it through up to four taps.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from mmseg_volo.ops.backend import at_least_float32, chunk_elements, exporting, inspected
from mmseg_volo.ops.cpu.memory import constant
from mmseg_volo.ops.cpu.prepared import at_rest, prepared
from mmseg_volo.ops.resample import bilinear_matrix, tap_tables

_MOST_KEPT = 2**21  # elements in a block's strips: enough for a window of 512x512


class BiasAxis(NamedTuple):
    """For `size` queries and `keys` keys along one axis, which table entries each pair mixes."""

    coordinates: Tensor  # (entries,), ascending
    index: Tensor  # type: ignore[assignment]  # (size, keys, taps)
    weight: Tensor  # (size, keys, taps)


class PositionBias(NamedTuple):
    """bias[head, y, x, ky, kx] = sum_t weight[y, ky, t] * strips[head, index[y, ky, t], x, kx]."""

    strips: Tensor  # (heads, entries, W, key columns)
    index: Tensor  # type: ignore[assignment]
    weight: Tensor

    def dense(self) -> Tensor:
        """(heads, pixels, keys)."""
        mixed = (self.strips[:, self.index] * self.weight[..., None, None]).sum(3)
        return mixed.transpose(2, 3).flatten(3).flatten(1, 2)


@torch.compiler.disable
def bias_axis(size: int, grid: int, ratio: int, pretrain_grid: int, like: Tensor) -> BiasAxis:
    """The bias of `grid` queries and `grid // ratio` pooled keys, resized to `size` queries."""
    traced = exporting() or inspected()  # such tensors must not be kept
    offsets, taps = (_offsets.__wrapped__, _taps.__wrapped__) if traced else (_offsets, _taps)
    kind = like.device, torch.promote_types(like.dtype, torch.float32)
    coordinates = offsets(int(grid), ratio, pretrain_grid, *kind)
    return BiasAxis(coordinates, *taps(int(size), int(grid), ratio, *kind))


def _distinct_offsets(grid: int, ratio: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct offsets from a query to a key's centre, and which of them each pair has."""
    cells = grid // ratio
    first, end = np.arange(cells) * grid // cells, -(-np.arange(1, cells + 1) * grid // cells)
    offsets = np.arange(grid)[:, None] - (first + end - 1) / 2
    return np.unique(offsets.ravel(), return_inverse=True)


@lru_cache(maxsize=64)
def _offsets(
    grid: int, ratio: int, pretrain_grid: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    distance = _distinct_offsets(grid, ratio)[0] * 8 / (pretrain_grid - 1)
    return constant(np.sign(distance) * np.log2(1 + np.abs(distance)) / 3, device, dtype)


@lru_cache(maxsize=64)
def _taps(
    size: int, grid: int, ratio: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    cells, entry = grid // ratio, _distinct_offsets(grid, ratio)[1]
    mix = sparse.kron(bilinear_matrix(grid, size), bilinear_matrix(cells, size // ratio), "csr")
    pairs, weight = (table.reshape(size, size // ratio, -1) for table in tap_tables(mix))
    return constant(entry[pairs], device, torch.int64), constant(weight, device, dtype)


class _AtSwitches(torch.autograd.Function):
    """Adds (3, MLPs, heads, units) changes to each row of a table, at (MLPs, ys, units) places."""

    @staticmethod
    def forward(ctx: Any, changes: Tensor, switches: Tensor, length: int) -> Tensor:
        ctx.save_for_backward(switches)
        shape = (*changes.shape[:3], *switches.shape[1:])
        return changes.new_zeros(*shape[:4], length).scatter_add_(
            4, switches[:, None].expand(shape), changes[..., None, :].expand(shape)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """Summed while it is gathered: autograd's own would first make a value for each row."""
        (switches,), (_, count, heads, rows, length) = ctx.saved_tensors, grad.shape
        starts = length * torch.arange(count * rows, device=grad.device).view(count, rows, 1)
        cells = grad.permute(1, 3, 4, 0, 2).reshape(-1, 3 * heads).contiguous()
        summed = F.embedding_bag((switches + starts).mT.reshape(-1, rows), cells, mode="sum")
        return summed.view(count, -1, 3, heads).permute(2, 0, 3, 1), None, None


def _tables(ys: Tensor, xs: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """`fc2(ReLU(fc1([y, x])))` for all pairs and a stack of MLPs, as (xs, MLPs, heads, ys).

    Along a row of the table each hidden unit switches on or off once, so the row is piecewise
    linear. Adding each unit's line at its switch and taking a running sum gives the row without
    ever forming the (ys, xs, 512) hidden layer.
    """
    first = torch.cat([w1, b1[..., None]], 2).permute(2, 0, 1)[:, :, None]  # (3, MLPs, 1, units)
    if exporting():  # a constant, which the runtime folds once
        hidden = (xs[:, None, None, None] * first[1] + (ys[:, None] * first[0] + first[2])).relu()
        return w2 @ hidden.mT + b2[..., None]
    with torch.no_grad():
        switches = torch.searchsorted(xs, -(ys[:, None] * first[0] + first[2]) / first[1])
        falling = first[1].signbit()
    lines = first * w2  # (3, MLPs, heads, units)
    at_start = (lines * falling).sum(-1)[..., None, None]
    steps = _AtSwitches.apply(torch.where(falling, -lines, lines), switches, len(xs) + 1)
    per_y, per_x, offset = steps[..., :-1].cumsum(4) + at_start
    return (per_y * ys[:, None] + per_x * xs + offset + b2[..., None, None]).permute(3, 0, 1, 2)


def _read_columns(tables: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """(xs, ..., ys) tables to (..., ys, W, key columns) strips, through a `BiasAxis`'s taps."""
    pairs, index, weight = index.shape[:2], index.flatten(0, 1), weight.flatten(0, 1)
    entries = tables.flatten(1).contiguous()
    if exporting() or inspected():
        strips = (entries[index] * weight[..., None]).sum(1)
    else:
        strips = F.embedding_bag(index, entries, mode="sum", per_sample_weights=weight)
    return strips.t().contiguous().view(*tables.shape[1:], *pairs)


def position_bias(
    rows: BiasAxis, columns: BiasAxis, mlp: Callable[[Tensor], Tensor]
) -> PositionBias:
    """One block's bias, from an MLP that maps (offsets, 2) coordinates to (offsets, heads)."""
    offsets = torch.stack(torch.meshgrid(rows.coordinates, columns.coordinates, indexing="ij"), 2)
    table = at_least_float32(mlp(offsets.flatten(0, 1))).unflatten(0, offsets.shape[:2])
    strips = _read_columns(table.permute(1, 2, 0), columns.index, columns.weight)
    return PositionBias(strips, rows.index, rows.weight)


def _stacked_tables(*tensors: Tensor) -> Tensor:
    """`_tables`, from the four tensors of each MLP in turn, and then `ys` and `xs`."""
    *mlps, ys, xs = tensors
    stacked = (at_least_float32(torch.stack(mlps[part::4])) for part in range(4))
    return _tables(ys, xs, *stacked).contiguous()


def _strips(*tensors: Tensor) -> Tensor:
    """From the arguments of `_stacked_tables`, and then the columns' `index` and `weight`."""
    *of_tables, index, weight = tensors
    return _read_columns(prepared(_stacked_tables, *of_tables), index, weight)


@torch.compiler.disable
def _strips_of(rows: BiasAxis, columns: BiasAxis, mlps: Sequence[Sequence[Tensor]]) -> Tensor:
    tensors = [*chain(*mlps), rows.coordinates, *columns]
    if _strips_size(rows, columns, mlps[0]) > _MOST_KEPT:
        return _strips(*tensors)
    return prepared(_strips, *tensors)


def _strips_size(rows: BiasAxis, columns: BiasAxis, mlp: Sequence[Tensor]) -> int:
    heads = len(mlp[3])
    return heads * len(rows.coordinates) * columns.index.shape[:2].numel()


def position_biases(
    rows: BiasAxis, columns: BiasAxis, mlps: Sequence[Sequence[Tensor]]
) -> Iterator[PositionBias]:
    """Each block's bias, from the weight and bias of its `cpb_fc1` and then of its `cpb_fc2`.

    Small ones are made several at once, since their cost is in the number of operators.
    """
    count = chunk_elements(rows.weight, on_cpu=2**22) // _strips_size(rows, columns, mlps[0]) // 8
    if count < 1 or exporting() or at_rest(rows.weight):  # at rest, each is kept for any size
        count = 1
    for first in range(0, len(mlps), count):
        for strips in _strips_of(rows, columns, mlps[first : first + count]).unbind():
            yield PositionBias(strips, rows.index, rows.weight)
