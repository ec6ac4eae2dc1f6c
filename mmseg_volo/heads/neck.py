from collections.abc import Sequence

import torch.nn.functional as F
from mmengine.model import BaseModule
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmseg_volo.layers import LayerNorm
from mmseg_volo.ops.conv import to_pixels, to_planes
from mmseg_volo.ops.linear import linear
from mmseg_volo.ops.recompute import keep_less


@MODELS.register_module()
class PyramidNeck(BaseModule):
    """Turns VOLO's maps at strides 8, 16, 16 and 16 into a pyramid at 4, 8, 16 and 32."""

    def __init__(self, in_channels: Sequence[int], init_cfg: dict | None = None) -> None:
        super().__init__(init_cfg)
        self.norms = nn.ModuleList(LayerNorm(width) for width in in_channels)
        self.upsamples = nn.ModuleList(nn.ConvTranspose2d(w, w, 2, 2) for w in in_channels[:2])

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(keep_less(self._level, level, x) for level, x in enumerate(maps))

    def _level(self, level: int, x: Tensor) -> Tensor:
        x = self.norms[level](to_pixels(x))
        if level < 2:
            # The 2x2 outputs of each pixel do not overlap, so this is a linear layer.
            weight, bias = self.upsamples[level].parameters()
            cells = linear(x, weight.permute(2, 3, 1, 0).flatten(0, 2), bias.repeat(4))
            x = cells.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return F.max_pool2d(to_planes(x), 2) if level == 3 else to_planes(x)
