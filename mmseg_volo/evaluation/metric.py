"""The confusion matrix as an MMEngine metric, over any number of ranks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine.dist import all_gather_object
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from mmseg_volo.data.images import read_image, viewable
from mmseg_volo.data.pairing import check_same_size
from mmseg_volo.data.scheme import IGNORED, Scheme
from mmseg_volo.errors import UserError
from mmseg_volo.evaluation.confusion import Confusion, count_pairs
from mmseg_volo.evaluation.pictures import data_url, shrink

_WORST_KEPT = 8
_THUMBNAIL = 360


@METRICS.register_module()
class ExactIoUMetric(BaseMetric):
    """mIoU, mAcc and aAcc from integer counts. It also remembers the worst images.

    Each image must reach exactly one rank, as it does under `ScoringLoop`.
    """

    default_prefix = "iou"  # or MMEngine warns; the names stay bare, as the stock metric's are

    def __init__(self) -> None:
        super().__init__()
        self._counts: Any = 0
        self._worst: list[dict] = []
        self.confusion: Confusion | None = None  # of the last evaluation
        self.worst: list[dict] = []

    def add(self, labels: np.ndarray, mask: np.ndarray, image: str, label_path: str) -> None:
        """Count one image. `labels` and `mask` are (H, W) classes."""
        check_same_size(f"the prediction for {image}", mask.shape, label_path, labels.shape)
        classes = self.dataset_meta["classes"]
        for name, values in (label_path, labels), (f"The prediction for {image}", mask):
            if values.dtype != np.uint8 and not 0 <= values.min() <= values.max() <= IGNORED:
                raise UserError(f"{name} holds values from {values.min()} to {values.max()}.")
        labels, mask = labels.astype(np.uint8, copy=False), mask.astype(np.uint8, copy=False)
        counts, n = count_pairs(labels, mask), len(classes)
        for name, stray in (
            (label_path, counts[n:IGNORED].any(1)),
            (f"The prediction for {image}", counts[:, n:].any(0)),
        ):
            if stray.any():
                raise UserError(
                    f"{name} holds the value {n + stray.argmax()}, but the classes run from 0 to "
                    f"{n - 1}. Check that the model and the data set have the same classes."
                )
        own = Confusion(classes, counts[:n, :n])
        self._counts = self._counts + own.counts
        if own.counts.any():
            small = [shrink(x, _THUMBNAIL, cv2.INTER_NEAREST) for x in (labels, mask)]
            self._worst.append(dict(mIoU=float(np.nanmean(own.iou())), image=image, maps=small))
            self._worst = _lowest(self._worst)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            labels, mask = (
                sample[key]["data"][0].cpu().numpy() for key in ("gt_sem_seg", "pred_sem_seg")
            )
            self.add(
                labels, mask, sample.get("img_path", ""), sample.get("seg_map_path", "The label")
            )

    def compute_metrics(self, results: list) -> dict:
        counts: Any = sum(counts for counts, _ in results)
        self.confusion = Confusion(self.dataset_meta["classes"], counts) if np.any(counts) else None
        self.worst = _lowest([entry for _, worst in results for entry in worst])
        return self.confusion.metrics() if self.confusion else {}

    def evaluate(self, size: int) -> dict:
        results = all_gather_object((self._counts, self._worst))
        self._counts, self._worst = 0, []
        return self.compute_metrics(results)

    def worst_pictures(self) -> list[dict]:
        """The last evaluation's worst images, as the report shows them."""
        scheme = Scheme.from_meta(self.dataset_meta)
        entries = []
        for entry in self.worst:
            pictures = [data_url(scheme.paint(classes), "png") for classes in entry["maps"]]
            image = read_image(Path(entry["image"]), scheme.image_format)
            photo = data_url(shrink(viewable(image, scheme.image_format), _THUMBNAIL), "jpeg")
            name = Path(entry["image"]).name
            entries.append(dict(name=name, mIoU=entry["mIoU"], pictures=[photo, *pictures]))
        return entries


def _lowest(entries: list[dict]) -> list[dict]:
    return sorted(entries, key=lambda entry: (entry["mIoU"], entry["image"]))[:_WORST_KEPT]
