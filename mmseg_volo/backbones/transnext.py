"""TransNeXt (Shi, arXiv 2311.17132), with the tensor names of the published checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmseg_volo.backbones import fused_transnext
from mmseg_volo.backbones.base import Backbone, Block, Stage, look_up_size
from mmseg_volo.layers.forms import Blueprint, fused_as
from mmseg_volo.layers.initial import fan_out_conv, init_normal, linear_layer
from mmseg_volo.ops.aggregated import HeadParameters, aggregated_attention
from mmseg_volo.ops.attention import global_attention
from mmseg_volo.ops.conv import to_pixels, to_planes
from mmseg_volo.ops.position_bias import BiasAxis, bias_axis, position_bias
from mmseg_volo_lite.errors import UserError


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


class DepthwiseConv(nn.Module):
    """A 3x3 filter for each channel of a (B, H, W, C) map, which keeps its shape."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dwconv = fan_out_conv(width, width, 3, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return to_pixels(self.dwconv(to_planes(x)))


class ConvGLU(nn.Module):
    """A gated MLP whose gate also sees the 3x3 neighbours. Keeps (B, H, W, C)."""

    def __init__(self, width: int, ratio: int) -> None:
        super().__init__()
        hidden = int(2 * width * ratio / 3)
        self.fc1 = linear_layer(width, 2 * hidden)
        self.dwconv = DepthwiseConv(hidden)
        self.act = nn.GELU()
        self.fc2 = linear_layer(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.fc1(x).chunk(2, 3)
        return self.fc2(self.act(self.dwconv(gate)) * value)


class CosineAttention(nn.Module):
    """What both attentions have: a learned temperature, query embedding and position bias."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_WIDTH
        # The inverse of softplus, so that the sharpness starts at 1 / 0.24.
        self.temperature = nn.Parameter(torch.full((self.heads, 1, 1), 1 / 0.24).expm1().log())
        self.query_embedding = nn.Parameter(init_normal(torch.empty(self.heads, 1, HEAD_WIDTH)))
        self.cpb_fc1 = linear_layer(2, 512)
        self.cpb_act = nn.ReLU()
        self.cpb_fc2 = linear_layer(512, self.heads)
        self.proj = linear_layer(width, width)

    def bias_mlp(self, offsets: Tensor) -> Tensor:
        """(N, 2) offsets from a query to a key, to each head's bias: (N, heads)."""
        return self.cpb_fc2(self.cpb_act(self.cpb_fc1(offsets.to(self.temperature.dtype))))


class AggregatedAttention(CosineAttention):
    """Each pixel attends to its 3x3 neighbours and to a pooled map. Keeps (B, H, W, C)."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.q = linear_layer(width, width)
        self.kv = linear_layer(width, 2 * width)
        self.sr = fan_out_conv(width, width, 1)
        self.act = nn.GELU()
        self.norm = nn.LayerNorm(width)
        self.relative_pos_bias_local = nn.Parameter(init_normal(torch.empty(self.heads, 9), 0.0004))
        self.learnable_tokens = nn.Parameter(init_normal(torch.empty(self.heads, HEAD_WIDTH, 9)))
        self.learnable_bias = nn.Parameter(torch.zeros(self.heads, 1, 9))

    def head_parameters(self) -> HeadParameters:
        """The learned tensors of each head, in the layout that `aggregated_attention` takes."""
        return HeadParameters(
            embedding=self.query_embedding.squeeze(1),
            sharpness=F.softplus(self.temperature).flatten(),
            local_bias=self.relative_pos_bias_local,
            tokens=self.learnable_tokens,
            token_bias=self.learnable_bias.squeeze(1),
        )

    def forward(self, x: Tensor, rows: BiasAxis, columns: BiasAxis) -> Tensor:
        by_head = (self.heads, HEAD_WIDTH)
        query = self.q(x).unflatten(3, by_head)
        key, value = self.kv(x).unflatten(3, (2, *by_head)).unbind(3)

        pooled = self.act(self.sr(to_planes(x)))
        pooled = F.adaptive_avg_pool2d(pooled, (rows.index.shape[1], columns.index.shape[1]))
        pooled = self.norm(to_pixels(pooled).flatten(1, 2))
        pooled_key, pooled_value = self.kv(pooled).unflatten(2, (2, *by_head)).unbind(2)

        bias = position_bias(rows, columns, self.bias_mlp)
        parameters = self.head_parameters()
        out = aggregated_attention(query, key, value, pooled_key, pooled_value, parameters, bias)
        return self.proj(out.flatten(3))


class GlobalAttention(CosineAttention):
    """The last stage's attention, among all pixels. Keeps (B, H, W, C)."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.qkv = linear_layer(width, 3 * width)

    def scale_query(self, unit_query: Tensor) -> Tensor:
        """Add the embedding to (B, N, heads, D) queries, and sharpen them with the log of N."""
        query = unit_query + self.query_embedding.squeeze(1)
        log_count = query.new_full((), query.shape[1]).log()
        return query * (F.softplus(self.temperature).squeeze(1) * log_count)

    def forward(self, x: Tensor, rows: BiasAxis, columns: BiasAxis) -> Tensor:
        qkv = self.qkv(x).flatten(1, 2).unflatten(2, (3, self.heads, HEAD_WIDTH))
        query, key, value = qkv.unbind(2)
        query, key = self.scale_query(F.normalize(query, dim=3)), F.normalize(key, dim=3)
        out = global_attention(query, key, value, position_bias(rows, columns, self.bias_mlp))
        return self.proj(out.reshape(x.shape))


class PatchEmbed(nn.Module):
    """Overlapping patches of `side` pixels, `stride` apart, projected and normalised."""

    def __init__(self, in_channels: int, width: int, side: int, stride: int) -> None:
        super().__init__()
        self.proj = fan_out_conv(in_channels, width, side, stride)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, in_channels, H, W) to (B, h, w, width)."""
        return self.norm(to_pixels(self.proj(x)))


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
            width = size.width * 2**stage
            shape = (width // 2, width, 3, 2) if stage else (self.in_channels, width, 7, 4)
            attention = GlobalAttention if stage == 3 else AggregatedAttention
            blocks = Stage()
            for _ in range(depth):
                attn, mlp = attention(width), ConvGLU(width, MLP_RATIOS[stage])
                blocks.append(Block(width, attn, mlp, drop_path=next(rates), eps=1e-6))
            self.add_module(f"patch_embed{stage + 1}", PatchEmbed(*shape))
            self.add_module(f"block{stage + 1}", blocks)
            self.add_module(f"norm{stage + 1}", nn.LayerNorm(width, 1e-6))
        self.freeze()
        self.blueprint = Blueprint(self, TransNeXt)

    def stage_layers(self, stage: int) -> list[Any]:
        """The patch embedding, blocks and norm of a stage from 0 to 3."""
        return [getattr(self, f"{name}{stage + 1}") for name in ("patch_embed", "block", "norm")]

    def parts(self) -> list[list[nn.Module | nn.Parameter]]:
        return [self.stage_layers(0)[:1], *map(self.stage_layers, range(4))]

    def bias_axes(self, stage: int, x: Tensor) -> tuple[BiasAxis, BiasAxis]:
        """The offsets from queries to keys along the rows and columns of a (B, H, W, C) map."""
        stride, axes = STRIDES[stage], []
        for side in x.shape[1:3]:
            grid = side if self.is_extrapolation else self.img_size // stride
            axes.append(bias_axis(side, grid, POOL_RATIOS[stage], self.pretrain_size // stride, x))
        rows, columns = axes
        return rows, columns

    @fused_as(fused_transnext.stages)
    def stages(self, image: Tensor) -> Iterator[Tensor]:
        planes = image
        for stage in range(4):
            embed, blocks, norm = self.stage_layers(stage)
            x = embed(planes)
            x = norm(blocks(x, *self.bias_axes(stage, x), with_cp=self.with_cp))
            yield x
            planes = to_planes(x)
