"""TransNeXt's position bias as ONNX operators. The file holds a small table for each block."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mmseg_volo.backbones.transnext import POOL_RATIOS, STRIDES, CosineAttention, TransNeXt
from mmseg_volo.deploy.graph.builder import END, Value, concatenate
from mmseg_volo.deploy.graph.layers import linear, pooling_matrix, project, resize
from mmseg_volo.ops.position_bias import bias_axis


class Axis(NamedTuple):
    """How the queries and keys along one axis of a stage read the table."""

    queries: Value
    keys: Value
    ratio: int  # of queries to keys
    coordinates: Tensor | Value  # (entries,); a tensor if they do not depend on the input's size
    mix: Value  # (entries, queries, keys)


def _own_offsets(queries: Value, keys: Value, pretrain_grid: int) -> tuple[Value, Value]:
    """The table's coordinates, and the (queries, keys) entries of a bias laid out for this size."""
    inside = (pooling_matrix(queries, keys) > 0.0).to_float()
    places = queries.arange().to_float()
    centres = inside @ places / inside.op("ReduceSum", [1], keepdims=0)
    offsets = places.unsqueeze(1) - centres
    distinct, _, entry = queries.graph.write("Unique", offsets.reshape(-1), outputs=3)
    distance = distinct * (8 / (pretrain_grid - 1))
    coordinates = distance.op("Sign") * (distance.op("Abs") + 1.0).op("Log") / math.log(8)
    return coordinates, entry.reshape(queries, keys)


def axis_of(transnext: TransNeXt, stage: int, queries: Value) -> Axis:
    """One of `TransNeXt.bias_axes`."""
    graph, ratio = queries.graph, POOL_RATIOS[stage]
    keys, pretrain_grid = queries // ratio, transnext.pretrain_size // STRIDES[stage]
    coordinates: Tensor | Value
    if transnext.is_extrapolation:
        coordinates, entry = _own_offsets(queries, keys, pretrain_grid)
    else:
        grid = transnext.img_size // STRIDES[stage]
        coordinates, index, _ = bias_axis(grid, grid, ratio, pretrain_grid, torch.empty(0))
        entry = graph.constant(index[..., 0])
    entries = graph.constant(coordinates).length(0).arange()
    chosen = entries.reshape(1, -1, 1, 1).op("Equal", entry).to_float()
    mix = resize(chosen, (queries, keys)).reshape(-1, queries, keys)
    return Axis(queries, keys, ratio, coordinates, mix)


def _table(attn: CosineAttention, rows: Axis, columns: Axis) -> Value:
    """(column entries, heads, row entries)."""
    graph = rows.mix.graph
    if isinstance(rows.coordinates, Tensor) and isinstance(columns.coordinates, Tensor):
        offsets = torch.cartesian_prod(rows.coordinates, columns.coordinates)
        table = attn.bias_mlp(offsets.view(-1, 2)).t()
        return graph.constant(table.unflatten(1, (len(rows.coordinates), -1)).permute(2, 0, 1))
    per_y, per_x = attn.cpb_fc1.weight.chunk(2, 1)
    ys = linear(graph.constant(rows.coordinates).reshape(-1, 1, 1), per_y, attn.cpb_fc1.bias)
    xs = linear(graph.constant(columns.coordinates).reshape(-1, 1), per_x)
    return project((ys + xs).op("Relu"), attn.cpb_fc2).permute(1, 2, 0)


def _distinct(axis: Axis) -> tuple[Value, Value]:
    """(n, entries) mixes of the table's entries, and which of them each (query, key) takes.

    At the size that the table was laid out for, nothing is mixed, and its few entries are enough.
    """
    count = axis.mix.length(0)
    identity = count.arange().unsqueeze(1).op("Equal", count.arange()).to_float()
    candidates = concatenate([identity, axis.mix.reshape(0, -1).permute(1, 0)], 0)
    is_mixed = axis.mix.op("ReduceMax", [0]).op("ReduceMin", keepdims=0) < 1.0
    start, stop = is_mixed.op("Where", count, 0), is_mixed.op("Where", END, count)
    own = (axis.queries * axis.keys).arange().reshape(axis.queries, axis.keys)
    taken = is_mixed.op("Where", own, axis.mix.op("ArgMax", axis=0, keepdims=0))
    return candidates.op("Slice", start, stop, [0]), taken


def position_biases(
    attn: CosineAttention,
    rows: Axis,
    columns: Axis,
    groups: list[int],
    bands: list[Value],
    spare: int,
) -> list[list[Value]]:
    """The (heads, pixels, keys) bias in pieces: for each group of heads, for each band of rows.

    The keys go column by column. The bias is then made by copying columns, with no transposing.

    Args:
        groups: how many heads each has.
        bands: how many rows of queries each has.
        spare: how many columns of keys to add, whose bias is zero.
    """
    mixes, taken = _distinct(columns)
    tables = mixes @ _table(attn, rows, columns).reshape(0, -1)
    tables = tables.pad(0, 1, 0)  # entry 0 is for the spare keys
    tables = tables.reshape(0, attn.heads, -1).permute(1, 0, 2)
    taken = (taken + 1).pad(1, 0, spare)
    row_mixes = rows.mix.permute(1, 0, 2).split(0, *bands)
    key_count = rows.keys * (columns.keys + spare)
    return [
        [(table @ mix).take(taken, 2).reshape(0, -1, key_count) for mix in row_mixes]
        for table in tables.unsqueeze(1).split(0, *groups)
    ]
