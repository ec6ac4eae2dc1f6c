"""The one stitcher: from windows to a mask, band by band, without full-size scores."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.predict.arithmetic import Arithmetic, Array
from mmseg_volo_lite.predict.queries import Queries, QueryStrip, as_probabilities
from mmseg_volo_lite.predict.windows import Axis, axis_matrix

ReadRows = Callable[[int, int], Array]  # from `top` to `bottom`: (rows, W, bands)
# Of (H, W, bands) each: (N, h, w, classes), or a list of `Queries`.
RunWindows = Callable[[list[Array]], Array]


def _crops(read: ReadRows, rows: Axis, columns: Axis) -> Iterator[Array]:
    for top in rows.starts:
        strip = read(top, top + rows.window)
        for left in columns.starts:
            yield strip[:, left : left + columns.window]


def _window_scores(crops: Iterator[Array], run: RunWindows, at_once: int) -> Iterator[Array]:
    while batch := list(islice(crops, at_once)):
        yield from run(batch)


def score_strips(
    read: ReadRows, run: RunWindows, rows: Axis, columns: Axis, arithmetic: Arithmetic
) -> Iterator[Array]:
    """For each row of windows, their scores side by side: (h, windows * w, classes)."""
    at_once = max(arithmetic.batch_pixels // (rows.padded_window * columns.padded_window), 1)
    windows = _window_scores(_crops(read, rows, columns), run, at_once)
    for _ in rows.starts:
        row = list(islice(windows, len(columns.starts)))
        by_queries = isinstance(row[0], Queries)
        yield QueryStrip(row, rows, columns, arithmetic) if by_queries else arithmetic.join(row, 1)


class ScoreField:
    """The scores of one view of an image, readable in bands of the image's own rows.

    Args:
        strips: as `score_strips` gives them. A list can be read repeatedly. An iterator is read
            once, from top to bottom, and only the strips in use are held.
    """

    def __init__(
        self, strips: Iterable[Array], rows: Axis, columns: Axis, arithmetic: Arithmetic
    ) -> None:
        is_read_once = isinstance(strips, Iterator) and not rows.flipped and len(rows.starts) > 1
        self._coming = iter(strips) if is_read_once else None
        self._strips = dict(enumerate([next(self._coming)] if self._coming else strips))
        self._cells, width, self.classes = self._strips[0].shape
        self.by_queries = isinstance(self._strips[0], QueryStrip)
        self._rows, self._columns = axis_matrix(rows, self._cells), columns
        self._checksum: Array = 0.0
        self.arithmetic, self.shape = arithmetic, (rows.out_length, columns.out_length)
        self._is_one_window = len(rows.starts) == len(columns.starts) == 1
        depth = max(self.classes, self._strips[0].queries if self.by_queries else 0)
        widest = max(width, columns.out_length) * depth
        self.band_height = max(arithmetic.band_elements // widest, 1)

    def _strip(self, index: int) -> Array:
        while index not in self._strips:
            assert self._coming
            self._strips[max(self._strips) + 1] = next(self._coming)
        return self._strips[index]

    def _sources(self, top: int, bottom: int) -> tuple[np.ndarray, list[tuple[Array, slice]]]:
        """For these rows: weights for `mix_rows`, and each strip and its cells that they mix."""
        # From the matrix's own arrays: slicing it would take longer than a small band's scores.
        starts = self._rows.indptr[top : bottom + 1]
        terms = slice(starts[0], starts[-1])
        sources, shares = self._rows.indices[terms], self._rows.data[terms]
        strip_numbers, cells = np.divmod(np.unique(sources), self._cells)
        spans, used = [], []
        for number in np.unique(strip_numbers):
            own = cells[strip_numbers == number]
            spans.append((self._strip(number), slice(own.min(), own.max() + 1)))
            used.append(number * self._cells + np.arange(own.min(), own.max() + 1))
        if self._coming:
            self._strips = {n: x for n, x in self._strips.items() if n >= strip_numbers[0]}
        weights = np.zeros((len(starts) - 1, sum(map(len, used))))
        targets = np.arange(len(weights)).repeat(np.diff(starts))
        weights[targets, np.searchsorted(np.concatenate(used), sources)] = shares
        return weights, spans

    def _joined(self, parts: list[Array]) -> Array:
        cells = self.arithmetic.join(parts, 0) if len(parts) > 1 else parts[0]
        self._checksum = self._checksum + self.arithmetic.total(cells)
        return cells

    def _mixed(self, weights: np.ndarray, cells: Array) -> Array:
        if len(weights) == len(cells) and (weights.diagonal() == 1).all():  # nothing is resized
            return self.arithmetic.in_float32(cells)
        return self.arithmetic.mix_rows(weights, cells)

    def band(self, top: int, bottom: int) -> Array:
        """(bottom - top, W, classes), in float32."""
        weights, spans = self._sources(top, bottom)
        cells = self._joined([strip[rows] for strip, rows in spans])
        return self.arithmetic.widen(self._mixed(weights, cells), self._columns)

    def _contending(self, spans: list[tuple[Array, slice]]) -> tuple[Array, np.ndarray | None]:
        """The cells' scores for the classes that can win, and those classes. None means all."""
        if self.by_queries and self._is_one_window:
            ((strip, rows),) = spans
            classes = strip.contenders(rows)
            return self._joined([strip.scores(rows, classes)]), classes
        cells = self._joined([strip[rows] for strip, rows in spans])
        classes = None if self.by_queries else self.arithmetic.contenders(cells)
        return cells if classes is None else cells[..., classes], classes

    def best_classes(self, top: int, bottom: int) -> Array:
        """(bottom - top, W)."""
        weights, spans = self._sources(top, bottom)
        cells, classes = self._contending(spans)
        best = self.arithmetic.widened_best_class(self._mixed(weights, cells), self._columns)
        return best if classes is None else self.arithmetic.from_numpy(classes)[best]

    def check_finite(self) -> None:
        """Raise if any band so far was made from a NaN or an infinity."""
        if not math.isfinite(self._checksum):
            raise UserError(
                "The model's output is not finite, so there is no mask. Check the checkpoint and "
                "the image's values, and try without --amp."
            )


class Band(NamedTuple):
    """Some rows of the answer."""

    mask: Array  # (rows, W) classes
    probabilities: Array | None  # (rows, W, classes)


def averaged(
    views: Iterable[Array], arithmetic: Arithmetic, by_queries: bool
) -> tuple[Array, Array]:
    """Of the views' scores: the mean softmax, which decides, and the mean probabilities.

    The two are the same, except for queries. Their scores are no logits, but the published test
    takes their softmax all the same.
    """
    deciding: Array = 0
    shares: Array = 0
    count = 0
    for scores in views:
        deciding += arithmetic.softmax(scores)
        if by_queries:
            shares += as_probabilities(scores)
        count += 1
    deciding /= count
    return deciding, shares / count if by_queries else deciding


def decided(
    fields: Sequence[ScoreField], threshold: float | None = None, with_probabilities: bool = False
) -> Iterator[Band]:
    """Each pixel's most likely class, with the probabilities averaged over the views of an image.

    Args:
        threshold: for two classes, the probability above which the second one wins.
    """
    first, *others = fields
    arithmetic, height = first.arithmetic, min(field.band_height for field in fields)
    for top in range(0, first.shape[0], height):
        if not (others or with_probabilities) and threshold is None:
            yield Band(first.best_classes(top, top + height), None)
            continue
        bands = (field.band(top, top + height) for field in fields)
        mean, probabilities = averaged(bands, arithmetic, first.by_queries and with_probabilities)
        mask = arithmetic.best_class(mean) if threshold is None else mean[..., 1] > threshold
        yield Band(mask, probabilities if with_probabilities else None)
    for field in fields:
        field.check_finite()
