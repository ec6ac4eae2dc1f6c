"""What both backbones share: the residual block, the stock options and pretrained weights."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self, TypeVar

import torch
from mmengine.model import BaseModule, PretrainedInit, initialize
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmseg_volo.layers.forms import fused_on_request
from mmseg_volo.ops.conv import to_planes
from mmseg_volo.weights import adapt_stem, load_weights, read_checkpoint, tensors_of
from mmseg_volo_lite.errors import UserError

MIN_SIDE = 32
_PRETRAINED = ("Pretrained", "mmengine.Pretrained", "mmseg.Pretrained", PretrainedInit)
Size = TypeVar("Size")


def look_up_size(sizes: Mapping[str, Size], arch: str) -> Size:
    """The row of `sizes` for a config's `arch`, in any case, or an error that lists the rows."""
    if str(arch).lower() not in sizes:
        raise UserError(f"arch={arch!r} is unknown. Choose from {', '.join(sizes)}.")
    return sizes[arch.lower()]


class Block(nn.Module):
    """Pre-norm attention and MLP on a (B, H, W, C) map, each with stochastic depth."""

    def __init__(
        self, width: int, attn: nn.Module, mlp: nn.Module, *, drop_path: float, eps: float
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps)
        self.attn = attn
        self.norm2 = nn.LayerNorm(width, eps)
        self.mlp = mlp
        self.drop_path = drop_path

    def draw_gates(self, x: Tensor) -> Tensor | None:
        """(2, B, 1, 1, 1): each branch's factor for each image. None if no path is dropped."""
        if not (self.training and self.drop_path):
            return None
        keep = 1 - self.drop_path
        return x.new_empty(2, len(x), 1, 1, 1).bernoulli_(keep).div_(keep)

    @fused_on_request
    def forward(self, x: Tensor, *context: object) -> Tensor:
        gates = self.draw_gates(x)
        x = add_branch(x, self.attn(self.norm1(x), *context), gates, 0)
        return add_branch(x, self.mlp(self.norm2(x)), gates, 1)


def add_branch(x: Tensor, branch: Tensor, gates: Tensor | None, index: int) -> Tensor:
    """(B, H, W, C): `x` plus a block's first or second branch, times its gate if there is one."""
    return x + branch if gates is None else x.addcmul(branch, gates[index])


class Stage(nn.ModuleList):
    """Blocks in a row. `context` goes to each one's attention."""

    def forward(self, x: Tensor, *context: object, with_cp: bool = False) -> Tensor:
        for block in self:
            if with_cp and torch.is_grad_enabled():
                x = checkpoint(block, x, *context, use_reentrant=False)
            else:
                x = block(x, *context)
        return x


class Backbone(BaseModule):
    """Four stages. `frozen_stages=0` freezes the stem, and `k` the first `k` stages too."""

    size_divisor = 1  # inputs of other sizes lose their last rows and columns
    classifier_names: tuple[str, ...]  # in published checkpoints, of no use here
    stem_name: str
    _is_init: bool

    def __init__(
        self,
        *,
        in_channels: int = 3,
        out_indices: Sequence[int] | int = (0, 1, 2, 3),
        drop_path_rate: float = 0.0,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        pretrained: str | None = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        if pretrained:
            init_cfg = dict(type="Pretrained", checkpoint=pretrained)
        super().__init__(init_cfg)
        self.out_indices = (out_indices,) if isinstance(out_indices, int) else tuple(out_indices)
        if not self.out_indices or not set(self.out_indices) <= {0, 1, 2, 3}:
            raise UserError(f"out_indices={out_indices} must name stages from 0 to 3.")
        if not 0 <= drop_path_rate < 1:
            raise UserError(f"drop_path_rate={drop_path_rate} must be at least 0 and below 1.")
        if not -1 <= frozen_stages <= 4:
            raise UserError(f"frozen_stages={frozen_stages} must be from -1 (none) to 4 (all).")
        self.in_channels = in_channels
        self.drop_path_rate = drop_path_rate
        self.frozen_stages = frozen_stages
        self.norm_eval = norm_eval
        self.with_cp = with_cp

    def parts(self) -> list[list[nn.Module | nn.Parameter]]:
        """What belongs to the stem, then to each stage."""
        raise NotImplementedError

    def stages(self, image: Tensor) -> Iterator[Tensor]:
        """From a (B, C, H, W) image, each stage's (B, h, w, C) map in turn."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """(B, in_channels, H, W) to one (B, C, h, w) map for each of `out_indices`."""
        if image.shape[1] != self.in_channels or min(image.shape[2:]) < MIN_SIDE:
            raise UserError(
                f"{type(self).__name__} takes (batch, {self.in_channels}, height, width) with "
                f"sides of {MIN_SIDE} or more, but got {tuple(image.shape)}."
            )
        stages = self.stages(image)
        maps = [next(stages) for _ in range(max(self.out_indices) + 1)]
        return tuple(to_planes(maps[index]) for index in self.out_indices)

    def freeze(self) -> None:
        """Stop training the `frozen_stages`, and the stages past the last output.

        The latter never run, so distributed training must not wait for their gradients.
        """
        for index, part in enumerate(self.parts()):
            if index <= self.frozen_stages or index > max(self.out_indices) + 1:
                for member in part:
                    member.requires_grad_(False)
                    if isinstance(member, nn.Module):
                        member.eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.freeze()
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    def init_weights(self) -> None:
        """Apply `init_cfg`, checkpoints last. Without it, layers stay as they were built."""
        if self._is_init or not self.init_cfg:
            return
        entries = [self.init_cfg] if isinstance(self.init_cfg, dict) else self.init_cfg
        checkpoints = [entry for entry in entries if entry["type"] in _PRETRAINED]
        initialize(self, [entry for entry in entries if entry not in checkpoints])
        for entry in checkpoints:
            self.load_pretrained(entry["checkpoint"], entry.get("prefix"))
        self._is_init = True

    def load_pretrained(self, source: str, prefix: str | None = None) -> None:
        """Load a classification checkpoint, or the backbone of a segmentation one."""
        tensors = tensors_of(read_checkpoint(source), source, prefix)
        prefix = (prefix or "backbone").removesuffix(".") + "."
        inner = {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
        tensors = {
            name: tensor
            for name, tensor in (inner or tensors).items()
            if name.split(".")[0] not in self.classifier_names
        }
        adapt_stem(tensors, self.stem_name, self.in_channels)
        load_weights(self, tensors, source)
