"""TransNeXt (Shi, arXiv 2311.17132), with the tensor names of the published checkpoints."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmseg_volo.backbones.base import Backbone, Block, look_up_size
from mmseg_volo.errors import UserError
from mmseg_volo.layers import Conv2d, LayerNorm, Linear, init_normal
from mmseg_volo.ops.aggregated import HeadParameters, aggregated_attention, unit
from mmseg_volo.ops.attention import global_attention
from mmseg_volo.ops.backend import eager_on_cpu
from mmseg_volo.ops.conv import depthwise_gelu
from mmseg_volo.ops.linear import linear, linear_gelu, linear_times
from mmseg_volo.ops.position_bias import PositionBias, bias_axis, position_biases
from mmseg_volo.ops.recompute import cheap
from mmseg_volo.ops.resample import average_pool


@dataclass(frozen=True, kw_only=True)
class TransNeXtSize:
    depths: tuple[int, int, int, int]
    width: int  # of the first stage; it doubles with each stage


SIZES = {
    "pico": TransNeXtSize(depths=(1, 1, 2, 1), width=24),  # ours, for the demo: no weights exist
    "micro": TransNeXtSize(depths=(2, 2, 15, 2), width=48),
    "tiny": TransNeXtSize(depths=(2, 2, 15, 2), width=72),
    "small": TransNeXtSize(depths=(5, 5, 22, 5), width=72),
    "base": TransNeXtSize(depths=(5, 5, 23, 5), width=96),
}
HEAD_WIDTH = 24
STRIDES = (4, 8, 16, 32)
POOL_RATIOS = (8, 4, 2, 1)
MLP_RATIOS = (8, 8, 4, 4)


class FanOutConv2d(Conv2d):
    def reset_parameters(self) -> None:
        fan_out = math.prod(self.kernel_size) * self.out_channels // self.groups
        init_normal(self.weight, math.sqrt(2 / fan_out))
        assert self.bias is not None
        nn.init.zeros_(self.bias)


class ConvGLU(nn.Module):
    def __init__(self, width: int, ratio: int) -> None:
        super().__init__()
        hidden = int(2 * width * ratio / 3)
        self.fc1 = Linear(width, 2 * hidden)
        self.dwconv = nn.ModuleDict(
            {"dwconv": FanOutConv2d(hidden, hidden, 3, 1, 1, groups=hidden)}
        )
        self.fc2 = Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        rows = max(2**21 // (x.shape[2] * self.fc2.in_features), 16)
        if not eager_on_cpu(x) or torch.is_grad_enabled() or x.shape[0] * x.shape[1] <= rows:
            return self.gate(x, slice(None))
        # In bands, so that the wide hidden maps stay in cache.
        out = torch.empty_like(x)
        for image, target in zip(x.split(1), out.split(1)):
            for top in range(0, x.shape[1], rows):
                halo = min(top, 1)
                band = image[:, top - halo : top + rows + 1]
                target[:, top : top + rows] = self.gate(band, slice(halo, halo + rows))
        return out

    def gate(self, x: Tensor, rows: slice) -> Tensor:
        conv: Any = self.dwconv["dwconv"]
        weights, biases = self.fc1.weight.chunk(2), self.fc1.bias.chunk(2)
        gate = depthwise_gelu(cheap(linear, x, weights[0], biases[0]), conv.weight, conv.bias)
        return self.fc2(linear_times(x[:, rows], weights[1], biases[1], gate[:, rows]))


class CosineAttention(nn.Module):
    """What both attentions have: a learned temperature, query embedding and position bias."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_WIDTH
        self.temperature = nn.Parameter(torch.full((self.heads, 1, 1), 1 / 0.24).expm1().log())
        self.query_embedding = nn.Parameter(init_normal(torch.empty(self.heads, 1, HEAD_WIDTH)))
        self.cpb_fc1 = Linear(2, 512)
        self.cpb_fc2 = Linear(512, self.heads)
        self.proj = Linear(width, width)

    def bias_mlp(self) -> tuple[Tensor, ...]:
        return self.cpb_fc1.weight, self.cpb_fc1.bias, self.cpb_fc2.weight, self.cpb_fc2.bias


class AggregatedAttention(CosineAttention):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.q = Linear(width, width)
        self.kv = Linear(width, 2 * width)
        self.sr = FanOutConv2d(width, width, 1)
        self.norm = LayerNorm(width)
        self.relative_pos_bias_local = nn.Parameter(init_normal(torch.empty(self.heads, 9), 0.0004))
        self.learnable_tokens = nn.Parameter(init_normal(torch.empty(self.heads, HEAD_WIDTH, 9)))
        self.learnable_bias = nn.Parameter(torch.zeros(self.heads, 1, 9))

    def forward(self, x: Tensor, bias: PositionBias) -> Tensor:
        pooled = linear_gelu(x, self.sr.weight.flatten(1), self.sr.bias)
        pooled = self.norm(average_pool(pooled, (bias.index.shape[1], bias.strips.shape[3])))
        by_head = (self.heads, HEAD_WIDTH)
        key, value = (
            linear(x, weight, bias).unflatten(3, by_head)
            for weight, bias in zip(self.kv.weight.chunk(2), self.kv.bias.chunk(2))
        )
        pooled_key, pooled_value = (
            self.kv(pooled.flatten(1, 2)).unflatten(2, (2, *by_head)).unbind(2)
        )
        parameters = HeadParameters(
            embedding=self.query_embedding.squeeze(1),
            sharpness=F.softplus(self.temperature).flatten(),
            local_bias=self.relative_pos_bias_local,
            tokens=self.learnable_tokens,
            token_bias=self.learnable_bias.squeeze(1),
        )
        query = self.q(x).unflatten(3, by_head)
        out = aggregated_attention(query, key, value, pooled_key, pooled_value, parameters, bias)
        return self.proj(out.flatten(3))


class GlobalAttention(CosineAttention):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.qkv = Linear(width, 3 * width)

    def forward(self, x: Tensor, bias: PositionBias) -> Tensor:
        qkv = self.qkv(x.flatten(1, 2)).unflatten(2, (3, self.heads, HEAD_WIDTH))
        query, key, value = qkv.unbind(2)
        query = unit(query) + self.query_embedding.squeeze(1)
        gain = F.softplus(self.temperature).squeeze(1) * query.new_full((), query.shape[1]).log()
        out = global_attention(query * gain, unit(key), value, bias)
        return self.proj(out.reshape(x.shape))


class PatchEmbed(nn.Module):
    def __init__(self, in_channels: int, width: int, side: int, stride: int) -> None:
        super().__init__()
        self.proj = FanOutConv2d(in_channels, width, side, stride, side // 2)
        self.norm = LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x))


@MODELS.register_module()
class TransNeXt(Backbone):
    """Maps at strides 4, 8, 16 and 32.

    Args:
        arch: "micro", "tiny", "small" or "base".
        img_size: the position bias is laid out for this size and resized to each input.
        pretrain_size: the image size of ImageNet training, which scales the bias's coordinates.
        is_extrapolation: lay the bias out for each input instead; `img_size` is then unused.
        options: those of `Backbone`.
    """

    classifier_names = ("head",)
    stem_name = "patch_embed1.proj.weight"

    def __init__(
        self,
        arch: str = "tiny",
        img_size: int = 512,
        pretrain_size: int = 224,
        is_extrapolation: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if img_size < 32 or pretrain_size < 64:
            raise UserError(
                f"img_size={img_size} must be 32 or more, "
                f"and pretrain_size={pretrain_size} 64 or more."
            )
        self.img_size = img_size
        self.pretrain_size = pretrain_size
        self.is_extrapolation = is_extrapolation
        size = look_up_size(SIZES, arch)
        last = sum(size.depths) - 1
        rates = (self.drop_path_rate * index / last for index in range(last + 1))
        for stage, depth in enumerate(size.depths):
            width = size.width << stage
            shape = (width // 2, width, 3, 2) if stage else (self.in_channels, width, 7, 4)
            attention = GlobalAttention if stage == 3 else AggregatedAttention
            blocks = nn.ModuleList()
            for _ in range(depth):
                attn, mlp = attention(width), ConvGLU(width, MLP_RATIOS[stage])
                blocks.append(Block(width, attn, mlp, drop_path=next(rates), eps=1e-6))
            self.add_module(f"patch_embed{stage + 1}", PatchEmbed(*shape))
            self.add_module(f"block{stage + 1}", blocks)
            self.add_module(f"norm{stage + 1}", LayerNorm(width, 1e-6))
        self.freeze()

    def _stage(self, stage: int) -> list[Any]:
        return [getattr(self, f"{name}{stage + 1}") for name in ("patch_embed", "block", "norm")]

    def parts(self) -> list[list[nn.Module | nn.Parameter]]:
        return [self._stage(0)[:1], *map(self._stage, range(4))]

    def stages(self, image: Tensor) -> Iterator[Tensor]:
        x = image
        for stage, (stride, ratio) in enumerate(zip(STRIDES, POOL_RATIOS)):
            embed, blocks, norm = self._stage(stage)
            x = embed(x)
            axes = []
            for side in x.shape[1:3]:
                grid = side if self.is_extrapolation else self.img_size // stride
                axes.append(bias_axis(side, grid, ratio, self.pretrain_size // stride, x))
            biases = position_biases(axes[0], axes[1], [block.attn.bias_mlp() for block in blocks])
            yield (x := norm(self.run_blocks(blocks, x, biases)))
