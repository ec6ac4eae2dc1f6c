"""The one confusion matrix behind training's validation, `test`, `score` and the report."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from mmseg_volo_lite.tables import table_text


def count_pairs(labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """(256, 256) int64: how often each label meets each prediction, for two uint8 maps."""
    labels, predictions = labels.reshape(1, -1), predictions.reshape(1, -1)
    counts = np.zeros((256, 256), np.int64)
    for start in range(0, labels.size, 2**24):  # OpenCV's float32 counts are exact up to here
        part = [np.ascontiguousarray(x[:, start : start + 2**24]) for x in (labels, predictions)]
        counts += cv2.calcHist(part, [0, 1], None, [256, 256], [0, 256, 0, 256]).astype(np.int64)
    return counts


class ImageCounts(NamedTuple):
    """One image's pixels of each class."""

    image: str
    right: np.ndarray
    labelled: np.ndarray
    predicted: np.ndarray

    @classmethod
    def of(cls, image: object, counts: np.ndarray) -> Self:
        """From its (classes, classes) labels by predictions."""
        return cls(str(image), counts.diagonal().copy(), counts.sum(1), counts.sum(0))


class Confusion:
    """Exact pixel counts: rows are labels, and columns are predictions.

    Args:
        left_out: a class that is not scored. Pixels predicted as it still count as errors.
        images: what each one has added to the counts, if that is known.
    """

    def __init__(
        self,
        classes: Sequence[str],
        counts: np.ndarray | None = None,
        left_out: int | None = None,
        images: Sequence[ImageCounts] = (),
    ) -> None:
        self.classes, self.left_out, self.images = list(classes), left_out, list(images)
        self.counts = np.zeros((len(classes),) * 2, np.int64) if counts is None else counts

    def _shares(self, totals: np.ndarray) -> np.ndarray:
        is_scored = (totals > 0) & (np.arange(len(totals)) != self.left_out)
        return 100 * self.counts.diagonal() / np.where(is_scored, totals, np.nan)

    def iou(self) -> np.ndarray:
        """(classes,) in percent; NaN for a class in neither the labels nor the predictions."""
        return self._shares(self.counts.sum(0) + self.counts.sum(1) - self.counts.diagonal())

    def dice(self) -> np.ndarray:
        """(classes,) in percent; NaN where `iou` is."""
        return 2 * self._shares(self.counts.sum(0) + self.counts.sum(1))

    def accuracy(self) -> np.ndarray:
        """(classes,) recall in percent; NaN for a class that no label shows."""
        return self._shares(self.counts.sum(1))

    def precision(self) -> np.ndarray:
        """(classes,) in percent; NaN for a class that is never predicted."""
        return self._shares(self.counts.sum(0))

    def by_class(self) -> dict[str, np.ndarray]:
        """The four scores that people are shown."""
        return dict(
            IoU=self.iou(), Dice=self.dice(), Precision=self.precision(), Recall=self.accuracy()
        )

    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`. Needs at least one labelled pixel."""
        iou = self.iou()
        return dict(
            mIoU=float(np.nanmean(iou)),
            mAcc=float(np.nanmean(self.accuracy())),
            aAcc=float(100 * self.counts.trace() / self.counts.sum()),
        ) | {
            score: {
                name: None if np.isnan(x) else float(x) for name, x in zip(self.classes, values)
            }
            for score, values in self.by_class().items()
        }

    def commonest_errors(self, most: int) -> list[tuple[str, str, int, float]]:
        """Label, prediction, pixels, and their share of the label's pixels in percent."""
        errors = self.counts * ~np.eye(len(self.classes), dtype=bool)
        largest_first = np.argsort(-errors, axis=None, kind="stable")[:most]
        rows = []
        for label, predicted in zip(*np.unravel_index(largest_first, errors.shape)):
            if pixels := errors[label, predicted]:
                share = 100 * pixels / self.counts[label].sum()
                rows.append((self.classes[label], self.classes[predicted], pixels, share))
        return rows

    def __str__(self) -> str:
        scores = self.by_class()
        rows = [
            (name, *("-" if np.isnan(x) else f"{x:.2f}" for x in own))
            for name, *own in zip(self.classes, *scores.values())
            if not np.isnan(own[0])
        ]
        totals = "mIoU {mIoU:.4f}  mAcc {mAcc:.4f}  aAcc {aAcc:.4f}".format(**self.metrics())
        table = table_text(("class", *scores), rows, "<>>>>")
        return f"{table}\n{totals}  ({len(rows)} of {len(self.classes)} classes occur)"
