"""Resizing images of any number of bands. Sizes are (height, width)."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from scipy import sparse


def fit_factor(size: Sequence[int], scale: Sequence[int]) -> float:
    """How much to scale an image so that its long and short sides fit those of `scale`."""
    return min(max(scale) / max(size), min(scale) / min(size))


def shrink_factor(size: Sequence[int], scale: Sequence[int], min_side: int) -> float:
    """Like `fit_factor`, but it enlarges only as far as a short side of `min_side`."""
    return min(fit_factor(size, scale), max(min_side / min(size), 1))


def scaled(size: Sequence[int], factor: float | np.ndarray) -> tuple[int, ...]:
    """`size` times one factor, or one for each side, rounded to at least one pixel."""
    factors = np.broadcast_to(factor, 2)
    return tuple(max(int(side * own + 0.5), 1) for side, own in zip(size, factors))


def by_four_bands(operation: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """(H, W, bands) through one of OpenCV's operations, some of which take no more than four."""
    image = np.atleast_3d(image)
    parts = [operation(image[..., band : band + 4]) for band in range(0, image.shape[2], 4)]
    return np.atleast_3d(parts[0]) if len(parts) == 1 else np.dstack(parts)


def interpolated(image: np.ndarray, size: Sequence[int], how: int = cv2.INTER_LINEAR) -> np.ndarray:
    """(H, W, bands) to (*size, bands)."""
    if image.shape[:2] == tuple(size):
        return np.atleast_3d(image)
    return by_four_bands(
        lambda part: cv2.resize(part, (size[1], size[0]), interpolation=how), image
    )


def halved_towards(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Bilinear sampling skips pixels when it shrinks by more than two, so average them first."""
    while image.shape[0] > 2 * size[0] and image.shape[1] > 2 * size[1]:
        image = interpolated(image, (image.shape[0] // 2, image.shape[1] // 2))
    return image


def smoothly_resized(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """(H, W, bands) to (*size, bands), with every pixel taken into account."""
    return interpolated(halved_towards(image, size), size)


def bilinear_matrix(size_in: int, size_out: int, align_corners: bool = False) -> sparse.csr_array:
    """(size_out, size_in): what bilinear interpolation does to one axis."""
    rows = np.arange(size_out)
    if align_corners:
        source = rows * (size_in - 1) / max(size_out - 1, 1)
    else:
        source = ((rows + 0.5) * size_in / size_out - 0.5).clip(0, size_in - 1)
    low = source.astype(int)
    columns = np.concatenate([low, np.minimum(low + 1, size_in - 1)])
    weights = np.concatenate([1 - (source - low), source - low])
    matrix = sparse.csr_array((weights, (np.tile(rows, 2), columns)), (size_out, size_in))
    matrix.eliminate_zeros()
    return matrix


def _smooth_matrix(size_in: int, size_out: int) -> sparse.csr_array:
    """What `smoothly_resized` does to one axis."""
    matrix = sparse.eye_array(size_in, format="csr")
    while (size := matrix.shape[0]) > 2 * size_out:
        matrix = bilinear_matrix(size, size // 2) @ matrix
    return (bilinear_matrix(size, size_out) @ matrix).astype(np.float32)


class ResizedRows:
    """`smoothly_resized` for an image that is read, and wanted, a few rows at a time.

    Args:
        read: gives the rows from `top` to `bottom` of the image, as (rows, W, bands).
    """

    _ROWS_AT_ONCE = 128

    def __init__(
        self, read: Callable[[int, int], np.ndarray], old: Sequence[int], size: Sequence[int]
    ) -> None:
        self._read, self._width = read, size[1]
        self._rows = _smooth_matrix(old[0], size[0])

    def _narrowed(self, rows: np.ndarray) -> np.ndarray:
        while rows.shape[1] > 2 * self._width:
            rows = interpolated(rows, (len(rows), rows.shape[1] // 2))
        return interpolated(rows, (len(rows), self._width))

    def __call__(self, top: int, bottom: int) -> np.ndarray:
        """(bottom - top, size[1], bands), in float32."""
        matrix, total = self._rows[top:bottom], np.float32(0)
        first, end = matrix.indices.min(), matrix.indices.max() + 1
        for start in range(first, end, self._ROWS_AT_ONCE):
            stop = min(start + self._ROWS_AT_ONCE, end)
            rows = self._narrowed(self._read(start, stop))
            total = total + matrix[:, start:stop] @ rows.reshape(len(rows), -1)
        return np.reshape(total, (matrix.shape[0], self._width, -1))
