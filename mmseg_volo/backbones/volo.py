"""VOLO (Yuan et al., arXiv 2106.13112), with the tensor names of the published checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmseg_volo.backbones.base import Backbone, Block, look_up_size
from mmseg_volo.layers import Conv2d, Linear, batch_norm_relu, can_fold, init_normal, running_affine
from mmseg_volo.ops.attention import self_attention
from mmseg_volo.ops.backend import eager_on_cpu
from mmseg_volo.ops.conv import conv_relu, to_pixels, to_planes
from mmseg_volo.ops.linear import linear_gelu
from mmseg_volo.ops.outlook import outlook_attention
from mmseg_volo.ops.recompute import keep_less
from mmseg_volo.ops.resample import resize_bicubic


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
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.v = Linear(width, width, bias=False)
        self.attn = Linear(width, heads * 81)
        self.proj = Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        cells = to_pixels(F.avg_pool2d(to_planes(x), 2, ceil_mode=True))
        logits = self.attn(cells).unflatten(3, (self.heads, 9, 9))
        value = self.v(x).unflatten(3, (self.heads, -1))
        return self.proj(outlook_attention(value, logits).flatten(3))


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(width, 3 * width, bias=False)
        self.proj = Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x.flatten(1, 2)).unflatten(2, (3, self.heads, -1))
        return self.proj(self_attention(*qkv.unbind(2)).reshape(x.shape))


class Mlp(nn.Module):
    def __init__(self, width: int, ratio: int) -> None:
        super().__init__()
        self.fc1 = Linear(width, ratio * width)
        self.fc2 = Linear(ratio * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(linear_gelu(x, self.fc1.weight, self.fc1.bias))


class Stem(nn.Module):
    def __init__(self, in_channels: int, hidden: int, width: int) -> None:
        super().__init__()
        # Keyed by their places in the published Sequential, where every third layer is a ReLU.
        self.conv = nn.ModuleDict()
        for place, (channels, side, stride) in enumerate(
            [(in_channels, 7, 2), *[(hidden, 3, 1)] * 2]
        ):
            self.conv[f"{3 * place}"] = Conv2d(
                channels, hidden, side, stride, side // 2, bias=False
            )
            self.conv[f"{3 * place + 1}"] = nn.BatchNorm2d(hidden)
        self.proj = Conv2d(hidden, width, 4, 4)

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self.conv.values())
        folded = eager_on_cpu(x) and all(map(can_fold, layers[1::2]))
        if folded and len(x) > 1:
            return torch.cat([self(image) for image in x.split(1)])  # one image's maps fit in cache
        for conv, norm in zip(layers[::2], layers[1::2]):
            if folded:
                scale, shift = running_affine(norm)
                x = conv_relu(x, conv.weight * scale[:, None, None, None], shift, conv.stride)
            else:
                x = batch_norm_relu(conv(x), norm)
        return self.proj(x)


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = Conv2d(width, 2 * width, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(x)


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
        first, *rest = (nn.ModuleList(next(blocks) for _ in range(n)) for n in size.depths)
        self.network = nn.ModuleList([first, Downsample(narrow), *rest])
        self.freeze()

    def parts(self) -> list[list[nn.Module | nn.Parameter]]:
        first, downsample, second, third, fourth = self.network
        return [
            [self.patch_embed],
            [first],
            [downsample, self.pos_embed, second],
            [third],
            [fourth],
        ]

    def stages(self, image: Tensor) -> Iterator[Tensor]:
        outlookers, downsample, *transformers = self.network
        x = keep_less(self.patch_embed, image).to(self.pos_embed.dtype)
        yield (x := self.run_blocks(outlookers, x))
        x = downsample(x)
        x = x + resize_bicubic(self.pos_embed, x.shape[1:3])
        for blocks in transformers:
            yield (x := self.run_blocks(blocks, x))
