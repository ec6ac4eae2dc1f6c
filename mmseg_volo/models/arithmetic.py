"""The stitcher's arithmetic in PyTorch, on the model's own device."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from mmengine.structures import PixelData
from torch import Tensor

from mmseg_volo.ops.argmax import best_class, upsampled_argmax
from mmseg_volo.ops.backend import at_least_float32, needs_grad, uses_triton
from mmseg_volo.ops.linear import product
from mmseg_volo.ops.resample import AxisMap
from mmseg_volo_lite.predict.arithmetic import FEW_CLASSES, Arithmetic
from mmseg_volo_lite.predict.stitching import ScoreField, decided
from mmseg_volo_lite.predict.windows import Axis, axis_matrix


@lru_cache(maxsize=16)
def _column_map(columns: Axis, width: int) -> AxisMap:
    return AxisMap(axis_matrix(columns, width // len(columns.starts)))


class TorchArithmetic(Arithmetic):
    """`Arithmetic` on tensors, with batches and bands sized for `device`."""

    def __init__(self, device: torch.device) -> None:
        if device.type != "cpu":  # a GPU wants more at once, and has no cache to fit
            self.batch_pixels, self.band_elements = 2**22, 2**27
            self.prunes = False  # it would have to stop and report

    def join(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(parts), axis)

    def mix_rows(self, weights: np.ndarray, scores: Tensor) -> Tensor:
        scores = at_least_float32(scores)
        with torch.autocast(scores.device.type, enabled=False):
            mixed = torch.as_tensor(weights).to(scores) @ scores.flatten(1)
        return mixed.view(-1, *scores.shape[1:])

    def widen(self, scores: Tensor, columns: Axis) -> Tensor:
        return _column_map(columns, scores.shape[1])(scores, 1)

    def in_float32(self, scores: Tensor) -> Tensor:
        return at_least_float32(scores)

    def weigh_masks(self, logits: Tensor, classes: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            if needs_grad(logits, classes):
                return logits.sigmoid() @ classes
            return product(logits.sigmoid_().flatten(0, 1), classes).unflatten(0, logits.shape[:2])

    def best_class(self, scores: Tensor) -> Tensor:
        return best_class(scores)

    def widened_best_class(self, scores: Tensor, columns: Axis) -> Tensor:
        if scores.is_cpu and scores.shape[2] <= FEW_CLASSES and not uses_triton(scores):
            best = Arithmetic().widened_best_class(self.to_numpy(scores), columns)
            return torch.from_numpy(best).long()
        return upsampled_argmax(scores, _column_map(columns, scores.shape[1]))

    def softmax(self, scores: Tensor) -> Tensor:
        return scores.softmax(2)

    def total(self, scores: Tensor) -> Tensor:
        return scores.detach().sum(dtype=torch.float32)

    def from_numpy(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return array.numpy(force=True)


def full_logits(field: ScoreField) -> Tensor:
    """(classes, H, W): all of a field's scores at once, at the image's own size."""
    tops = range(0, field.shape[0], field.band_height)
    return torch.cat([field.band(top, top + field.band_height).permute(2, 0, 1) for top in tops], 1)


def most_likely(fields: Sequence[ScoreField], device: torch.device) -> Tensor:
    """(1, H, W) int64: each pixel's best class, over the views of one image."""
    # One buffer: small results kept between large temporaries would fragment the heap.
    mask = torch.empty(fields[0].shape, dtype=torch.int64, device=device)
    top = 0
    for band in decided(fields):
        mask[top : top + len(band.mask)] = band.mask
        top += len(band.mask)
    return mask[None]


class LazyLogits(PixelData):
    """`seg_logits` whose `data` is built when first read: it is 200 MB for one ADE20K image."""

    def __init__(self, field: ScoreField | None = None, **content: Any) -> None:
        super().__init__(**content)
        if field:
            object.__setattr__(self, "_field", field)  # `PixelData` takes only tensors
            self._data_fields.add("data")

    @property
    def field(self) -> ScoreField | None:
        """None once `data` has been read, and perhaps changed."""
        return None if "data" in vars(self) else vars(self).get("_field")

    def __getattr__(self, name: str) -> Any:
        if name != "data" or "_field" not in vars(self):
            raise AttributeError(name)
        data = full_logits(self._field)
        object.__setattr__(self, "data", data)
        object.__delattr__(self, "_field")
        return data
