"""`backbones/transnext.py` as ONNX operators. Maps are (B, H, W, C)."""

from collections.abc import Iterator
from itertools import product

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
from mmseg_volo.deploy.graph.position_bias import Axis, axis_of, position_bias

_NEVER = -1e4  # a logit whose weight rounds to zero


def _by_head(x: Value, weight: Tensor, bias: Tensor) -> Value:
    """A linear layer from a map to (B, heads, pixels, D)."""
    heads = len(weight) // HEAD_WIDTH
    return linear(x, weight, bias).reshape(0, -1, heads, HEAD_WIDTH).permute(0, 2, 1, 3)


def _unit(x: Value) -> Value:
    return x / x.op("ReduceL2", [-1]).op("Max", 1e-12)


def _sharpened(attn: CosineAttention, unit_query: Value, key_count: Value) -> Value:
    gain = key_count.op("Log") * F.softplus(attn.temperature)
    return (unit_query + attn.query_embedding) * gain


def _merged_heads(attn: CosineAttention, mixed: Value, rows: Axis, columns: Axis) -> Value:
    """From (B, heads, pixels, D) to the attention's output."""
    shape = (0, rows.queries, columns.queries, attn.proj.in_features)
    return project(mixed.permute(0, 2, 1, 3).reshape(*shape), attn.proj)


def _neighbours(height: Value, width: Value) -> tuple[Value, Value]:
    """Two (pixels, 9) tables: each neighbour's number, and 1 or 0 for whether it is on the map."""
    down, right = zip(*product((-1, 0, 1), repeat=2))
    y = height.arange().reshape(-1, 1, 1) + down
    x = width.arange().reshape(1, -1, 1) + right
    inside = (((y > -1) & (y < height)) & ((x > -1) & (x < width))).reshape(-1, 9)
    return inside.op("Where", (y * width + x).reshape(-1, 9), 0), inside.to_float()


def _pooled(attn: AggregatedAttention, x: Value, rows: Axis, columns: Axis) -> Value:
    width = attn.sr.out_channels
    x = linear(x, attn.sr.weight.flatten(1), attn.sr.bias).op("Gelu")
    x = pooling_matrix(rows.queries, rows.keys) @ x.reshape(0, 0, -1)
    x = pooling_matrix(columns.queries, columns.keys) @ x.reshape(0, 0, -1, width)
    return layer_norm(x, attn.norm)


def _aggregated_attention(attn: AggregatedAttention, x: Value, rows: Axis, columns: Axis) -> Value:
    to_key, to_value = zip(attn.kv.weight.chunk(2), attn.kv.bias.chunk(2))
    pooled, pooled_count = _pooled(attn, x, rows, columns), rows.keys * columns.keys
    neighbours, inside = _neighbours(rows.queries, columns.queries)
    unit_query = _unit(_by_head(x, attn.q.weight, attn.q.bias))
    query = _sharpened(attn, unit_query, inside.op("ReduceSum", [1]) + pooled_count.to_float())

    near_keys = _unit(_by_head(x, *to_key)).take(neighbours, 2)  # (B, heads, pixels, 9, D)
    near = (near_keys @ query.unsqueeze(4)).reshape(0, 0, 0, 9)
    near = near + attn.relative_pos_bias_local[:, None] + (inside - 1.0) * -_NEVER
    far = query @ _unit(_by_head(pooled, *to_key)).permute(0, 1, 3, 2)
    far = far + position_bias(attn, rows, columns)
    near, far = concatenate([near, far], 3).op("Softmax").split(3, 9, pooled_count)

    near = (near + unit_query @ attn.learnable_tokens + attn.learnable_bias) * inside
    near_values = _by_head(x, *to_value).take(neighbours, 2)
    mixed = (near.unsqueeze(3) @ near_values).reshape(0, 0, 0, HEAD_WIDTH)
    return _merged_heads(attn, mixed + far @ _by_head(pooled, *to_value), rows, columns)


def _global_attention(attn: GlobalAttention, x: Value, rows: Axis, columns: Axis) -> Value:
    layers = zip(attn.qkv.weight.chunk(3), attn.qkv.bias.chunk(3))
    query, key, value = (_by_head(x, *layer) for layer in layers)
    query = _sharpened(attn, _unit(query), (rows.keys * columns.keys).to_float())
    logits = query @ _unit(key).permute(0, 1, 3, 2) + position_bias(attn, rows, columns)
    return _merged_heads(attn, logits.op("Softmax") @ value, rows, columns)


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
