"""TransNeXt's position bias as ONNX operators. The file holds a small table for each block."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mmseg_volo.backbones.transnext import POOL_RATIOS, STRIDES, CosineAttention, TransNeXt
from mmseg_volo.deploy.graph.builder import Value
from mmseg_volo.deploy.graph.layers import linear, pooling_matrix, project, resize
from mmseg_volo.ops.position_bias import bias_axis


class Axis(NamedTuple):
    """How the queries and keys along one axis of a stage read the table."""

    queries: Value
    keys: Value
    coordinates: Tensor | Value  # (entries,); a tensor if they do not depend on the input's size
    mix: Value  # (entries, queries * keys)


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
    mix = resize(chosen, (queries, keys)).reshape(-1, queries * keys)
    return Axis(queries, keys, coordinates, mix)


def _table(attn: CosineAttention, rows: Axis, columns: Axis) -> Value:
    """(heads, row entries, column entries)."""
    graph = rows.mix.graph
    if isinstance(rows.coordinates, Tensor) and isinstance(columns.coordinates, Tensor):
        offsets = torch.cartesian_prod(rows.coordinates, columns.coordinates)
        table = attn.bias_mlp(offsets.view(-1, 2)).t()
        return graph.constant(table.unflatten(1, (len(rows.coordinates), -1)))
    per_y, per_x = attn.cpb_fc1.weight.chunk(2, 1)
    ys = linear(graph.constant(rows.coordinates).reshape(-1, 1, 1), per_y, attn.cpb_fc1.bias)
    xs = linear(graph.constant(columns.coordinates).reshape(-1, 1), per_x)
    return project((ys + xs).op("Relu"), attn.cpb_fc2).permute(2, 0, 1)


def position_bias(attn: CosineAttention, rows: Axis, columns: Axis) -> Value:
    """(heads, pixels, keys)."""
    bias = rows.mix.permute(1, 0) @ (_table(attn, rows, columns) @ columns.mix)
    bias = bias.reshape(0, rows.queries, rows.keys, columns.queries, columns.keys)
    return bias.permute(0, 1, 3, 2, 4).reshape(0, -1, rows.keys * columns.keys)
