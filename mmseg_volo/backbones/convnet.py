"""A small convolutional network, for training from random weights in minutes.

Attention needs far more images and steps to learn what a convolution assumes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmseg_volo.backbones.base import Backbone, look_up_size
from mmseg_volo.layers.convs import ConvStage
from mmseg_volo.layers.forms import Blueprint, fused_as
from mmseg_volo.layers.fused import conv_stage
from mmseg_volo.ops.conv import to_pixels
from mmseg_volo_lite.errors import UserError


@dataclass(frozen=True, kw_only=True)
class ConvNetSize:
    widths: tuple[int, int, int, int]
    depths: tuple[int, int, int, int]


SIZES = {
    "pico": ConvNetSize(widths=(16, 32, 64, 128), depths=(1, 1, 2, 2)),
    "nano": ConvNetSize(widths=(32, 48, 96, 160), depths=(0, 1, 2, 3)),
    "micro": ConvNetSize(widths=(32, 64, 128, 256), depths=(1, 2, 4, 4)),
    "tiny": ConvNetSize(widths=(64, 128, 256, 512), depths=(1, 3, 6, 6)),
}


def _fused_stages(network: "ConvNet", image: Tensor) -> Iterator[Tensor]:
    x = to_pixels(image)
    for stage in network.layers:
        x = network.run(partial(conv_stage, stage), x)
        yield x


@MODELS.register_module()
class ConvNet(Backbone):
    """Maps at strides 2, 4, 8 and 16. No pretrained weights exist.

    Args:
        arch: "pico", "nano", "micro" or "tiny".
        options: those of `Backbone`, without stochastic depth.
    """

    size_divisor = 16
    classifier_names = ()
    stem_name = "layers.0.halve.conv.weight"

    def __init__(self, arch: str = "pico", **options: Any) -> None:
        super().__init__(**options)
        if self.drop_path_rate:
            raise UserError("ConvNet has no stochastic depth. Remove its drop_path_rate.")
        size = look_up_size(SIZES, arch)
        shapes = zip((self.in_channels, *size.widths), size.widths, size.depths, (4, 3, 3, 3))
        self.layers = nn.ModuleList(ConvStage(*shape, norm_cfg=dict(type="BN")) for shape in shapes)
        self.freeze()
        self.blueprint = Blueprint(self, ConvNet)

    def parts(self) -> list[list[nn.Module | nn.Parameter]]:
        first: Any = self.layers[0]
        return [[first.halve], *([stage] for stage in self.layers)]

    def run(self, stage: Any, x: Tensor) -> Tensor:
        """`stage(x)`, which backward repeats if `with_cp`."""
        if self.with_cp and torch.is_grad_enabled():
            return checkpoint(stage, x, use_reentrant=False)
        return stage(x)

    @fused_as(_fused_stages)
    def stages(self, image: Tensor) -> Iterator[Tensor]:
        x = image
        for stage in self.layers:
            x = self.run(stage, x)
            yield to_pixels(x)
