"""3x3 convolution by Winograd's algorithm: fewer products, on transformed tiles.

F(m, 3) makes m x m outputs from (m + 2)² products in place of 9m² (Lavin and Gray, arXiv
1509.09308). It evaluates tiles and kernels as polynomials at a few points, multiplies, and
interpolates. Cutting tiles, padding and transforming them is one sparse product, so no map is ever
copied into another layout.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from mmseg_volo.ops.cpu.memory import constant
from mmseg_volo.ops.cpu.prepared import at_rest, prepared
from mmseg_volo.ops.linear import packed, product, transposed_product, weighed
from mmseg_volo.ops.resample import SparseProduct

# Larger tiles magnify rounding: float32 takes F(4, 3), and bfloat16 F(3, 3). With these points, the
# transforms of tiles are exact in their types.
_POINTS = {torch.float32: (0, 1, -1, 2, -2), torch.bfloat16: (0.5, -0.5, 1.5, -1.5)}
_TILES_PER_BAND = 256  # enough rows for a fast product, few enough to stay in cache
_CPU = torch.device("cpu")


class Algorithm(NamedTuple):
    """Along one axis, from a tile's values to `side` numbers: one for each point, and infinity."""

    inputs: np.ndarray  # (side, side)
    kernel: np.ndarray  # (side, 3)
    outputs: np.ndarray  # (side, side - 2); its transpose gives the results


@cache
def algorithm(dtype: torch.dtype) -> Algorithm:
    """The matrices for maps of this type."""
    at = np.array(_POINTS[dtype], float)
    side = len(at) + 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(at, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's polynomials. Their divisors go to the kernel, which is transformed in float32.
    vanishing = [np.poly(np.delete(at, index)) for index in range(len(at))]
    divisors = np.array([*map(np.polyval, vanishing, at), 1])
    inputs = np.array([*(np.append(p[::-1], 0) for p in vanishing), np.poly(at)[::-1]])
    return Algorithm(inputs, evaluation(3) / divisors[:, None], evaluation(side - 2))


@cache
def _kernel_transform(dtype: torch.dtype) -> Tensor:
    """(products, 9)."""
    axis = algorithm(dtype).kernel
    return constant(np.kron(axis, axis), _CPU, torch.float32)


@cache
def _bias_shares(dtype: torch.dtype) -> Tensor:
    """(products,): how much of a bias to add to each product, so that each output gets it once."""
    outputs = algorithm(dtype).outputs
    shares = np.linalg.pinv(outputs.T).sum(1)
    return constant(np.kron(shares, shares), _CPU, torch.float32)


def _tiling(transform: np.ndarray, tiles: int, length: int, first: int) -> sparse.csr_array:
    """(side * tiles, length): along one axis, `transform` of each tile, the first at `first`."""
    side = len(transform)
    tile, row, column = np.indices((tiles, *transform.shape)).reshape(3, -1)
    pixel, value = first + (side - 2) * tile + column, transform[row, column]
    kept = (pixel >= 0) & (pixel < length) & (value != 0)
    places = ((side * tile + row)[kept], pixel[kept])
    return sparse.csr_array((value[kept], places), (side * tiles, length))


class _Transforms(NamedTuple):
    inputs: SparseProduct  # pixels, with their halo, to (products, tiles)
    outputs: SparseProduct  # (products, tiles) to pixels
    output_grads: SparseProduct  # its adjoint


@lru_cache(maxsize=32)
def _transforms(
    images: int, above: int, rows: int, below: int, width: int, dtype: torch.dtype
) -> _Transforms:
    """For a band of `rows` rows with a halo of 0 or 1 rows `above` and `below`."""
    matrices = algorithm(dtype)
    side, step = matrices.outputs.shape
    down, across = -(-rows // step), -(-width // step)
    order = np.arange(images * down * across * side**2).reshape(images, down, side, across, side)
    order = order.transpose(2, 4, 0, 1, 3).ravel()

    def both_axes(transform: np.ndarray, height: int, top: int, left: int) -> sparse.csr_array:
        axes = _tiling(transform, down, height, top), _tiling(transform, across, width, left)
        return sparse.kron(sparse.eye_array(images), sparse.kron(*axes, "csr"), "csr")[order]

    inputs = both_axes(matrices.inputs, above + rows + below, above - 1, -1)
    adjoint = both_axes(matrices.outputs, rows, 0, 0)
    whole = inputs, adjoint.T.tocsr(), adjoint
    return _Transforms(*(SparseProduct(matrix, _CPU, dtype) for matrix in whole))


def _bands(x: Tensor) -> Iterator[tuple[tuple[slice, slice], Tensor, _Transforms]]:
    """For each run of images and rows: its place, (products, tiles, C) inputs and transforms."""
    batch, height, width, channels = x.shape
    side, step = algorithm(x.dtype).outputs.shape
    down, across = -(-height // step), -(-width // step)
    images = max(_TILES_PER_BAND // (down * across), 1)
    bands = max(round(down * across / _TILES_PER_BAND), 1)
    rows = step * -(-down // bands)
    for first in range(0, batch, images):
        for top in range(0, height, rows):
            bottom = min(top + rows, height)
            above, below = int(top > 0), int(bottom < height)
            band = x[first : first + images, top - above : bottom + below]
            transforms = _transforms(len(band), above, bottom - top, below, width, x.dtype)
            tiles = transforms.inputs(band.flatten(0, 2).contiguous()).view(side**2, -1, channels)
            yield (slice(first, first + images), slice(top, bottom)), tiles, transforms


def _kernels(weight: Tensor, dtype: torch.dtype, flipped: bool = False) -> list[Tensor]:
    """(out, in, 3, 3) to one (out, in) for each product, a few at a time."""
    transform, taps = _kernel_transform(dtype), weight.reshape(-1, 9).t().float()
    parts = (transform.flip(1) if flipped else transform).split(12)
    return [k for part in parts for k in product(part, taps).to(dtype).view(-1, *weight.shape[:2])]


def _packed_kernels(weight: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [packed(kernel, dtype) for kernel in _kernels(weight, dtype)]


def _convolve(x: Tensor, kernels: list[Tensor], bias: Tensor | None = None) -> Tensor:
    """`kernels` are one (out, in) for each product."""
    channels = kernels[0].shape[0]
    biases = [None] * len(kernels) if bias is None else torch.outer(_bias_shares(x.dtype), bias)
    out = x.new_empty(*x.shape[:3], channels)
    for place, tiles, transforms in _bands(x):
        mixed = tiles if channels == x.shape[3] else x.new_empty(*tiles.shape[:2], channels)
        for source, kernel, share, target in zip(tiles, kernels, biases, mixed):
            target.copy_(weighed(source, kernel, share))
        out[place] = transforms.outputs(mixed.flatten(0, 1)).view(out[place].shape)
    return out


def _weight_grad(x: Tensor, grad: Tensor) -> Tensor:
    transform = _kernel_transform(x.dtype)
    kernels = transform.new_zeros(len(transform), grad.shape[3], x.shape[3])
    for place, inputs, transforms in _bands(x):
        outputs = transforms.output_grads(grad[place].flatten(0, 2).contiguous())
        for kernel, left, right in zip(kernels, outputs.chunk(len(kernels)), inputs):
            kernel += transposed_product(left, right)
    return transposed_product(transform, kernels.flatten(1)).t().view(*kernels.shape[1:], 3, 3)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x.detach(), _kernels(weight, x.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = (saved.detach() for saved in ctx.saved_tensors)
        x_grad = weight_grad = None
        if ctx.needs_input_grad[1]:
            weight_grad = _weight_grad(x, grad)
        if ctx.needs_input_grad[0]:
            kernels = _kernels(weight, x.dtype, flipped=True)
            x_grad = _convolve(grad.detach(), [kernel.t() for kernel in kernels])
        return x_grad, weight_grad


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve (B, H, W, in) with (out, in, 3, 3), padded by one, in the type of `x`. CPUs only."""
    if at_rest(weight):
        return _convolve(x, prepared(_packed_kernels, weight, x.dtype), bias)
    out = _Winograd.apply(x, weight)
    return out if bias is None else out + bias.to(out.dtype)
