"""Convolutions on channels-last maps."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from mmseg_volo.ops.backend import exporting, needs_grad, tuned_for_cpu
from mmseg_volo.ops.linear import linear
from mmseg_volo.ops.recompute import cheap
from mmseg_volo.ops.resample import AxisMap, bilinear_matrix
from mmseg_volo.ops.winograd import winograd_conv


def to_planes(x: Tensor) -> Tensor:
    """View (B, H, W, C) as (B, C, H, W)."""
    return x.permute(0, 3, 1, 2)


def to_pixels(x: Tensor) -> Tensor:
    """(B, C, H, W) as contiguous (B, H, W, C); a view if its memory is channels-last already."""
    return x.permute(0, 2, 3, 1).contiguous()


def add_to(total: Tensor, term: Tensor) -> Tensor:
    """`total + term`, overwriting `total` where autograd is not watching."""
    return total + term if needs_grad(total, term) or exporting() else total.add_(term)


def depthwise_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`GELU` of a 3x3 depthwise convolution, padded by one."""
    groups = x.shape[3]
    if tuned_for_cpu(x) and not needs_grad(x, weight, bias) and not torch.compiler.is_compiling():
        fused = torch.ops.mkldnn._convolution_pointwise
        ones = [1, 1]
        return to_pixels(
            fused(to_planes(x), weight, bias, ones, ones, ones, groups, "gelu", [], "none")
        )
    return cheap(F.gelu, to_pixels(F.conv2d(to_planes(x), weight, bias, padding=1, groups=groups)))


def _taps(weight: Tensor) -> Tensor:
    return weight.permute(2, 3, 0, 1).contiguous()


def _winograd_pays(x: Tensor, weight: Tensor) -> bool:
    """It must make up for transforming the map, and the kernel once per call."""
    wide_and_large = min(weight.shape[:2]) >= 256 and x.shape[:3].numel() >= 2048
    return tuned_for_cpu(x) and wide_and_large and not torch.compiler.is_compiling()


def conv3x3(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve (B, H, W, in) with an (out, in, 3, 3) kernel, padded by one."""
    if _winograd_pays(x, weight):
        return winograd_conv(x, cheap(_taps, weight))
    return to_pixels(F.conv2d(to_planes(x), weight, padding=1))


@lru_cache(maxsize=32)
def _resize_and_shift(size_in: int, size_out: int, align_corners: bool) -> AxisMap:
    """(size_out, size_in * 3): resize each of three interleaved taps, shift it and sum them."""
    resizing = bilinear_matrix(size_in, size_out, align_corners)
    shifted = (sparse.eye_array(size_out, k=tap - 1) @ resizing for tap in range(3))
    return AxisMap(sum(sparse.kron(s, pick[None], "csr") for s, pick in zip(shifted, np.eye(3))))


@torch.compiler.disable
def _conv3x3_of_resized(x: Tensor, weight: Tensor, size: torch.Size, align_corners: bool) -> Tensor:
    batch, height, width = x.shape[:3]
    columns = _resize_and_shift(width, size[1], align_corners)
    rows = _resize_and_shift(height, size[0], align_corners)
    by_kernel_row = [
        columns(linear(x, taps.flatten(0, 1)).view(batch, height, 3 * width, -1), 2)
        for taps in cheap(_taps, weight)
    ]
    return rows(torch.stack(by_kernel_row, 2).flatten(1, 2), 1)


def conv3x3_of_pyramid(maps: Sequence[Tensor], weight: Tensor, align_corners: bool) -> Tensor:
    """Resize all maps to the first one's size, concatenate them and apply a 3x3 convolution.

    Mixing channels commutes with resizing, so each map meets the nine taps at its own, smaller size.
    """
    first, *rest = weight.split([x.shape[3] for x in maps], 1)
    total = conv3x3(maps[0], first)
    for x, part in zip(maps[1:], rest):
        term = _conv3x3_of_resized(x, part, total.shape[1:3], align_corners)
        total = add_to(total, term)
    return total
