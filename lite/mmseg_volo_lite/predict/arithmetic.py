"""The few operations on arrays that the stitcher asks of a backend. These are NumPy's."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from mmseg_volo_lite.predict.windows import Axis, axis_matrix

Array = Any  # of the backend's own kind, on its own device
FEW_CLASSES = 20


@lru_cache(maxsize=32)
def _float32_matrix(axis: Axis, cells: int) -> sparse.csr_array:
    return axis_matrix(axis, cells).astype(np.float32)


class Arithmetic:
    """Scores are (rows, columns, classes)."""

    batch_pixels = 2**19  # of the windows that run together
    band_elements = 2**21  # of a band of scores, so that it stays in cache
    prunes = True  # whether it pays to find the classes that cannot win

    def join(self, parts: Sequence[Array], axis: int) -> Array:
        return np.concatenate(parts, axis)

    def mix_rows(self, weights: np.ndarray, scores: Array) -> Array:
        """(R, rows) weights times scores, to (R, columns, classes) in float32."""
        mixed = weights.astype(np.float32) @ scores.reshape(len(scores), -1)
        return mixed.reshape(-1, *scores.shape[1:])

    def widen(self, scores: Array, columns: Axis) -> Array:
        """From the windows' cells side by side to the image's own columns."""
        rows, width, classes = scores.shape
        matrix = _float32_matrix(columns, width // len(columns.starts))
        wide = matrix @ scores.transpose(1, 0, 2).reshape(width, -1)
        return wide.reshape(-1, rows, classes).transpose(1, 0, 2)

    def in_float32(self, scores: Array) -> Array:
        """At least."""
        return scores

    def weigh_masks(self, logits: Array, classes: Array) -> Array:
        """The sigmoid of (rows, columns, queries), taken in place, times (queries, classes)."""
        halves = np.tanh(np.multiply(logits, 0.5, out=logits), out=logits)  # the fastest sigmoid
        halves += 1
        return halves @ (classes / 2)

    def best_class(self, scores: Array) -> Array:
        """(rows, columns)."""
        return scores.swapaxes(0, 1).argmax(2).T  # in the order that `widen` leaves in memory

    def widened_best_class(self, scores: Array, columns: Axis) -> Array:
        """(rows, columns): `best_class` of `widen`."""
        rows, _, classes = scores.shape
        if classes > FEW_CLASSES:
            return self.best_class(self.widen(scores, columns))
        # `argmax` spends longer on starting a pixel than on comparing so few scores.
        highest = self.widen(scores[..., :1], columns)[..., 0].T
        best = np.zeros((len(highest), rows), np.uint8)
        for index in range(1, classes):
            own = self.widen(scores[..., index, None], columns)[..., 0].T
            np.maximum(best, (own > highest) * np.uint8(index), out=best)
            np.maximum(highest, own, out=highest)
        return best.T

    def contenders(self, scores: Array) -> np.ndarray | None:
        """The classes that can win in a weighted mean of these cells, or None to try them all.

        A class cannot if its highest score is below another's lowest.
        """
        if not self.prunes or scores.shape[2] <= FEW_CLASSES:
            return None
        cells = self.to_numpy(self.in_float32(scores)).reshape(-1, scores.shape[2])
        return np.flatnonzero(~(cells.max(0) < cells.min(0).max()))  # a NaN keeps them all

    def softmax(self, scores: Array) -> Array:
        powers = np.exp(scores - scores.max(2, keepdims=True))
        return powers / powers.sum(2, keepdims=True)

    def total(self, scores: Array) -> Array:
        """Their sum, which need not be read before the end."""
        return scores.sum()

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return array
