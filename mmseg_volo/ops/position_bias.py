"""TransNeXt's continuous position bias, from a small table and never as a whole matrix.

Each axis has few distinct query-to-key offsets, and resizing is linear and separable. So the MLP
runs on one table of (row offset, column offset), and each axis reads it through up to four taps.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from mmseg_volo.ops.backend import at_least_float32, exporting
from mmseg_volo.ops.resample import bilinear_matrix, constant, taps_of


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


@torch.compiler.disable
def bias_axis(size: int, grid: int, ratio: int, pretrain_grid: int, like: Tensor) -> BiasAxis:
    """The bias of `grid` queries and `grid // ratio` pooled keys, resized to `size` queries."""
    make = _bias_axis.__wrapped__ if exporting() else _bias_axis  # traced tensors must not be kept
    dtype = torch.promote_types(like.dtype, torch.float32)
    return make(int(size), int(grid), ratio, pretrain_grid, like.device, dtype)


@lru_cache(maxsize=64)
def _bias_axis(
    size: int, grid: int, ratio: int, pretrain_grid: int, device: torch.device, dtype: torch.dtype
) -> BiasAxis:
    cells = grid // ratio
    first, end = np.arange(cells) * grid // cells, -(-np.arange(1, cells + 1) * grid // cells)
    offsets = np.arange(grid)[:, None] - (first + end - 1) / 2
    distinct, entry = np.unique(offsets.ravel(), return_inverse=True)
    distance = distinct * 8 / (pretrain_grid - 1)
    coordinates = np.sign(distance) * np.log2(1 + np.abs(distance)) / 3

    mix = sparse.kron(bilinear_matrix(grid, size), bilinear_matrix(cells, size // ratio), "csr")
    pairs, weight = taps_of(mix, device, dtype)
    with torch.inference_mode(False):
        index, shape = constant(entry, device, torch.int64)[pairs], (size, size // ratio, -1)
        return BiasAxis(constant(coordinates, device, dtype), index.view(shape), weight.view(shape))


def _table(ys: Tensor, xs: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """`fc2(ReLU(fc1([y, x])))` for all pairs, as (xs, heads, ys).

    Along a row of the table each hidden unit switches on or off once, so the row is piecewise
    linear. Adding each unit's line at its switch and taking a running sum gives the row without
    ever forming the (ys, xs, 512) hidden layer.
    """
    if exporting():  # a constant, which the runtime folds once
        hidden = (xs[:, None, None] * w1[:, 1] + (ys[:, None] * w1[:, 0] + b1)).relu()
        return F.linear(hidden, w2, b2).transpose(1, 2)
    with torch.no_grad():
        roots = -(ys[:, None] * w1[:, 0] + b1) / w1[:, 1]
        switches = torch.searchsorted(xs, roots)
        falling = w1[:, 1].signbit()
    lines = (torch.stack([w1[:, 0], w1[:, 1], b1])[:, None] * w2)[
        :, :, None
    ]  # (3, heads, 1, units)
    at_start = (lines * falling).sum(-1, keepdim=True)
    shape = (*lines.shape[:2], ys.shape[0], -1)
    steps = lines.new_zeros(*shape[:3], xs.shape[0] + 1).scatter_add(
        3, switches.expand(shape), torch.where(falling, -lines, lines).expand(shape)
    )
    per_y, per_x, offset = steps[..., :-1].cumsum(3) + at_start
    return (per_y * ys[:, None] + per_x * xs + offset + b2[:, None, None]).permute(2, 0, 1)


@torch.compiler.disable
def position_bias(rows: BiasAxis, columns: BiasAxis, *mlp: Tensor) -> PositionBias:
    """`mlp` is the weight and bias of `cpb_fc1`, then those of `cpb_fc2`."""
    table = _table(rows.coordinates, columns.coordinates, *map(at_least_float32, mlp))
    index, weight = columns.index.flatten(0, 1), columns.weight.flatten(0, 1)
    entries = table.flatten(1).contiguous()
    if exporting():
        strips = (entries[index] * weight[..., None]).sum(1)
    else:
        strips = F.embedding_bag(index, entries, mode="sum", per_sample_weights=weight)
    strips = strips.t().contiguous().view(*table.shape[1:], *columns.index.shape[:2])
    return PositionBias(strips, rows.index, rows.weight)
