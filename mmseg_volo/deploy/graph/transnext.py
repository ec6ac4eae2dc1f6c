"""`backbones/transnext.py` as ONNX operators. Maps are (B, H, W, C)."""

from collections.abc import Iterator
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.backbones.transnext import (
    HEAD_WIDTH,
    AggregatedAttention,
    ConvGLU,
    CosineAttention,
    GlobalAttention,
    TransNeXt,
)
from mmseg_volo.deploy.graph.builder import Value, concatenate
from mmseg_volo.deploy.graph.layers import (
    convolve,
    layer_norm,
    linear,
    pooling_matrix,
    project,
    residual_block,
    size_of,
    to_pixels,
    to_planes,
)
from mmseg_volo.deploy.graph.neighbours import Neighbours
from mmseg_volo.deploy.graph.position_bias import Axis, axis_of, position_biases

_NEVER = -1e4  # a logit whose weight rounds to zero
# By a stage's pooling ratio: the heads in a piece of attention, and the bands of rows. There are
# bands only with single heads. Smaller pieces would add nodes, which cost memory to load.
_PIECES = {8: (1, 8), 4: (1, 1), 2: (3, 1), 1: (24, 1)}


def _by_head(x: Value, weight: Tensor, bias: Tensor) -> Value:
    """A linear layer from a map to (B, pixels, heads, D)."""
    return linear(x, weight, bias).reshape(0, -1, len(weight) // HEAD_WIDTH, HEAD_WIDTH)


def _swapped(x: Value) -> Value:
    """Swap axes 1 and 2: pixels and heads, or rows and columns."""
    return x.permute(0, 2, 1, 3)


def _unit(x: Value) -> Value:
    return x / x.op("ReduceL2", [-1]).op("Max", 1e-12)


def _sharpened(attn: CosineAttention, unit_query: Value, key_count: Value) -> Value:
    gain = key_count.op("Log") * F.softplus(attn.temperature[:, 0])
    return (unit_query + attn.query_embedding[:, 0]) * gain


def _merged_heads(attn: CosineAttention, mixed: Value, rows: Axis, columns: Axis) -> Value:
    """From (B, pixels, heads, D) to the attention's output."""
    return project(mixed.reshape(0, rows.queries, columns.queries, -1), attn.proj)


def _pooled(attn: AggregatedAttention, x: Value, rows: Axis, columns: Axis) -> Value:
    width = attn.sr.out_channels
    x = linear(x, attn.sr.weight.flatten(1), attn.sr.bias).op("Gelu")
    x = pooling_matrix(rows.queries, rows.keys) @ x.reshape(0, 0, -1)
    x = pooling_matrix(columns.queries, columns.keys) @ x.reshape(0, 0, -1, width)
    return layer_norm(x, attn.norm)


def _attended(
    attn: CosineAttention, tokens: list[Value], rows: Axis, columns: Axis, spare: int = 0
) -> Value:
    """(B, pixels, heads, D), from queries, keys and values as (B, tokens, heads, D).

    It works in pieces, so that the logits are never held whole.
    """
    group, band_count = _PIECES[rows.ratio]
    groups = [min(group, attn.heads - first) for first in range(0, attn.heads, group)]
    edges = [rows.queries * band // band_count for band in range(band_count + 1)]
    bands = [bottom - top for top, bottom in pairwise(edges)]
    queries = _swapped(tokens[0]).split(1, *groups)
    keys = tokens[1].permute(0, 2, 3, 1).split(1, *groups)
    values = _swapped(tokens[2]).split(1, *groups)
    biases = position_biases(attn, rows, columns, groups, bands, spare)

    mixed = []
    for query, key, value, own_biases in zip(queries, keys, values, biases):
        parts = query.split(2, *(band * columns.queries for band in bands))
        for part, bias in zip(parts, own_biases):
            mixed.append((part @ key + bias).op("Softmax") @ value)
    joined = concatenate(mixed, 1 if band_count == 1 else 2)
    return _swapped(joined.reshape(0, attn.heads, rows.queries * columns.queries, -1))


def _with_stand_ins(x: Value, count: Value) -> Value:
    """Add `count` tokens to (B, tokens, heads, D), and a channel that is 1 only for them."""
    tokens = x.length(1)
    is_added = ((tokens + count).arange() > tokens - 1).to_float().unsqueeze(1, 2)
    return x.pad(1, 0, count).pad(3, 0, 1) + is_added.pad(2, HEAD_WIDTH, 0)


def _aggregated_attention(attn: AggregatedAttention, x: Value, rows: Axis, columns: Axis) -> Value:
    to_key, to_value = zip(attn.kv.weight.chunk(2), attn.kv.bias.chunk(2))
    near = Neighbours(rows.queries, columns.queries, attn.heads)
    key_count = near.inside.op("ReduceSum", [0]) + (rows.keys * columns.keys).to_float()
    unit_query = _unit(_by_head(x, attn.q.weight, attn.q.bias))
    query = _sharpened(attn, unit_query, key_count.reshape(-1, 1, 1))

    logits = near.dot_products(query, _unit(_by_head(x, *to_key)))  # (B, 9, heads, pixels)
    logits = logits + attn.relative_pos_bias_local.t()[..., None] + (near.inside - 1.0) * -_NEVER
    largest = logits.op("ReduceMax", [1])
    near_weights = (logits - largest).op("Exp")
    near_total = near_weights.op("ReduceSum", [1])

    # Near and pooled keys share one softmax, but joining their logits would copy them all twice.
    # So one more column of pooled keys stands in for the near ones, and collects their share.
    pooled = _swapped(_pooled(attn, x, rows, columns))
    keys = _with_stand_ins(_unit(_by_head(pooled, *to_key)), rows.keys)
    values = _with_stand_ins(_by_head(pooled, *to_value), rows.keys)
    stand_in_logit = largest + (near_total / rows.keys.to_float()).op("Log")
    tokens = [concatenate([query, stand_in_logit.permute(0, 3, 2, 1)], 3), keys, values]
    far_mixed, near_share = _attended(attn, tokens, rows, columns, spare=1).split(3, HEAD_WIDTH, 1)
    near_weights = near_weights * (near_share.permute(0, 3, 2, 1) / near_total)

    by_channel = unit_query.permute(0, 2, 3, 1)
    learned = x.graph.constant(attn.learnable_tokens.mT) @ by_channel + attn.learnable_bias.mT
    near_weights = (near_weights + _swapped(learned)) * near.inside
    near_mixed = near.weighted_sum(near_weights, _by_head(x, *to_value))
    return _merged_heads(attn, near_mixed + far_mixed, rows, columns)


def _global_attention(attn: GlobalAttention, x: Value, rows: Axis, columns: Axis) -> Value:
    to_query, to_key, to_value = zip(attn.qkv.weight.chunk(3), attn.qkv.bias.chunk(3))
    query = _sharpened(attn, _unit(_by_head(x, *to_query)), (rows.keys * columns.keys).to_float())
    by_column = _swapped(x)  # as the bias has its keys
    key, value = _unit(_by_head(by_column, *to_key)), _by_head(by_column, *to_value)
    return _merged_heads(attn, _attended(attn, [query, key, value], rows, columns), rows, columns)


def _conv_glu(glu: ConvGLU, x: Value, rows: Axis, columns: Axis) -> Value:
    gate, value = (linear(x, *half) for half in zip(glu.fc1.weight.chunk(2), glu.fc1.bias.chunk(2)))
    gate = to_pixels(convolve(to_planes(gate), glu.dwconv.dwconv))
    return project(gate.op("Gelu") * value, glu.fc2)


def stages(transnext: TransNeXt, image: Value) -> Iterator[Value]:
    """`TransNeXt.stages`."""
    planes = image
    for stage in range(4):
        embed, blocks, norm = transnext.stage_layers(stage)
        planes = convolve(planes, embed.proj)
        rows, columns = (axis_of(transnext, stage, side) for side in size_of(planes))
        x = layer_norm(to_pixels(planes), embed.norm)
        attention = _global_attention if stage == 3 else _aggregated_attention
        for block in blocks:
            x = residual_block(block, x, attention, _conv_glu, rows, columns)
        x = layer_norm(x, norm)
        yield x
        planes = to_planes(x)
