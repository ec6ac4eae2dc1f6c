"""3x3 convolution as Winograd's F(4, 3): 36 products per 4x4 outputs in place of 144.

The matrices are those of Lavin and Gray (arXiv 1509.09308).
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.ops.linear import product, transposed_product


def _both_axes(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix).float()


# fmt: off
_INPUT = _both_axes([[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
                     [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]])
_KERNEL = _both_axes([[1/4, 0, 0], [-1/6, -1/6, -1/6], [-1/6, 1/6, -1/6],
                      [1/24, 1/12, 1/6], [1/24, -1/12, 1/6], [0, 0, 1]])
_OUTPUT = _both_axes([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0],
                      [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
# fmt: on
_TILES_PER_BAND = 256  # enough rows for a fast product, few enough to stay in cache


def _bands(x: Tensor) -> Iterator[tuple[slice, int, int]]:
    """Runs of images and of rows, the latter starting at a multiple of four."""
    batch, height, width = x.shape[:3]
    down, across = -(-height // 4), -(-width // 4)
    images = max(_TILES_PER_BAND // (down * across), 1)
    rows = 4 * -(-down // max(round(down * across / _TILES_PER_BAND), 1))
    for image in range(0, batch, images):
        for top in range(0, height, rows):
            yield slice(image, image + images), top, min(top + rows, height)


def _tiles(x: Tensor, top: int, bottom: int, halo: int, transform: Tensor) -> Tensor:
    """(36, tiles, C): the transform of each 4x4 tile in these rows, `halo` pixels wider all round."""
    start, stop = max(top - halo, 0), min(bottom + halo, x.shape[1])
    below = bottom + (top - bottom) % 4 + halo - stop
    padding = (0, 0, halo, -x.shape[2] % 4 + halo, start - top + halo, below)
    band = F.pad(x[:, start:stop], padding) if any(padding) else x[:, start:stop]
    side = 4 + 2 * halo
    tiles = band.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(side * side, -1)).view(36, -1, x.shape[3])


def _kernels(taps: Tensor, transform: Tensor) -> list[Tensor]:
    """(3, 3, out, in) to 36 matrices (out, in), in pieces small enough for malloc to reuse."""
    pieces = (rows @ taps.flatten(0, 1).flatten(1) for rows in transform.split(12))
    return [kernel.view(taps.shape[2:]) for piece in pieces for kernel in piece]


def _convolve(x: Tensor, kernels: list[Tensor]) -> Tensor:
    """`kernels` are 36 matrices (in, out)."""
    batch, height, width = x.shape[:3]
    channels = kernels[0].shape[1]
    out = x.new_empty(batch, height + -height % 4, width + -width % 4, channels)
    for images, top, bottom in _bands(x):
        tiles = _tiles(x[images], top, bottom, 1, _INPUT)
        mixed = tiles if channels == x.shape[3] else x.new_empty(36, tiles.shape[1], channels)
        for source, kernel, target in zip(tiles, kernels, mixed):
            target.copy_(product(source, kernel))
        band = out[images, top : bottom + -bottom % 4].unflatten(1, (-1, 4)).unflatten(3, (-1, 4))
        band = band.permute(2, 4, 0, 1, 3, 5)
        band.copy_((_OUTPUT @ mixed.view(36, -1)).view(band.shape))
    return out if out.shape[1:3] == (height, width) else out[:, :height, :width].contiguous()


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        return _convolve(x, [kernel.t() for kernel in _kernels(taps, _KERNEL)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, taps = ctx.saved_tensors
        x_grad = taps_grad = None
        if ctx.needs_input_grad[1]:
            flat = taps.new_zeros(9, taps.shape[2] * taps.shape[3])
            for images, top, bottom in _bands(x):
                inputs = _tiles(x[images], top, bottom, 1, _INPUT)
                outputs = _tiles(grad[images], top, bottom, 0, _OUTPUT.t())
                for run in (slice(0, 12), slice(12, 24), slice(24, 36)):
                    kernels = torch.stack([*map(transposed_product, outputs[run], inputs[run])])
                    flat.addmm_(_KERNEL[run].t(), kernels.flatten(1))
            taps_grad = flat.view(taps.shape)
        if ctx.needs_input_grad[0]:
            x_grad = _convolve(grad, _kernels(taps, _KERNEL.flip(1)))
        return x_grad, taps_grad


def winograd_conv(x: Tensor, taps: Tensor) -> Tensor:
    """Convolve (B, H, W, in) with (3, 3, out, in) taps, padded by one. Float32 on a CPU only."""
    return _Winograd.apply(x, taps)
