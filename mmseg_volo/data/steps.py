"""Strict readers and a fast packer, which stand in for the stock steps of a pipeline."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv import transforms as mmcv_steps
from mmcv.transforms import BaseTransform, LoadImageFromFile
from mmseg.datasets.transforms import LoadAnnotations, PackSegInputs, PhotoMetricDistortion
from mmseg.registry import TRANSFORMS

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.pictures import read_image
from mmseg_volo_lite.images.reading import ImageFormat
from mmseg_volo_lite.labels.pairing import check_same_size
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme


class ReadImage(BaseTransform):
    """Takes the place of `LoadImageFromFile`."""

    def __init__(self, image_format: ImageFormat, to_float32: bool = False) -> None:
        self.image_format, self.to_float32 = image_format, to_float32

    def transform(self, results: dict) -> dict:
        source = results["img"] if "img" in results else Path(results["img_path"])
        image = read_image(source, self.image_format)
        if self.to_float32:
            image = image.astype(np.float32, copy=False)
        size, is_deep = image.shape[:2], self.image_format.dtype != "uint8"
        return results | dict(img=image, img_shape=size, ori_shape=size, is_deep=is_deep)


def with_ignored(scheme: Scheme, numbers: Collection[int]) -> Scheme:
    """The scheme in which those of these numbers that lie past the classes mean "ignore"."""
    first = int(scheme.values[0] == 1)  # `reduce_zero_label` shifts them too
    spare = {number + first for number in numbers if len(scheme.classes) <= number < IGNORED}
    return replace(scheme, ignored=tuple(sorted({*scheme.ignored, *spare} - set(scheme.values))))


class ReadLabels(BaseTransform):
    """Takes the place of `LoadAnnotations`, and passes over images that have no label file.

    Args:
        scheme: all the classes that the files can hold.
        label_map: each class's new number, where a config selects classes by name.
    """

    def __init__(self, scheme: Scheme, label_map: Mapping[int, int] | None = None) -> None:
        self.scheme, self.label_map = scheme, dict(label_map or {})

    def ignore(self, others: Collection[int], ignore_index: int) -> None:
        """Also take these numbers past the classes for "ignore", and mark all such pixels so."""
        self.scheme = with_ignored(self.scheme, others)
        if ignore_index != IGNORED:
            dropped = [old for old, new in self.label_map.items() if new == IGNORED]
            self.label_map |= dict.fromkeys([*dropped, IGNORED], ignore_index)

    def read(self, path: Path) -> np.ndarray:
        """(H, W) uint8 classes."""
        labels = self.scheme.read_labels(path)
        if not self.label_map:
            return labels
        table = np.arange(256)
        table[list(self.label_map)] = list(self.label_map.values())
        return cv2.LUT(labels, table.astype(np.uint8))

    def transform(self, results: dict) -> dict:
        if not (path := results.get("seg_map_path")):
            return results
        labels = self.read(Path(path))
        check_same_size(results["img_path"], results["ori_shape"], path, labels.shape)
        return results | dict(gt_seg_map=labels, seg_fields=[*results["seg_fields"], "gt_seg_map"])


class PackPlanes(PackSegInputs):
    """Takes the place of `PackSegInputs`, whose transposition is far slower than OpenCV's."""

    def transform(self, results: dict) -> dict:
        image = results.get("img")
        if image is not None and image.dtype == np.uint8 and image.shape[2:] == (3,):
            results = results | dict(img=np.stack(cv2.split(image)).transpose(1, 2, 0))
        return super().transform(results)


def reads_labels(step: Mapping[str, Any]) -> bool:
    """Whether this step of a pipeline's config loads the label file."""
    name = step["type"]
    kind = TRANSFORMS.get(name) if isinstance(name, str) else name
    is_subclass = isinstance(kind, type) and issubclass(kind, mmcv_steps.LoadAnnotations)
    return is_subclass or any(word in str(name) for word in ("Annotation", "LoadLabel", "LoadMask"))


def _step_lists(step: Any) -> Iterator[list]:
    """A pipeline's list of steps, and those inside steps such as `TestTimeAug`."""
    steps = step if isinstance(step, list) else getattr(step, "transforms", None)
    inner = [*getattr(step, "subroutines", [])]
    if isinstance(steps, list):
        yield steps
        inner += steps
    for each in inner:
        yield from _step_lists(each)


def all_steps(pipeline: Any) -> list[Any]:
    """A built pipeline's steps, with those inside other steps."""
    return [step for steps in _step_lists(pipeline) for step in steps]


def _is_plain_loader(step: Any) -> bool:
    """With any other arguments, the stock loader is the one that obeys them."""
    return (
        type(step) is LoadImageFromFile
        and (step.color_type, step.imdecode_backend) == ("color", "cv2")
        and not (step.ignore_empty or step.backend_args or step.file_client_args)
    )


def use_our_steps(pipeline: Any, scheme: Scheme, label_map: Mapping | None = None) -> None:
    """Configs name the stock readers and packer, because the stock APIs look for those names."""
    for steps in _step_lists(pipeline):
        for place, step in enumerate(steps):
            if _is_plain_loader(step):
                steps[place] = ReadImage(scheme.image_format, step.to_float32)
            elif type(step) is LoadAnnotations and not step.backend_args:
                if step.reduce_zero_label not in (None, scheme.values[0] == 1):
                    raise UserError(
                        f"LoadAnnotations has reduce_zero_label={step.reduce_zero_label}, but the "
                        "data set does not. Set it on the data set alone."
                    )
                steps[place] = ReadLabels(scheme, label_map)
            elif type(step) is PackSegInputs:
                steps[place] = PackPlanes(step.meta_keys)
            elif type(step) is PhotoMetricDistortion and not scheme.image_format.is_photo:
                raise UserError(
                    f"PhotoMetricDistortion is for 8-bit colour, and would ruin images with "
                    f"{scheme.image_format}. Remove it from the pipeline."
                )
