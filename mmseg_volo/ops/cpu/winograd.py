"""3x3 convolution as Winograd's F(4, 3): 36 products per 4x4 outputs in place of 144.

The matrices are those of Lavin and Gray (arXiv 1509.09308). Cutting tiles, padding and transforming
them is one sparse product, so no map is ever copied into another layout.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from mmseg_volo.ops.cpu.memory import empty
from mmseg_volo.ops.linear import product, transposed_product
from mmseg_volo.ops.resample import SparseProduct

# fmt: off
_INPUT = np.array([[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
                   [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]])
_KERNEL_AXIS = np.array([[1/4, 0, 0], [-1/6, -1/6, -1/6], [-1/6, 1/6, -1/6],
                         [1/24, 1/12, 1/6], [1/24, -1/12, 1/6], [0, 0, 1]])
_OUTPUT = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0],
                    [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
# fmt: on
_KERNEL = torch.tensor(np.kron(_KERNEL_AXIS, _KERNEL_AXIS), dtype=torch.float32, device="cpu")
_TILES_PER_BAND = 256  # enough rows for a fast product, few enough to stay in cache


def _tiling(transform: np.ndarray, tiles: int, length: int, first: int) -> sparse.csr_array:
    """(tiles * 6, length): along one axis, `transform` of the pixels from `first + 4 * tile` on."""
    tile, row, column = np.indices((tiles, *transform.shape)).reshape(3, -1)
    pixel, value = first + 4 * tile + column, transform[row, column]
    kept = (pixel >= 0) & (pixel < length) & (value != 0)
    places = ((6 * tile + row)[kept], pixel[kept])
    return sparse.csr_array((value[kept], places), (6 * tiles, length))


class _Transforms(NamedTuple):
    inputs: SparseProduct  # pixels, with their halo, to (tiles, 36)
    outputs: SparseProduct  # (tiles, 36) to pixels
    output_grads: SparseProduct  # its adjoint


@lru_cache(maxsize=32)
def _transforms(images: int, above: int, rows: int, below: int, width: int) -> _Transforms:
    """For a band of `rows` rows with a halo of 0 or 1 rows `above` and `below`."""
    down, across = -(-rows // 4), -(-width // 4)
    order = np.arange(images * down * across * 36).reshape(images, down, 6, across, 6)
    order = order.transpose(0, 1, 3, 2, 4).ravel()

    def both_axes(transform: np.ndarray, height: int, top: int, left: int) -> sparse.csr_array:
        axes = _tiling(transform, down, height, top), _tiling(transform, across, width, left)
        return sparse.kron(sparse.eye_array(images), sparse.kron(*axes, "csr"), "csr")[order]

    adjoint = both_axes(_OUTPUT.T, rows, 0, 0)
    matrices = both_axes(_INPUT, above + rows + below, above - 1, -1), adjoint.T.tocsr(), adjoint
    return _Transforms(*(SparseProduct(m, torch.device("cpu"), torch.float32) for m in matrices))


def _bands(x: Tensor) -> Iterator[tuple[tuple[slice, slice], Tensor, _Transforms]]:
    """For each run of images and rows: its place, (tiles, 36, C) inputs and transforms."""
    batch, height, width, channels = x.shape
    down, across = -(-height // 4), -(-width // 4)
    images = max(_TILES_PER_BAND // (down * across), 1)
    rows = 4 * -(-down // max(round(down * across / _TILES_PER_BAND), 1))
    for first in range(0, batch, images):
        for top in range(0, height, rows):
            bottom = min(top + rows, height)
            above, below = int(top > 0), int(bottom < height)
            band = x[first : first + images, top - above : bottom + below]
            transforms = _transforms(len(band), above, bottom - top, below, width)
            tiles = transforms.inputs(band.flatten(0, 2).contiguous()).view(-1, 36, channels)
            yield (slice(first, first + images), slice(top, bottom)), tiles, transforms


def _kernels(weight: Tensor, transform: Tensor) -> list[Tensor]:
    """(out, in, 3, 3) to 36 of (out, in), in parts small enough for the allocator to reuse."""
    taps = weight.reshape(-1, 9).t()
    return [
        k for part in transform.chunk(3) for k in product(part, taps).view(-1, *weight.shape[:2])
    ]


def _convolve(x: Tensor, kernels: list[Tensor]) -> Tensor:
    """`kernels` are 36 of (in, out)."""
    out = empty(x, *x.shape[:3], channels := kernels[0].shape[1])
    for place, tiles, transforms in _bands(x):
        mixed = tiles if channels == x.shape[3] else x.new_empty(len(tiles), 36, channels)
        for source, kernel, target in zip(tiles.unbind(1), kernels, mixed.unbind(1)):
            target.copy_(product(source, kernel))
        out[place] = transforms.outputs(mixed.flatten(0, 1)).view(out[place].shape)
    return out


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x.detach(), [kernel.t() for kernel in _kernels(weight, _KERNEL)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = (saved.detach() for saved in ctx.saved_tensors)
        x_grad = weight_grad = None
        if ctx.needs_input_grad[1]:
            kernels = empty(weight, 36, *weight.shape[:2]).zero_()
            for place, inputs, transforms in _bands(x):
                outputs = transforms.output_grads(grad[place].flatten(0, 2).contiguous())
                for place_in_tile, kernel in enumerate(kernels):
                    left, right = outputs[place_in_tile::36], inputs[:, place_in_tile].contiguous()
                    kernel += transposed_product(left, right)
            weight_grad = transposed_product(_KERNEL, kernels.view(36, -1)).t().view(weight.shape)
            del kernels
        if ctx.needs_input_grad[0]:
            x_grad = _convolve(grad.detach(), _kernels(weight, _KERNEL.flip(1)))
        return x_grad, weight_grad


def winograd_conv(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve (B, H, W, in) with (out, in, 3, 3), padded by one. Float32 on a CPU only."""
    return _Winograd.apply(x, weight)
