"""The convolutional stage that the small backbone and the detail head are made of."""

from typing import Any

from mmcv.cnn import ConvModule
from torch import Tensor, nn


def conv_unit(inputs: int, outputs: int, side: int = 3, stride: int = 1, **cfgs: Any) -> ConvModule:
    """A convolution, a norm and an activation. `cfgs` are `ConvModule`'s."""
    # An in-place activation would overwrite what a hook on the norm before it has kept.
    return ConvModule(inputs, outputs, side, stride, padding=1, inplace=False, **cfgs)


class ConvStage(nn.Module):
    """Halves a (B, C, H, W) map, and passes it through `depth` residual convolutions.

    Args:
        side: of the halving kernel. 4 rounds an odd length down, and 3 rounds it up.
    """

    def __init__(self, inputs: int, width: int, depth: int, side: int = 3, **cfgs: Any) -> None:
        super().__init__()
        self.halve = conv_unit(inputs, width, side, stride=2, **cfgs)
        self.blocks = nn.ModuleList(conv_unit(width, width, **cfgs) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        x = self.halve(x)
        for block in self.blocks:
            x = x + block(x)
        return x
