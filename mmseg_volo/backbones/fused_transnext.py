"""The fused form of `transnext.py`, module by module. All maps are (B, H, W, C)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mmseg_volo.backbones.fused_blocks import run_stage
from mmseg_volo.layers.fused import convolve, layer_norm, project
from mmseg_volo.ops.aggregated import aggregated_attention, unit
from mmseg_volo.ops.attention import global_attention
from mmseg_volo.ops.backend import eager_on_cpu
from mmseg_volo.ops.conv import depthwise_gelu, to_pixels
from mmseg_volo.ops.cpu.memory import PIECE
from mmseg_volo.ops.linear import linear, linear_gelu, linear_times
from mmseg_volo.ops.position_bias import PositionBias, position_biases
from mmseg_volo.ops.recompute import cheap
from mmseg_volo.ops.resample import average_pool

if TYPE_CHECKING:
    from mmseg_volo.backbones.transnext import (
        AggregatedAttention,
        ConvGLU,
        CosineAttention,
        GlobalAttention,
        TransNeXt,
    )


def _glu_rows(glu: ConvGLU, x: Tensor, rows: slice) -> Tensor:
    conv: Any = glu.dwconv.dwconv
    weights, biases = glu.fc1.weight.chunk(2), glu.fc1.bias.chunk(2)
    gate = depthwise_gelu(cheap(linear, x, weights[0], biases[0]), conv.weight, conv.bias)
    return project(linear_times(x[:, rows], weights[1], biases[1], gate[:, rows]), glu.fc2)


def _conv_glu(glu: ConvGLU, x: Tensor) -> Tensor:
    rows = max(PIECE // (x.shape[2] * glu.fc2.in_features), 16)
    if not eager_on_cpu(x) or torch.is_grad_enabled() or x.shape[0] * x.shape[1] <= rows:
        return _glu_rows(glu, x, slice(None))
    # In bands, so that the wide hidden maps stay in cache.
    out = torch.empty_like(x)
    for image, target in zip(x.split(1), out.split(1)):
        for top in range(0, x.shape[1], rows):
            halo = min(top, 1)
            band = image[:, top - halo : top + rows + 1]
            target[:, top : top + rows] = _glu_rows(glu, band, slice(halo, halo + rows))
    return out


def _aggregated_attention(attn: AggregatedAttention, x: Tensor, bias: PositionBias) -> Tensor:
    pooled = linear_gelu(x, attn.sr.weight.flatten(1), attn.sr.bias)
    pooled = average_pool(pooled, (bias.index.shape[1], bias.strips.shape[3]))
    pooled = layer_norm(pooled, attn.norm).flatten(1, 2)
    by_head = (attn.heads, -1)
    key, value = (
        linear(x, *half).unflatten(3, by_head)
        for half in zip(attn.kv.weight.chunk(2), attn.kv.bias.chunk(2))
    )
    pooled_key, pooled_value = project(pooled, attn.kv).unflatten(2, (2, *by_head)).unbind(2)
    parameters = attn.head_parameters()
    query = project(x, attn.q).unflatten(3, by_head)
    out = aggregated_attention(query, key, value, pooled_key, pooled_value, parameters, bias)
    return project(out.flatten(3), attn.proj)


def _global_attention(attn: GlobalAttention, x: Tensor, bias: PositionBias) -> Tensor:
    qkv = project(x.flatten(1, 2), attn.qkv).unflatten(2, (3, attn.heads, -1))
    query, key, value = qkv.unbind(2)
    out = global_attention(attn.scale_query(unit(query)), unit(key), value, bias)
    return project(out.reshape(x.shape), attn.proj)


def _bias_mlp(attn: CosineAttention) -> tuple[Tensor, ...]:
    return attn.cpb_fc1.weight, attn.cpb_fc1.bias, attn.cpb_fc2.weight, attn.cpb_fc2.bias


def stages(transnext: TransNeXt, image: Tensor) -> Iterator[Tensor]:
    """`TransNeXt.stages`."""
    x = to_pixels(image)
    for stage in range(4):
        embed, blocks, norm = transnext.stage_layers(stage)
        x = layer_norm(convolve(x, embed.proj), embed.norm)
        rows, columns = transnext.bias_axes(stage, x)
        biases = position_biases(rows, columns, [_bias_mlp(block.attn) for block in blocks])
        attention = _global_attention if stage == 3 else _aggregated_attention
        x = run_stage(blocks, x, attention, _conv_glu, biases, with_cp=transnext.with_cp)
        x = layer_norm(x, norm)
        yield x
