"""Mixes a backbone's coarse maps by deformable attention, and climbs to its finest one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule, build_norm_layer
from mmcv.cnn.bricks.transformer import FFN
from mmengine.model import caffe2_xavier_init, constant_init, xavier_init
from torch import Tensor, nn

from mmseg_volo.heads.mask2former.positions import SinePositions
from mmseg_volo.heads.mask2former.settings import Settings, check_count, without
from mmseg_volo.ops.deformable import Sizes, deformable_attention
from mmseg_volo_lite.errors import UserError


def layer_norms(norm_cfg: Settings, width: int, count: int) -> nn.ModuleList:
    """The norms that follow each of a layer's residual sums."""
    return nn.ModuleList(build_norm_layer(dict(norm_cfg), width)[1] for _ in range(count))


def init_matrices(layers: nn.Module) -> None:
    """Xavier's normal weights, for all but the vectors."""
    for weight in layers.parameters():
        if weight.ndim > 1:
            nn.init.xavier_normal_(weight)


class DeformableAttention(nn.Module):
    """MMCV's `MultiScaleDeformableAttention` of a pyramid on itself, with its residual."""

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        dropout: float = 0.1,
        value_proj_ratio: float = 1.0,
        im2col_step: int = 64,  # only sizes the batches of MMCV's own kernel
    ) -> None:
        super().__init__()
        self.embed_dims, self.layout = embed_dims, (num_heads, num_levels, num_points)
        taps, value_width = math.prod(self.layout), int(embed_dims * value_proj_ratio)
        if value_width % num_heads:
            raise UserError(f"embed_dims={embed_dims} must be a multiple of num_heads={num_heads}.")
        self.sampling_offsets = nn.Linear(embed_dims, 2 * taps)
        self.attention_weights = nn.Linear(embed_dims, taps)
        self.value_proj = nn.Linear(embed_dims, value_width)
        self.output_proj = nn.Linear(value_width, embed_dims)
        self.dropout = nn.Dropout(dropout)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each head starts by looking in its own direction, one cell further for each point."""
        heads, _, points = self.layout
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        steps = directions / directions.abs().amax(1, keepdim=True)
        offsets = steps[:, None, None] * torch.arange(1, points + 1)[:, None]
        self.sampling_offsets.weight.zero_()
        self.sampling_offsets.bias.view(*self.layout, 2).copy_(offsets)
        constant_init(self.attention_weights, 0)
        xavier_init(self.value_proj, distribution="uniform")
        xavier_init(self.output_proj, distribution="uniform")

    def attend(self, value: Tensor, offsets: Tensor, logits: Tensor, sizes: Sizes) -> Tensor:
        """`deformable_attention`, from and to (B, N, C) with the heads side by side."""
        value, logits = (x.unflatten(2, (self.layout[0], -1)) for x in (value, logits))
        offsets = offsets.unflatten(2, (*self.layout, 2))
        return deformable_attention(value, offsets, logits, sizes).flatten(2)

    def forward(self, x: Tensor, positions: Tensor, sizes: Sizes) -> Tensor:
        query = x + positions
        offsets, logits = self.sampling_offsets(query), self.attention_weights(query)
        mixed = self.attend(self.value_proj(x), offsets, logits, sizes)
        return x + self.dropout(self.output_proj(mixed))


class EncoderLayer(nn.Module):
    """Attention and an MLP on (B, N, C) cells, each followed by a norm."""

    def __init__(
        self, self_attn_cfg: Settings, ffn_cfg: Settings = {}, norm_cfg: Settings = {"type": "LN"}
    ) -> None:
        super().__init__()
        fixed = dict(batch_first=True, norm_cfg=None, init_cfg=None)
        self.self_attn = DeformableAttention(**without("self_attn_cfg", self_attn_cfg, **fixed))
        self.ffn = FFN(**ffn_cfg)
        self.norms = layer_norms(norm_cfg, self.self_attn.embed_dims, 2)

    def forward(self, x: Tensor, positions: Tensor, sizes: Sizes) -> Tensor:
        x = self.norms[0](self.self_attn(x, positions, sizes))
        return self.norms[1](self.ffn(x))


class Encoder(nn.Module):
    """Layers in a row."""

    def __init__(self, num_layers: int, layer_cfg: Settings) -> None:
        super().__init__()
        check_count("pixel_decoder.encoder.num_layers", num_layers)
        settings = without("encoder.layer_cfg", layer_cfg, init_cfg=None)
        self.layers: Any = nn.ModuleList(EncoderLayer(**settings) for _ in range(num_layers))

    def forward(self, x: Tensor, positions: Tensor, sizes: Sizes) -> Tensor:
        for layer in self.layers:
            x = layer(x, positions, sizes)
        return x


class PixelDecoder(nn.Module):
    """MMDetection's `MSDeformAttnPixelDecoder`, with its arguments."""

    def __init__(
        self,
        in_channels: Sequence[int],
        feat_channels: int,
        out_channels: int,
        encoder: Settings,
        num_outs: int = 3,
        norm_cfg: Settings | None = {"type": "GN", "num_groups": 32},
        act_cfg: Settings | None = {"type": "ReLU"},
        positional_encoding: Settings = {"num_feats": 128, "normalize": True},
        strides: Sequence[int] = (),  # they cancel out of the stock head's arithmetic too
    ) -> None:
        super().__init__()
        self.encoder = Encoder(**without("encoder", encoder, init_cfg=None, num_cp=-1))
        self.levels = self.encoder.layers[0].self_attn.layout[1]
        if not 1 <= self.levels <= min(num_outs, len(in_channels)):
            raise UserError(
                f"num_levels={self.levels} must be from 1 up to both num_outs={num_outs} and the "
                f"number of in_channels, {len(in_channels)}."
            )
        self.positions = SinePositions(**positional_encoding)
        conv = partial(ConvModule, norm_cfg=norm_cfg and dict(norm_cfg), inplace=False)
        fine, coarse = in_channels[: -self.levels], in_channels[-self.levels :]
        self.input_convs: Any = nn.ModuleList(
            conv(width, feat_channels, 1, act_cfg=None, bias=True) for width in reversed(coarse)
        )
        self.level_encoding = nn.Embedding(self.levels, feat_channels)
        self.lateral_convs: Any = nn.ModuleList(
            conv(width, feat_channels, 1, act_cfg=None, bias=not norm_cfg) for width in fine
        )
        smoothing = dict(padding=1, act_cfg=act_cfg and dict(act_cfg), bias=not norm_cfg)
        self.output_convs: Any = nn.ModuleList(
            conv(feat_channels, feat_channels, 3, **smoothing) for _ in fine
        )
        self.mask_feature = nn.Conv2d(feat_channels, out_channels, 1)

    def reset_parameters(self) -> None:
        """The stock start values."""
        for module in self.input_convs:
            xavier_init(module.conv, distribution="uniform")
        for module in *self.lateral_convs, *self.output_convs:
            caffe2_xavier_init(module.conv)
        caffe2_xavier_init(self.mask_feature)
        nn.init.normal_(self.level_encoding.weight)
        init_matrices(self.encoder)
        for layer in self.encoder.layers:
            layer.self_attn.reset_parameters()

    def positions_in(self, sizes: Sizes) -> Tensor:
        """(N, C): each cell's level and place."""
        codes = self.level_encoding.weight
        return torch.cat([self.positions(*size, codes) + codes[i] for i, size in enumerate(sizes)])

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """From (B, C, h, w) maps, finest first: the masks' features, and the levels in reverse."""
        levels = [conv(x) for conv, x in zip(self.input_convs, reversed(maps))]
        sizes = tuple((x.shape[2], x.shape[3]) for x in levels)
        cells = torch.cat([x.flatten(2) for x in levels], 2).mT
        cells = self.encoder(cells, self.positions_in(sizes), sizes)
        parts = cells.mT.split([height * width for height, width in sizes], 2)
        levels = [part.unflatten(2, size) for part, size in zip(parts, sizes)]
        x = levels[-1]
        for fine, lateral, smooth in reversed([*zip(maps, self.lateral_convs, self.output_convs)]):
            x = smooth(lateral(fine) + F.interpolate(x, fine.shape[2:], mode="bilinear"))
        return self.mask_feature(x), levels
