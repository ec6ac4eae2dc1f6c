"""Resizing as sparse matrices, so that a chain of resizes, shifts and crops becomes one step."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from mmseg_volo.ops.backend import exporting, tracing
from mmseg_volo.ops.cpu.memory import constant
from mmseg_volo_lite.images.resizing import bilinear_matrix


def tap_tables(matrix: sparse.csr_array, at_least: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Each row's columns and weights as (rows, taps) tables, padded with weight zero."""
    counts = np.diff(matrix.indptr)
    used = np.arange(max(counts.max(), at_least)) < counts[:, None]
    index, weight = np.zeros(used.shape, int), np.zeros(used.shape)
    index[used], weight[used] = matrix.indices, matrix.data
    return index, weight


def taps_of(
    matrix: sparse.csr_array, device: torch.device, at_least: int = 1
) -> tuple[Tensor, Tensor]:
    """`tap_tables` as int32 and float32 tensors, for the GPU kernels."""
    index, weight = tap_tables(matrix, at_least)
    return constant(index, device, torch.int32), constant(weight, device, torch.float32)


class SparseProduct:
    """`matrix @ rows` through `embedding_bag`, PyTorch's fastest sparse-by-dense product."""

    def __init__(self, matrix: sparse.csr_array, device: torch.device, dtype: torch.dtype) -> None:
        self._columns = constant(matrix.indices, device, torch.int32)
        self._starts = constant(matrix.indptr[:-1], device, torch.int32)
        self._weights = constant(matrix.data, device, dtype)

    def __call__(self, rows: Tensor) -> Tensor:
        return F.embedding_bag(
            self._columns, rows, self._starts, mode="sum", per_sample_weights=self._weights
        )


class AxisMap:
    """A constant linear map along one axis of channels-last tensors."""

    def __init__(self, matrix: sparse.sparray) -> None:
        self.matrix = sparse.csr_array(matrix)
        self._bags: dict[tuple, SparseProduct] = {}
        self._taps: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._dense: dict[tuple, Tensor] = {}

    def taps(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._taps:
            self._taps[device] = taps_of(self.matrix, device)
        return self._taps[device]

    @cached_property
    def transposed(self) -> "AxisMap":
        return AxisMap(self.matrix.T)

    def __call__(self, x: Tensor, dim: int) -> Tensor:
        if exporting():
            dense = torch.as_tensor(self.matrix.toarray()).to(x)
            return (x.movedim(dim, -1) @ dense.T).movedim(-1, dim)
        return _ApplyMap.apply(x, self, dim) if x.is_cpu else self.apply(x, dim)

    def _as_product(self, x: Tensor, dim: int) -> Tensor:
        """A GPU multiplies by all the zeros faster than it skips them."""
        if (key := (x.device, x.dtype)) not in self._dense:
            self._dense[key] = constant(self.matrix.toarray(), *key)
        rows = x.reshape(x.shape[:dim].numel(), x.shape[dim], -1)
        with torch.autocast(x.device.type, enabled=False):
            mapped = torch.bmm(self._dense[key].expand(len(rows), -1, -1), rows)
        return mapped.view(*x.shape[:dim], -1, *x.shape[dim + 1 :])

    @torch.compiler.disable
    def apply(self, x: Tensor, dim: int) -> Tensor:
        if not x.is_cpu:
            return self._as_product(x, dim)
        outer, inner = x.shape[:dim].numel(), x.shape[dim + 1 : -1].numel()
        key = (outer, inner, x.device, x.dtype)
        if (bag := self._bags.get(key)) is None:  # read once: another thread may clear them
            if len(self._bags) >= 4:
                self._bags.clear()
            spread = sparse.kron(self.matrix, sparse.eye_array(inner), "csr")
            whole = sparse.kron(sparse.eye_array(outer), spread, "csr")
            bag = self._bags[key] = SparseProduct(whole, x.device, x.dtype)
        rows = x.detach().reshape(-1, x.shape[-1]).contiguous()
        mapped = bag(rows)
        return mapped.view(*x.shape[:dim], -1, *x.shape[dim + 1 :])


class _ApplyMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis_map: AxisMap, dim: int) -> Tensor:
        ctx.axis_map, ctx.dim = axis_map, dim
        return axis_map.apply(x, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.axis_map.transposed(grad, ctx.dim), None, None


@lru_cache(maxsize=32)
def bilinear_map(size_in: int, size_out: int, align_corners: bool) -> AxisMap:
    """Bilinear resizing of one axis."""
    return AxisMap(bilinear_matrix(size_in, size_out, align_corners))


@lru_cache(maxsize=32)
def _bicubic_map(size_in: int, size_out: int) -> AxisMap:
    """Keys' cubic with a = -0.75 and repeated edges, as in bicubic `F.interpolate`."""
    source = (np.arange(size_out)[:, None] + 0.5) * size_in / size_out - 0.5
    places = np.floor(source).astype(int) + np.arange(-1, 3)
    d = np.abs(source - places)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    cells = np.arange(size_out).repeat(4), places.clip(0, size_in - 1).ravel()
    return AxisMap(sparse.csr_array((weights.ravel(), cells), (size_out, size_in)))


def _interpolate(x: Tensor, size: tuple[int, ...], **how: Any) -> Tensor:
    return F.interpolate(x.permute(0, 3, 1, 2), size, **how).permute(0, 2, 3, 1)


def resize_bicubic(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Of (B, H, W, C). PyTorch's own gives a GPU's thread all channels of a pixel, and is slow."""
    if tracing():
        return _interpolate(x, size, mode="bicubic")
    return _bicubic_map(x.shape[2], size[1])(_bicubic_map(x.shape[1], size[0])(x, 1), 2)


@lru_cache(maxsize=8)
def _bilinear_of_pixels(
    size_in: tuple[int, ...], size_out: tuple[int, ...], align_corners: bool
) -> AxisMap:
    rows, columns = (bilinear_matrix(*sides, align_corners) for sides in zip(size_in, size_out))
    return AxisMap(sparse.kron(rows, columns, "csr"))


def resize(x: Tensor, size: tuple[int, ...], align_corners: bool = False) -> Tensor:
    """Bilinear resizing of (B, H, W, C) to `size`, in the type of `x`."""
    if tuple(x.shape[1:3]) == tuple(size):
        return x
    if tracing():
        return _interpolate(x, size, mode="bilinear", align_corners=align_corners)
    if x.is_cpu:  # one step rounds once, and is as fast as two
        both = _bilinear_of_pixels(tuple(x.shape[1:3]), tuple(size), align_corners)
        return both(x.flatten(1, 2), 1).unflatten(1, size)
    x = bilinear_map(x.shape[1], size[0], align_corners)(x, 1)
    return bilinear_map(x.shape[2], size[1], align_corners)(x, 2)


@lru_cache(maxsize=32)
def _side_by_side(sizes_in: tuple[int, ...], size_out: int, align_corners: bool) -> AxisMap:
    return AxisMap(sparse.hstack([bilinear_matrix(n, size_out, align_corners) for n in sizes_in]))


def sum_of_resized(maps: Sequence[Tensor], size: tuple[int, ...], align_corners: bool) -> Tensor:
    """The sum of `resize(x, size)` over the maps, making only one map of that size."""
    if tracing():
        return torch.stack([resize(x, size, align_corners) for x in maps]).sum(0)
    tall = torch.cat([bilinear_map(x.shape[1], size[0], align_corners)(x, 1) for x in maps], 2)
    return _side_by_side(tuple(x.shape[2] for x in maps), size[1], align_corners)(tall, 2)


@lru_cache(maxsize=32)
def _pooling_map(size_in: int, size_out: int) -> AxisMap:
    cells, pixels = np.arange(size_out)[:, None], np.arange(size_in)
    inside = (pixels >= cells * size_in // size_out) & (pixels * size_out < (cells + 1) * size_in)
    return AxisMap(sparse.csr_array(inside / inside.sum(1, keepdims=True)))


def average_pool(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Adaptive average pooling of (B, H, W, C) to `size`. Keeps nothing for backward."""
    if torch.compiler.is_compiling() and not exporting():
        return _opaque_average_pool(x, *size, False)
    return _pooling_map(x.shape[2], size[1])(_pooling_map(x.shape[1], size[0])(x, 1), 2)


# The compiler specialises its own adaptive pooling on the size, and so recompiles for each image.
@torch.library.custom_op("mmseg_volo::average_pool", mutates_args=())
def _opaque_average_pool(x: Tensor, height: int, width: int, transposed: bool) -> Tensor:
    for dim, size in (1, height), (2, width):
        if transposed:
            x = _pooling_map(size, x.shape[dim]).transposed.apply(x, dim)
        else:
            x = _pooling_map(x.shape[dim], size).apply(x, dim)
    return x


@_opaque_average_pool.register_fake
def _(x: Tensor, height: int, width: int, transposed: bool) -> Tensor:
    return x.new_empty(x.shape[0], height, width, x.shape[3])


def _remember_size(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.adjoint = (*inputs[0].shape[1:3], not inputs[3])


_opaque_average_pool.register_autograd(
    lambda ctx, grad: (_opaque_average_pool(grad, *ctx.adjoint), None, None, None),
    setup_context=_remember_size,
)
