"""Cutting one axis of an image into windows, and the way back from their scores."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import sparse

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.resizing import bilinear_matrix


def check_stride(window: int, stride: int) -> None:
    if not 0 < stride <= window:
        raise UserError(
            f"test_cfg.stride={stride} would leave gaps between windows of crop_size={window}. "
            "Use a stride from 1 to the crop size."
        )


@dataclass(frozen=True, kw_only=True)
class Axis:
    """One axis of the image that a network sees. Its windows lie `stride` apart; the last is flush.

    Upsampling a window's scores, averaging overlaps, removing padding, flipping and the last resize
    are all linear and separable, so together they are one sparse matrix for each axis.
    """

    length: int
    window: int  # at most `length`
    stride: int
    padded_window: int  # as the network sees it
    out_length: int
    tapered: bool = False  # where windows overlap, each counts most at its centre
    align_corners: bool = False
    margins: tuple[int, int] = (0, 0)  # padding of the whole image, to be removed
    flipped: bool = False

    @property
    def starts(self) -> list[int]:
        last = self.length - self.window
        return [*range(0, last, self.stride), last]


@lru_cache(maxsize=32)
def axis_matrix(axis: Axis, cells: int) -> sparse.csr_array:
    """(out_length, windows * cells), for scores with `cells` entries per window."""
    upsample = bilinear_matrix(cells, axis.padded_window, axis.align_corners)[: axis.window]
    each_window = sparse.kron(sparse.eye_array(len(axis.starts)), upsample, "csr")
    pixels = np.add.outer(axis.starts, np.arange(axis.window)).ravel()
    weights = np.sin(np.pi * (np.arange(axis.window) + 0.5) / axis.window) ** (2 * axis.tapered)
    weights = np.tile(weights, len(axis.starts))
    shares = weights / np.bincount(pixels, weights)[pixels]
    average = sparse.csr_array((shares, (pixels, np.arange(len(pixels)))))
    kept = np.arange(axis.margins[0], axis.length - axis.margins[1])
    unpadded = average[kept[::-1] if axis.flipped else kept]
    return bilinear_matrix(len(kept), axis.out_length, axis.align_corners) @ unpadded @ each_window
