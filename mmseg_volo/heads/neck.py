from collections.abc import Sequence

import torch.nn.functional as F
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmseg_volo.heads import fused
from mmseg_volo.layers.forms import Blueprint, fused_as
from mmseg_volo.ops.conv import to_pixels, to_planes


@MODELS.register_module()
class PyramidNeck(BaseModule):
    """Turns VOLO's maps at strides 8, 16, 16 and 16 into a pyramid at 4, 8, 16 and 32."""

    def __init__(self, in_channels: Sequence[int], init_cfg: dict | None = None) -> None:
        super().__init__(init_cfg)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in in_channels)
        self.upsamples = nn.ModuleList(nn.ConvTranspose2d(w, w, 2, 2) for w in in_channels[:2])
        self.blueprint = Blueprint(self, PyramidNeck)

    @fused_as(fused.pyramid_neck)
    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Four (B, C, h, w) maps: two are doubled in size, one is kept, and one is halved."""
        pyramid = []
        for level, x in enumerate(maps):
            x = to_planes(self.norms[level](to_pixels(x)))
            if level < 2:
                x = self.upsamples[level](x)
            elif level == 3:
                x = F.max_pool2d(x, 2)
            pyramid.append(x)
        return tuple(pyramid)
