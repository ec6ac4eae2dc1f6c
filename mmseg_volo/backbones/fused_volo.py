"""The fused form of `volo.py`, module by module. All maps are (B, H, W, C)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.backbones.fused_blocks import run_stage
from mmseg_volo.layers.fused import can_fold, conv_norm_relu, convolve, project
from mmseg_volo.ops.attention import self_attention
from mmseg_volo.ops.conv import to_pixels, to_planes
from mmseg_volo.ops.cpu.prepared import at_rest
from mmseg_volo.ops.linear import linear_gelu
from mmseg_volo.ops.outlook import outlook_attention
from mmseg_volo.ops.recompute import keep_less
from mmseg_volo.ops.resample import resize_bicubic

if TYPE_CHECKING:
    from mmseg_volo.backbones.volo import VOLO, Mlp, OutlookAttention, SelfAttention, Stem


def _outlook_attention(attn: OutlookAttention, x: Tensor) -> Tensor:
    cells = to_pixels(F.avg_pool2d(to_planes(x), 2, ceil_mode=True))
    logits = project(cells, attn.attn).unflatten(3, (attn.heads, 9, 9))
    value = project(x, attn.v).unflatten(3, (attn.heads, -1))
    return project(outlook_attention(value, logits).flatten(3), attn.proj)


def _self_attention(attn: SelfAttention, x: Tensor) -> Tensor:
    qkv = project(x.flatten(1, 2), attn.qkv).unflatten(2, (3, attn.heads, -1))
    return project(self_attention(*qkv.unbind(2)).reshape(x.shape), attn.proj)


def _mlp(mlp: Mlp, x: Tensor) -> Tensor:
    return project(linear_gelu(x, mlp.fc1.weight, mlp.fc1.bias), mlp.fc2)


def _stem(stem: Stem, x: Tensor) -> Tensor:
    layers: list[Any] = list(stem.conv)
    convs, norms = layers[::3], layers[1::3]
    is_fixed = at_rest(stem.proj.weight) and all(map(can_fold, norms))
    if is_fixed and len(x) > 1:  # one image's maps fit in cache
        return torch.cat([_stem(stem, image) for image in x.split(1)])
    for conv, norm in zip(convs, norms):
        x = conv_norm_relu(x, conv, norm)
    return convolve(x, stem.proj)


def stages(volo: VOLO, image: Tensor) -> Iterator[Tensor]:
    """`VOLO.stages`."""
    network: Any = volo.network
    outlookers, downsample, *transformers = network
    x = keep_less(_stem, volo.patch_embed, to_pixels(image)).to(volo.pos_embed.dtype)
    x = run_stage(outlookers, x, _outlook_attention, _mlp, with_cp=volo.with_cp)
    yield x
    x = convolve(x, downsample.proj)
    x = x + resize_bicubic(volo.pos_embed, x.shape[1:3])
    for stage in transformers:
        x = run_stage(stage, x, _self_attention, _mlp, with_cp=volo.with_cp)
        yield x
