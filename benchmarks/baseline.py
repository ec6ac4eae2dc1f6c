"""What one would run without this package: stock MMSegmentation over timm's VOLO, or over a
TransNeXt built from the plain definitions. Both take our models' weights as they are."""

from copy import deepcopy
from typing import Any

import timm
import torch
import torch.nn.functional as F
from mmengine.config import ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS
from torch import Tensor, nn

from benchmarks import plain
from mmseg_volo.backbones import TransNeXt
from mmseg_volo.recipes.loading import load_config


@MODELS.register_module()
class TimmVOLO(nn.Module):
    def __init__(self, arch: str, pretrain_size: int = 224, **_: Any) -> None:
        super().__init__()
        whole = timm.create_model(f"volo_{arch}_{pretrain_size}")
        self.pos_embed, self.patch_embed, self.network = (
            whole.pos_embed,
            whole.patch_embed,
            whole.network,
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = [self.network[0](self.patch_embed(image).permute(0, 2, 3, 1))]
        x = self.network[1](maps[0])
        positions = F.interpolate(self.pos_embed.permute(0, 3, 1, 2), x.shape[1:3], mode="bicubic")
        x = x + positions.permute(0, 2, 3, 1)
        for stage in self.network[2:]:
            maps.append(x := stage(x))
        return [x.permute(0, 3, 1, 2) for x in maps]


def _linear(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def _norm(layer: Any, x: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], layer.weight, layer.bias, eps)


def _conv(layer: Any, x: Tensor) -> Tensor:
    return nn.Conv2d.forward(layer, x.permute(0, 3, 1, 2).contiguous()).permute(0, 2, 3, 1)


@MODELS.register_module()
class PlainTransNeXt(TransNeXt):
    """Ours holds the tensors; none of its code runs."""

    def _attend(self, attn: Any, x: Tensor, stage: int) -> Tensor:
        size, stride, ratio = tuple(x.shape[1:3]), 4 << stage, 8 >> stage
        grid = size if self.is_extrapolation else (self.img_size // stride,) * 2

        def mlp(offsets: Tensor) -> Any:
            return _linear(attn.cpb_fc2, _linear(attn.cpb_fc1, offsets).relu())

        bias = plain.position_bias(
            mlp, size, grid, ratio, self.pretrain_size // stride, attn.temperature
        )
        sharpness, by_head = F.softplus(attn.temperature), (attn.heads, 24)
        if stage == 3:
            query, key, value = (
                _linear(attn.qkv, x.flatten(1, 2))
                .unflatten(2, (3, *by_head))
                .permute(2, 0, 3, 1, 4)
            )
            query = (F.normalize(query, dim=-1) + attn.query_embedding) * sharpness
            logits = (
                query * sharpness.new_tensor(size[0] * size[1]).log() @ F.normalize(key, dim=-1).mT
            )
            return ((logits + bias).softmax(-1) @ value).transpose(1, 2).reshape(x.shape)
        pooled = F.gelu(_conv(attn.sr, x)).permute(0, 3, 1, 2)
        pooled = F.adaptive_avg_pool2d(pooled, [side // ratio for side in size]).flatten(2).mT
        pooled = _linear(attn.kv, _norm(attn.norm, pooled, 1e-5)).unflatten(2, (2, *by_head))
        near = _linear(attn.kv, x).unflatten(3, (2, *by_head))
        parameters = (
            attn.query_embedding[:, 0],
            sharpness.flatten(),
            attn.relative_pos_bias_local,
            attn.learnable_tokens,
            attn.learnable_bias[:, 0],
        )
        query = _linear(attn.q, x).unflatten(3, by_head)
        return plain.aggregated_attention(
            query, *near.unbind(3), *pooled.unbind(2), parameters, bias
        ).flatten(3)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        x, maps = image.permute(0, 2, 3, 1), []
        for stage in range(4):
            embed, blocks, norm = self.stage_layers(stage)
            x = _norm(embed.norm, _conv(embed.proj, x), 1e-5)
            for block in blocks:
                x = x + _linear(
                    block.attn.proj, self._attend(block.attn, _norm(block.norm1, x, 1e-6), stage)
                )
                gate, factor = _linear(block.mlp.fc1, _norm(block.norm2, x, 1e-6)).chunk(2, -1)
                x = x + _linear(
                    block.mlp.fc2, F.gelu(_conv(block.mlp.dwconv.dwconv, gate)) * factor
                )
            maps.append(x := _norm(norm, x, 1e-6))
        return tuple(x.permute(0, 3, 1, 2).contiguous() for x in maps)


def stock_model_config(ours: ConfigDict) -> ConfigDict:
    cfg = deepcopy(ours)
    cfg.backbone.type = "TimmVOLO" if cfg.backbone.type == "VOLO" else "PlainTransNeXt"
    for part in filter(None, (cfg, cfg.decode_head, cfg.get("auxiliary_head"))):
        part.type = part.type.removeprefix("Fused")
    return cfg


def build(name: str, *, stock: bool = False, options: dict | None = None) -> Any:
    """A config's model with seeded weights and nothing random, so that the two sides agree."""
    init_default_scope("mmseg")
    cfg = load_config(name, from_scratch=True, options=options).model
    cfg.backbone.drop_path_rate = 0.0
    for head in filter(None, (cfg.decode_head, cfg.get("auxiliary_head"))):
        head.dropout_ratio = 0.0
    model = revert_sync_batchnorm(MODELS.build(stock_model_config(cfg) if stock else cfg))
    randomise(model)
    return model


def randomise(model: nn.Module) -> None:
    """Every tensor away from its start value, so that a term left out shows."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1:
                tensor.copy_(noise * max(tensor[0].numel(), 4) ** -0.5)
            else:
                tensor.copy_(0.1 * noise + name.endswith(("weight", "running_var")))
