"""VOLO (Yuan et al., arXiv 2106.13112), with the tensor names of the published checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmseg_volo.backbones import fused_volo
from mmseg_volo.backbones.base import Backbone, Block, Stage, look_up_size
from mmseg_volo.layers.forms import Blueprint, fused_as
from mmseg_volo.layers.initial import init_normal, linear_layer
from mmseg_volo.ops.conv import to_pixels, to_planes
from mmseg_volo.ops.outlook import outlook_attention


@dataclass(frozen=True, kw_only=True)
class VoloSize:
    depths: tuple[int, int, int, int]
    width: int  # of the outlooker stage; the transformer stages are twice as wide
    heads: tuple[int, int]  # outlooker, transformer
    mlp_ratio: int = 3
    stem: int = 64


SIZES = {
    # Ours, for training from scratch on few images: no weights exist.
    "pico": VoloSize(depths=(2, 1, 1, 1), width=64, heads=(2, 4), stem=32),
    "d1": VoloSize(depths=(4, 4, 8, 2), width=192, heads=(6, 12)),
    "d2": VoloSize(depths=(6, 4, 10, 4), width=256, heads=(8, 16)),
    "d3": VoloSize(depths=(8, 8, 16, 4), width=256, heads=(8, 16)),
    "d4": VoloSize(depths=(8, 8, 16, 4), width=384, heads=(12, 16)),
    "d5": VoloSize(depths=(12, 12, 20, 4), width=384, heads=(12, 16), mlp_ratio=4, stem=128),
}


class OutlookAttention(nn.Module):
    """Mixes each 3x3 window, at stride 2, by weights from its 2x2 cell. Keeps (B, H, W, C)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.v = linear_layer(width, width, bias=False)
        self.attn = linear_layer(width, heads * 81)
        self.proj = linear_layer(width, width)

    def forward(self, x: Tensor) -> Tensor:
        cells = to_pixels(F.avg_pool2d(to_planes(x), 2, ceil_mode=True))
        logits = self.attn(cells).unflatten(3, (self.heads, 9, 9))
        value = self.v(x).unflatten(3, (self.heads, -1))
        return self.proj(outlook_attention(value, logits).flatten(3))


class SelfAttention(nn.Module):
    """Multi-head attention among all pixels of a (B, H, W, C) map, which keeps its shape."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = linear_layer(width, 3 * width, bias=False)
        self.proj = linear_layer(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).flatten(1, 2).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (B, heads, H * W, D)
        mixed = F.scaled_dot_product_attention(query, key, value)
        return self.proj(mixed.transpose(1, 2).reshape(x.shape))


class Mlp(nn.Module):
    """(..., width) to the same, through a layer `ratio` times as wide."""

    def __init__(self, width: int, ratio: int) -> None:
        super().__init__()
        self.fc1 = linear_layer(width, ratio * width)
        self.act = nn.GELU()
        self.fc2 = linear_layer(ratio * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(x)))


class Stem(nn.Module):
    """(B, in_channels, H, W) to (B, width, H / 8, W / 8)."""

    def __init__(self, in_channels: int, hidden: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Sequential()
        for channels, side, stride in (in_channels, 7, 2), (hidden, 3, 1), (hidden, 3, 1):
            self.conv.append(nn.Conv2d(channels, hidden, side, stride, side // 2, bias=False))
            self.conv.append(nn.BatchNorm2d(hidden))
            self.conv.append(nn.ReLU())
        self.proj = nn.Conv2d(hidden, width, 4, 4)

    def forward(self, image: Tensor) -> Tensor:
        return self.proj(self.conv(image))


class Downsample(nn.Module):
    """(B, H, W, width) to (B, H / 2, W / 2, 2 * width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(width, 2 * width, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        return to_pixels(self.proj(to_planes(x)))


@MODELS.register_module()
class VOLO(Backbone):
    """Maps at strides 8, 16, 16 and 16; `PyramidNeck` turns them into 4, 8, 16 and 32.

    Args:
        arch: "d1" to "d5", or "pico".
        pretrain_size: the image size of the checkpoint, which sets the size of `pos_embed`.
        options: those of `Backbone`.
    """

    size_divisor = 16
    classifier_names = ("cls_token", "post_network", "norm", "head", "aux_head")
    stem_name = "patch_embed.conv.0.weight"

    def __init__(self, arch: str = "d1", pretrain_size: int = 224, **options: Any) -> None:
        super().__init__(**options)
        size = look_up_size(SIZES, arch)
        narrow, wide, cells = size.width, 2 * size.width, pretrain_size // 16
        self.pos_embed = nn.Parameter(init_normal(torch.empty(1, cells, cells, wide)))
        self.patch_embed = Stem(self.in_channels, size.stem, narrow)

        def block(index: int) -> Block:
            if index < size.depths[0]:
                width, rate = narrow, 0.0
                attn: nn.Module = OutlookAttention(width, size.heads[0])
            else:
                width, rate = wide, self.drop_path_rate * index / (sum(size.depths) - 1)
                attn = SelfAttention(width, size.heads[1])
            return Block(width, attn, Mlp(width, size.mlp_ratio), drop_path=rate, eps=1e-5)

        blocks = map(block, range(sum(size.depths)))
        first, *rest = [Stage(islice(blocks, depth)) for depth in size.depths]
        self.network = nn.ModuleList([first, Downsample(narrow), *rest])
        self.freeze()
        self.blueprint = Blueprint(self, VOLO)

    def parts(self) -> list[list[nn.Module | nn.Parameter]]:
        first, downsample, second, third, fourth = self.network
        return [
            [self.patch_embed],
            [first],
            [downsample, self.pos_embed, second],
            [third],
            [fourth],
        ]

    @fused_as(fused_volo.stages)
    def stages(self, image: Tensor) -> Iterator[Tensor]:
        outlookers, downsample, *transformers = self.network
        # Under autocast, the residual sums stay in the type of the weights.
        x = to_pixels(self.patch_embed(image)).to(self.pos_embed.dtype)
        x = outlookers(x, with_cp=self.with_cp)
        yield x
        x = downsample(x)
        x = x + to_pixels(F.interpolate(to_planes(self.pos_embed), x.shape[1:3], mode="bicubic"))
        for stage in transformers:
            x = stage(x, with_cp=self.with_cp)
            yield x
