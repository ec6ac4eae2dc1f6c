"""The stock augmentations with less work, and the views of a test."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform, Compose
from mmengine.registry import TRANSFORMS
from mmseg.datasets.transforms import PhotoMetricDistortion

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.resizing import (
    by_four_bands,
    fit_factor,
    halved_towards,
    scaled,
    shrink_factor,
    smoothly_resized,
)
from mmseg_volo_lite.labels.scheme import IGNORED, count_values
from mmseg_volo_lite.predict.spec import ResizeRule


@TRANSFORMS.register_module("ShrinkToFit")
class ResizeIntoRange(BaseTransform):
    """Shrink an image to fit `scale`, or enlarge it to `min_side`, then scale it by `ratio`."""

    def __init__(self, scale: Sequence[int] | int, min_side: int = 0, ratio: float = 1.0) -> None:
        self.rule = ResizeRule("shrink", tuple(np.broadcast_to(scale, 2).tolist()), min_side, ratio)

    def transform(self, results: dict) -> dict:
        old = results["img"].shape[:2]
        size = scaled(old, self.rule.factors(old))
        return results | dict(img=smoothly_resized(results["img"], size), img_shape=size)


@TRANSFORMS.register_module()
class RandomScaleCrop(BaseTransform):
    """`RandomResize(keep_ratio=True)`, `RandomCrop` and `RandomFlip`, resizing only the crop.

    It draws the same random numbers in the same order. With `enlarge=False`, the size that
    `ratio_range` multiplies is the one that `ShrinkToFit` gives. A share `focus_prob` of the crops
    is placed on one of the image's classes, each as likely, so that small objects are seen often.

    With `short_sides` in place of `ratio_range`, the first step is `RandomChoiceResize` over
    `ResizeShortestEdge`, and `scale` only limits the long side.
    """

    def __init__(
        self,
        scale: Sequence[int],
        ratio_range: Sequence[float] | None = None,
        crop_size: Sequence[int] = (512, 512),
        cat_max_ratio: float = 1.0,
        flip_prob: float = 0.0,
        enlarge: bool = True,
        min_side: int = 0,
        focus_prob: float = 0.0,
        short_sides: Sequence[int] | None = None,
    ) -> None:
        if bool(ratio_range) == bool(short_sides):
            raise UserError("RandomScaleCrop takes ratio_range or short_sides. Set one to None.")
        self.scale, self.ratio_range, self.short_sides = scale, ratio_range or (), short_sides
        self.crop_size = np.broadcast_to(crop_size, 2)
        self.cat_max_ratio, self.flip_prob, self.enlarge = cat_max_ratio, flip_prob, enlarge
        self.min_side, self.focus_prob = min_side, focus_prob

    def _draw_size(self, old: Sequence[int]) -> tuple[int, ...]:
        if self.short_sides:
            side = self.short_sides[np.random.randint(len(self.short_sides))]
            bounds = scaled(old, min(side / min(old), max(self.scale) / max(old)))
            return scaled(old, fit_factor(old, bounds))  # the stock steps round twice
        low, high = self.ratio_range
        ratio = np.random.random_sample() * (high - low) + low
        if self.enlarge:
            return scaled(old, fit_factor(old, [int(side * ratio) for side in self.scale]))
        return scaled(old, shrink_factor(old, self.scale, self.min_side) * ratio)

    def _is_varied(self, labels: np.ndarray) -> bool:
        counts = count_values(labels)[:IGNORED]
        return bool(
            np.count_nonzero(counts) > 1 and counts.max() / counts.sum() < self.cat_max_ratio
        )

    def _draw_focus(self, labels: np.ndarray) -> list[float]:
        """A pixel's place as fractions of the sides, or nothing for a crop placed anywhere."""
        if not self.focus_prob or np.random.random_sample() >= self.focus_prob:
            return []
        step = max(min(labels.shape) // 512, 1)
        coarse = labels[::step, ::step]
        present = np.flatnonzero(count_values(coarse)[:IGNORED])
        if not len(present):
            return []
        chosen_class = np.random.choice(present)
        pixel = np.random.choice(np.flatnonzero(coarse == chosen_class))
        return np.divide(np.unravel_index(pixel, coarse.shape), coarse.shape).tolist()

    def _draw_crop(self, labels: np.ndarray, size: Sequence[int]) -> tuple[list[int], np.ndarray]:
        """A crop's (top, left) in the image resized to `size`, and the crop's (h, w) labels."""
        corner, focus = [], self._draw_focus(labels)
        for axis, (new, crop) in enumerate(zip(size, self.crop_size)):
            last = max(new - crop, 0)
            if focus:
                start = focus[axis] * new - np.random.uniform(0.15, 0.85) * crop
                corner.append(int(np.clip(start, 0, last)))
            else:
                corner.append(np.random.randint(last + 1))
            places = np.arange(corner[-1], corner[-1] + min(crop, new))
            # The stock resize samples labels at each pixel's corner. Where we need not match it,
            # they are sampled at its centre, as the image is.
            offset = 0.0 if self.enlarge else 0.5
            nearest = (places + offset) * (1 / (new / len(labels)))  # rounds as OpenCV does
            # Take rows and transpose, for each axis in turn: NumPy is slow at taking columns.
            labels = cv2.transpose(labels.take(nearest.astype(int), 0, mode="clip"))
        return corner, labels

    def transform(self, results: dict) -> dict:
        image = results["img"]
        size = self._draw_size(image.shape[:2])
        corner, labels = self._draw_crop(results["gt_seg_map"], size)
        for _ in range(10 if self.cat_max_ratio < 1 else 0):
            if self._is_varied(labels):
                break
            corner, labels = self._draw_crop(results["gt_seg_map"], size)
        flip = np.random.random_sample() < self.flip_prob
        if not self.enlarge:
            image = halved_towards(image, size)
        down, across = np.divide(image.shape[:2], size)
        top, left = corner
        if flip:  # the crop is read backwards, from its right edge
            left += labels.shape[1] - 1
        to_source = np.array(
            [
                [-across if flip else across, 0, (left + 0.5) * across - 0.5],
                [0, down, (top + 0.5) * down - 0.5],
            ]
        )
        how: dict[str, Any] = dict(
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, borderMode=cv2.BORDER_REPLICATE
        )
        crop = by_four_bands(
            lambda part: cv2.warpAffine(part, to_source, labels.shape[::-1], **how), image
        )
        labels = cv2.flip(labels, 1) if flip else labels
        return results | dict(img=crop, gt_seg_map=labels, img_shape=labels.shape)


@TRANSFORMS.register_module()
class FastPhotoMetricDistortion(PhotoMetricDistortion):
    """The stock distortion through look-up tables. It passes over all but 8-bit colour."""

    _LEVELS = np.arange(256, dtype=np.uint8)

    def convert(self, img: np.ndarray, alpha: float = 1, beta: float = 0) -> np.ndarray:
        return cv2.LUT(img, super().convert(self._LEVELS, alpha, beta))

    def _in_hsv(self, image: np.ndarray, channel: int, table: np.ndarray) -> np.ndarray:
        hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
        cv2.insertChannel(cv2.LUT(cv2.extractChannel(hsv, channel), table), hsv, channel)
        return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, hsv)

    def saturation(self, img: np.ndarray) -> np.ndarray:
        if not np.random.randint(2):
            return img
        alpha = np.random.uniform(self.saturation_lower, self.saturation_upper)
        return self._in_hsv(img, 1, super().convert(self._LEVELS, alpha))

    def hue(self, img: np.ndarray) -> np.ndarray:
        if not np.random.randint(2):
            return img
        turned = (np.arange(256) + np.random.randint(-self.hue_delta, self.hue_delta)) % 180
        return self._in_hsv(img, 0, turned.astype(np.uint8))

    def transform(self, results: dict) -> dict:
        image = results["img"]
        if image.shape[2:] != (3,) or results.get("is_deep", image.dtype != np.uint8):
            return results
        # `to_float32=True` leaves 8-bit values, and the stock step rounds them too.
        return super().transform(results | dict(img=image.astype(np.uint8, copy=False)))


@TRANSFORMS.register_module()
class MultiScaleViews(BaseTransform):
    """The papers' test-time views: the test size times each ratio, plain and flipped.

    `resize` is the test pipeline's own step, and `pack` are the steps after it. The result is laid
    out like `TestTimeAug`'s. The labels, if any, go with the first view.
    """

    def __init__(self, resize: dict, ratios: Sequence[float], pack: dict | list[dict]) -> None:
        self.transforms = [Compose(pack)]
        self.resizes = []
        for ratio in ratios:
            step = deepcopy(resize)
            if step["type"] == "ShrinkToFit":
                step["ratio"] = step.get("ratio", 1) * ratio
            elif step.get("scale") is None:
                step["scale_factor"] = tuple(np.broadcast_to(step["scale_factor"], 2) * ratio)
            else:
                step["scale"] = tuple(
                    int(side * ratio) for side in np.broadcast_to(step["scale"], 2)
                )
            self.resizes.append(Compose([step]))

    def transform(self, results: dict) -> dict:
        labels = {"gt_seg_map": results.pop("gt_seg_map")} if "gt_seg_map" in results else {}
        (pack,) = self.transforms
        views = []
        for resize in self.resizes:
            view = resize(results | dict(seg_fields=[]))
            mirrored = np.ascontiguousarray(view["img"][:, ::-1])
            flipped = dict(img=mirrored, flip=True, flip_direction="horizontal")
            views += [pack(view | labels), pack(view | flipped)]
            labels = {}
        return {key: [view[key] for view in views] for key in views[0]}
