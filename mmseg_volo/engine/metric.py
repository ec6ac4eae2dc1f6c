"""The confusion matrix as an MMEngine metric, over any number of ranks."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.labels.pairing import check_same_size
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme
from mmseg_volo_lite.provenance import check_replaceable, prediction_note
from mmseg_volo_lite.scoring.confusion import Confusion, ImageCounts, count_pairs
from mmseg_volo_lite.scoring.drawing import data_url, errors_shown, overlaid, photo_of, shrink

_WORST_KEPT = 8
_THUMBNAIL = 360


def _map_of(sample: Any, key: str) -> np.ndarray | None:
    """(H, W), from a data sample or from the dict that an evaluator makes of it."""
    pixels = sample.get(key)
    return None if pixels is None else pixels.get("data")[0].cpu().numpy()


@METRICS.register_module()
class ExactIoUMetric(BaseMetric):
    """`IoUMetric`, with its arguments, from integer counts. It also remembers the worst images.

    mIoU is always among the results. A class that is the `ignore_index` has no score: the stock
    metric gives it 0 as soon as one pixel is predicted as it.
    """

    default_prefix = ""

    def __init__(
        self,
        ignore_index: int = IGNORED,
        iou_metrics: Sequence[str] | str = ("mIoU",),
        nan_to_num: float | None = None,
        beta: float = 1,
        collect_device: str = "cpu",
        output_dir: str | None = None,
        format_only: bool = False,
        prefix: str | None = None,
    ) -> None:
        super().__init__(collect_device, prefix)
        self.asked = [iou_metrics] if isinstance(iou_metrics, str) else list(iou_metrics)
        if not set(self.asked) <= {"mIoU", "mDice", "mFscore"}:
            raise UserError(f"iou_metrics={iou_metrics} may hold mIoU, mDice and mFscore.")
        if format_only and not output_dir:
            raise UserError("The metric's format_only=True needs an output_dir.")
        if not 0 <= ignore_index <= IGNORED:
            raise UserError(f"The metric's ignore_index={ignore_index} must be from 0 to 255.")
        self.ignore_index, self.nan_to_num, self.beta = ignore_index, nan_to_num, beta
        self.output_dir, self.format_only = output_dir, format_only
        self._counts: Any = 0
        self._images = 0
        self._each: list[ImageCounts] = []
        self._worst: list[dict] = []
        self.confusion: Confusion | None = None  # of the last evaluation
        self.scores: dict[str, float] = {}
        self.worst: list[dict] = []

    def _confusion(self, counts: np.ndarray) -> Confusion:
        return Confusion(self.dataset_meta["classes"], counts, self.ignore_index)

    def add(self, labels: np.ndarray, mask: np.ndarray, image: str, label_path: str) -> None:
        """Count one image. `labels` and `mask` are (H, W) classes."""
        check_same_size(f"the prediction for {image}", mask.shape, label_path, labels.shape)
        classes = self.dataset_meta["classes"]
        for name, values in (label_path, labels), (f"The prediction for {image}", mask):
            if values.dtype != np.uint8 and not 0 <= values.min() <= values.max() <= IGNORED:
                raise UserError(f"{name} holds values from {values.min()} to {values.max()}.")
        labels, mask = labels.astype(np.uint8, copy=False), mask.astype(np.uint8, copy=False)
        counts, n = count_pairs(labels, mask), len(classes)
        counts[self.ignore_index] = 0
        for name, stray in (
            (label_path, counts[n:IGNORED].any(1)),
            (f"The prediction for {image}", counts[:, n:].any(0)),
        ):
            if stray.any():
                raise UserError(
                    f"{name} holds the value {n + stray.argmax()}, but the classes run from 0 to "
                    f"{n - 1}. Check that the model and the data set have the same classes."
                )
        own = self._confusion(counts[:n, :n])
        self._counts = self._counts + own.counts
        if own.counts.any():
            self._each.append(ImageCounts.of(image, own.counts))
            small = [shrink(x, _THUMBNAIL, cv2.INTER_NEAREST) for x in (labels, mask)]
            self._worst.append(dict(mIoU=float(np.nanmean(own.iou())), image=image, maps=small))
            self._worst = _lowest(self._worst)

    def process(self, data_batch: Any, data_samples: Sequence[Any]) -> None:
        for sample in data_samples:
            labels, mask = _map_of(sample, "gt_sem_seg"), _map_of(sample, "pred_sem_seg")
            assert mask is not None
            image = sample.get("img_path", "")
            self._images += 1
            if labels is not None and not self.format_only:
                self.add(labels, mask, image, sample.get("seg_map_path", "The label"))
            if self.output_dir:
                path = Path(self.output_dir, f"{Path(image).stem}.png")
                check_replaceable(path, Path(image))
                scheme = Scheme.from_meta(self.dataset_meta)
                scheme.write_mask(path, mask, note=prediction_note(Path(image)))

    def _means(self, confusion: Confusion) -> dict[str, float]:
        by_class = dict(mIoU=confusion.iou(), mAcc=confusion.accuracy())
        if "mDice" in self.asked:
            by_class["mDice"] = confusion.dice()
        if "mFscore" in self.asked:
            precision, recall = confusion.precision(), confusion.accuracy()
            with np.errstate(invalid="ignore"):
                f_score = (
                    (1 + self.beta**2) * precision * recall / (self.beta**2 * precision + recall)
                )
            by_class |= dict(mFscore=f_score, mPrecision=precision, mRecall=recall)
        means = dict(aAcc=confusion.metrics()["aAcc"])
        for name, values in by_class.items():
            if self.nan_to_num is not None:
                values = np.nan_to_num(values, nan=100 * self.nan_to_num)
            known = values[~np.isnan(values)]
            means[name] = float(known.mean()) if len(known) else 0.0
        return means

    def compute_metrics(self, results: list) -> dict:
        counts: Any = sum(counts for counts, _, _ in results)
        self.confusion = self._confusion(counts) if np.any(counts) else None
        if self.confusion:
            self.confusion.images = [image for _, _, each in results for image in each]
        self.worst = _lowest([entry for _, worst, _ in results for entry in worst])
        return self._means(self.confusion) if self.confusion else {}

    def evaluate(self, size: int) -> dict:
        """The scores in percent over all ranks, for a data set of `size` images."""
        if (seen := sum(all_gather_object(self._images))) > size:
            raise UserError(
                f"The ranks scored {seen} images, but there are {size}. Use ScoringLoop, or give "
                "the sampler round_up=False."
            )
        results = all_gather_object((self._counts, self._worst, self._each))
        self._counts, self._images, self._worst, self._each = 0, 0, [], []
        self.scores = self.compute_metrics(results)
        return {self.key_of(name): value for name, value in self.scores.items()}

    def key_of(self, name: str) -> str:
        """A score's name among the evaluator's results."""
        return f"{self.prefix}/{name}" if self.prefix else name

    def result_keys(self) -> list[str]:
        """The names that `evaluate` will give, known before any image is scored."""
        perfect = Confusion("ab", np.eye(2, dtype=int))
        return [self.key_of(name) for name in self._means(perfect)]

    def summary(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """The content of `metrics.json`, given what all of the evaluator's metrics last found."""
        assert self.confusion
        numbers = {
            k: float(v) for k, v in metrics.items() if isinstance(v, Real) and math.isfinite(v)
        }
        return self.confusion.metrics() | numbers | self.scores

    def worst_pictures(self) -> list[dict]:
        """The last evaluation's worst images, as the report shows them."""
        scheme = Scheme.from_meta(self.dataset_meta)
        entries = []
        for entry in self.worst:
            path, maps = Path(entry["image"]), entry["maps"]
            photo = photo_of(path, scheme.image_format, maps[0].shape)
            shown = [photo, *(overlaid(photo, classes, scheme) for classes in maps)]
            shown.append(errors_shown(photo, maps[0], maps[1], scheme))
            pictures = [data_url(picture, "jpeg") for picture in shown]
            entries.append(dict(name=path.name, mIoU=entry["mIoU"], pictures=pictures))
        return entries


def _lowest(entries: list[dict]) -> list[dict]:
    return sorted(entries, key=lambda entry: (entry["mIoU"], entry["image"]))[:_WORST_KEPT]
