"""Convolutions on channels-last maps."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from mmseg_volo.ops.backend import eager_on_cpu, exporting, needs_grad
from mmseg_volo.ops.cpu.memory import PIECE
from mmseg_volo.ops.cpu.prepared import at_rest, prepared
from mmseg_volo.ops.cpu.winograd import winograd_conv
from mmseg_volo.ops.linear import as_bias, as_operand, linear, packed, post_op, weighed
from mmseg_volo.ops.recompute import cheap
from mmseg_volo.ops.resample import AxisMap, bilinear_matrix


def to_planes(x: Tensor) -> Tensor:
    """View (B, H, W, C) as (B, C, H, W)."""
    return x.permute(0, 3, 1, 2)


def to_pixels(x: Tensor) -> Tensor:
    """(B, C, H, W) as contiguous (B, H, W, C); a view if its memory is channels-last already."""
    return x.permute(0, 2, 3, 1).contiguous()


def add_to(total: Tensor, term: Tensor) -> Tensor:
    """`total + term`, overwriting `total` where autograd is not watching."""
    return total + term if needs_grad(total, term) or exporting() else total.add_(term)


def _channels_last(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Not packed, since oneDNN's layout for a convolution depends on the input's size."""
    return weight.to(dtype, memory_format=torch.channels_last, copy=True)


def conv_at_rest(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (1, 1),
    after: str = "none",
) -> Tensor:
    """A convolution of (B, H, W, C), and `weighed`'s `after`, for a weight that is `at_rest`."""
    planes = to_planes(as_operand(x))
    geometry = padding, stride, (1, 1), x.shape[3] // weight.shape[1]
    kernel = prepared(_channels_last, weight, planes.dtype)
    fused = torch.ops.mkldnn._convolution_pointwise.default
    return to_pixels(fused(planes, kernel, as_bias(bias), *geometry, *post_op(after)))


def depthwise_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`GELU` of a 3x3 depthwise convolution of (B, H, W, C), padded by one."""
    if at_rest(weight):
        return conv_at_rest(x, weight, bias, after="gelu")
    planes = F.conv2d(to_planes(x), weight, bias, padding=1, groups=x.shape[3])
    return cheap(F.gelu, to_pixels(planes))


def _winograd_pays(x: Tensor, weight: Tensor) -> bool:
    """It must make up for transforming the map, and in training the kernel too."""
    pixels = 128 if at_rest(weight) else 512
    return eager_on_cpu(x) and min(weight.shape[:2]) >= 256 and x.shape[:3].numel() >= pixels


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Convolve (B, H, W, in) with an (out, in, 3, 3) kernel, padded by one."""
    if _winograd_pays(x, weight):
        return winograd_conv(as_operand(x), weight, bias)
    if at_rest(weight):
        return conv_at_rest(x, weight, bias)
    return to_pixels(F.conv2d(to_planes(x), weight, bias, padding=1))


def _resize_and_shift(size_in: int, size_out: int, align_corners: bool) -> sparse.csr_array:
    """(size_out, size_in * 3): resize each of three interleaved taps, shift it and sum them."""
    resizing = bilinear_matrix(size_in, size_out, align_corners)
    shifted = (sparse.eye_array(size_out, k=tap - 1) @ resizing for tap in range(3))
    return sum(sparse.kron(s, pick[None], "csr") for s, pick in zip(shifted, np.eye(3)))


@lru_cache(maxsize=32)
def _column_taps(size_in: int, size_out: int, align_corners: bool) -> AxisMap:
    """From (column, column tap, row tap) to (row tap, resized column)."""
    one_row = _resize_and_shift(size_in, size_out, align_corners)
    return AxisMap(sparse.vstack([sparse.kron(one_row, pick[None], "csr") for pick in np.eye(3)]))


@lru_cache(maxsize=32)
def _row_taps(sizes_in: tuple[int, ...], size_out: int, align_corners: bool) -> AxisMap:
    return AxisMap(sparse.hstack([_resize_and_shift(n, size_out, align_corners) for n in sizes_in]))


def _by_tap(weight: Tensor) -> Tensor:
    return weight.permute(3, 2, 0, 1).contiguous().flatten(0, 2)


def _packed_by_tap(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return packed(_by_tap(weight), dtype)


def _taps(x: Tensor, weight: Tensor) -> Tensor:
    """(B, H, W, 9 * out): each pixel times each of a kernel's nine matrices."""
    if at_rest(weight):
        x = as_operand(x)
        return weighed(x, prepared(_packed_by_tap, weight, x.dtype))
    return linear(x, cheap(_by_tap, weight))


@torch.compiler.disable
def _conv3x3_of_resized(
    maps: Sequence[Tensor], weights: Sequence[Tensor], size: torch.Size, align_corners: bool
) -> Tensor:
    widened = []
    for x, weight in zip(maps, weights):
        taps = _taps(x, weight).unflatten(3, (9, -1)).flatten(2, 3)
        wide = _column_taps(x.shape[2], size[1], align_corners)(taps, 2)
        widened.append(wide.unflatten(2, (3, -1)).flatten(1, 2))
    heights = tuple(x.shape[1] for x in maps)
    return _row_taps(heights, size[0], align_corners)(torch.cat(widened, 1), 1)


def conv3x3_of_pyramid(
    maps: Sequence[Tensor], weight: Tensor, align_corners: bool, bias: Tensor | None = None
) -> Tensor:
    """Resize all maps to the first one's size, concatenate them and apply a 3x3 convolution.

    Mixing channels commutes with resizing: each map meets the nine taps at its own, smaller size.
    """
    if len(maps) == 1:
        return conv3x3(maps[0], weight, bias)
    first, *rest = weight.split([x.shape[3] for x in maps], 1)
    total = conv3x3(maps[0], first, bias)
    # A few output channels at a time, so that their nine taps stay in cache.
    run = len(weight)
    if eager_on_cpu(total):
        run = max(PIECE // total.shape[:3].numel() // 64, 1) * 64
    terms = (
        _conv3x3_of_resized(maps[1:], weights, total.shape[1:3], align_corners)
        for weights in zip(*(part.split(run) for part in rest))
    )
    if needs_grad(total, *maps) or exporting():
        return total + torch.cat(list(terms), 3)
    for channels, term in zip(total.split(run, 3), terms):
        channels += term
    return total
