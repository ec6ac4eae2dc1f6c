"""PyTorch's own layers, with the start values of the published networks.

They are not subclasses, because tools for quantisation and adapters look for the exact types.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn


def init_normal(tensor: Tensor, std: float = 0.02) -> Tensor:
    """The published code truncates at +-2, a hundred deviations out, which is a plain normal."""
    return nn.init.normal_(tensor, std=std)


def _normal_layer(kind: type[nn.Module], std: float, *args: Any, **options: Any) -> Any:
    layer = kind(*args, device="meta", **options)  # so that its weights are drawn only once
    layer.weight = nn.Parameter(init_normal(torch.empty(layer.get_parameter("weight").shape), std))
    if isinstance(layer.bias, Tensor):
        layer.bias = nn.Parameter(torch.zeros(layer.bias.shape))
    return layer


def linear_layer(inputs: int, outputs: int, *, bias: bool = True) -> nn.Linear:
    """An `nn.Linear` with small normal weights and a bias of zero."""
    return _normal_layer(nn.Linear, 0.02, inputs, outputs, bias=bias)


def fan_out_conv(
    inputs: int, outputs: int, side: int, stride: int = 1, *, groups: int = 1
) -> nn.Conv2d:
    """An `nn.Conv2d` padded by half its side, with He's weights and a bias of zero."""
    std = math.sqrt(2 / (side * side * outputs // groups))
    return _normal_layer(nn.Conv2d, std, inputs, outputs, side, stride, side // 2, groups=groups)
