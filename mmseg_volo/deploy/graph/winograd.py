"""`ops/cpu/winograd.py` as ONNX operators: a 3x3 convolution with a quarter of the products."""

import numpy as np
import torch
from torch import Tensor

from mmseg_volo.deploy.graph.builder import Value
from mmseg_volo.ops.cpu.winograd import algorithm

_INPUT, _KERNEL_AXIS, _OUTPUT = algorithm(torch.float32)  # F(4, 3)


def _on_both_axes(transform: np.ndarray) -> np.ndarray:
    return np.kron(transform, transform).astype(float)


def _tiles(x: Value, down: Value, across: Value) -> Value:
    """(B, 36, tiles, C): 6x6 pixels around each 4x4, with zeros outside the map."""
    height, width = x.length(1), x.length(2)
    offsets = np.arange(-1, 5)
    row = down.arange().reshape(-1, 1) * 4 + offsets.reshape(6, 1, 1, 1)
    column = across.arange() * 4 + offsets.reshape(6, 1, 1)
    inside = ((row > -1) & (row < height)) & ((column > -1) & (column < width))
    pixel = inside.op("Where", row * width + column, height * width).reshape(36, -1)
    pixels_and_a_zero = x.reshape(0, height * width, -1).pad(1, 0, 1)
    return pixels_and_a_zero.take(pixel, 1)


def winograd_conv(x: Value, weight: Tensor) -> Value:
    """Convolve (B, H, W, in) with an (out, in, 3, 3) kernel, padded by one."""
    graph, (out_channels, in_channels) = x.graph, weight.shape[:2]
    height, width = x.length(1), x.length(2)
    down, across = (height + 3) // 4, (width + 3) // 4
    taps = weight.flatten(2).double()
    kernel = torch.einsum("pt,oit->pio", torch.from_numpy(_on_both_axes(_KERNEL_AXIS)), taps)

    tiles = graph.constant(_on_both_axes(_INPUT)) @ _tiles(x, down, across).reshape(0, 0, -1)
    products = tiles.reshape(0, 0, -1, in_channels) @ graph.exact(kernel)
    outputs = graph.constant(_on_both_axes(_OUTPUT.T)) @ products.reshape(0, 0, -1)

    row, column = height.arange().unsqueeze(1), width.arange()
    place_in_tile = row.op("Mod", 4) * 4 + column.op("Mod", 4)
    tile = row // 4 * across + column // 4
    return outputs.reshape(0, -1, out_channels).take(place_in_tile * (down * across) + tile, 1)
