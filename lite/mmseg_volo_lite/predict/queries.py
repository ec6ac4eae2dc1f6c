"""Scores from a head whose queries each name a class and draw a mask, as Mask2Former's do.

A mask is enlarged before its sigmoid is taken, so these scores exist only at full size. They are
made a few rows at a time.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mmseg_volo_lite.images.resizing import bilinear_matrix
from mmseg_volo_lite.predict.arithmetic import FEW_CLASSES, Arithmetic, Array
from mmseg_volo_lite.predict.windows import Axis


class Queries(NamedTuple):
    """A network's answer for one window."""

    masks: Array  # (h, w, queries) logits
    classes: Array  # (queries, classes) probabilities


@lru_cache(maxsize=16)
def _enlarging(cells: int, pixels: int) -> np.ndarray:
    return bilinear_matrix(cells, pixels, False).toarray()


def _of_each_3x3(extreme: np.ufunc, cells: np.ndarray) -> np.ndarray:
    rows = extreme(extreme(cells[:-2], cells[1:-1]), cells[2:])
    return extreme(extreme(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


class QueryStrip:
    """Stands for the (H, windows * W, classes) scores of padded windows side by side."""

    def __init__(
        self, windows: Sequence[Queries], rows: Axis, columns: Axis, arithmetic: Arithmetic
    ) -> None:
        self._windows, self._arithmetic = windows, arithmetic
        self._rows = _enlarging(len(windows[0].masks), rows.padded_window)
        width = columns.padded_window
        self._columns = Axis(
            length=width, window=width, stride=width, padded_window=width, out_length=width
        )
        self.queries, classes = windows[0].classes.shape
        self.shape = rows.padded_window, len(windows) * width, classes

    def _cells_under(self, rows: slice) -> slice:
        used = np.flatnonzero(self._rows[rows].any(0))
        return slice(used[0], used[-1] + 1)

    def scores(self, rows: slice, classes: np.ndarray | None = None) -> Array:
        """Those of these rows; if `classes` are given, of them alone."""
        arithmetic, cells, parts = self._arithmetic, self._cells_under(rows), []
        for masks, chances in self._windows:
            tall = arithmetic.mix_rows(self._rows[rows, cells], masks[cells])
            logits = arithmetic.widen(tall, self._columns)
            parts.append(
                arithmetic.weigh_masks(logits, chances if classes is None else chances[:, classes])
            )
        return arithmetic.join(parts, 1) if len(parts) > 1 else parts[0]

    __getitem__ = scores

    def contenders(self, rows: slice) -> np.ndarray | None:
        """For a lone window: the classes that can win in these rows, also after they are resized.

        A resized pixel mixes no more than 3x3 cells. A class cannot win there if its score with
        each mask at its highest is below another's with each at its lowest.
        """
        (masks, chances), arithmetic = self._windows[0], self._arithmetic
        if not arithmetic.prunes or self.shape[2] <= FEW_CLASSES:
            return None
        cells = arithmetic.to_numpy(arithmetic.in_float32(masks[self._cells_under(rows)]))
        if min(cells.shape[:2]) < 3:
            return None
        bounds = (
            arithmetic.from_numpy(_of_each_3x3(how, cells)) for how in (np.maximum, np.minimum)
        )
        most, least = (arithmetic.to_numpy(arithmetic.weigh_masks(x, chances)) for x in bounds)
        return np.flatnonzero(~(most < least.max(2, keepdims=True)).all((0, 1)))  # a NaN keeps all


def as_probabilities(scores: Array) -> Array:
    """From (rows, columns, classes) sums of masks, shares that add up to 1.

    What no query claims of a pixel is spread over all classes, so such a pixel is in doubt.
    """
    claimed = scores.sum(2)[..., None]
    unclaimed = (1 - claimed).clip(min=0)
    return (scores + unclaimed / scores.shape[2]) / (claimed + unclaimed)
