"""The quickstart's augmentation: one warp and one look-up for each crop."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS

from mmseg_volo_lite.images.resizing import by_four_bands, scaled, shrink_factor, smoothly_resized
from mmseg_volo_lite.labels.scheme import IGNORED, count_values

_SPOTS = 256  # of each class in an image


def _spots(labels: np.ndarray) -> list[np.ndarray]:
    """For each class, the flat places of some of its pixels, evenly spread."""
    spots = []
    for number in np.flatnonzero(count_values(labels)[:IGNORED]):
        places = np.flatnonzero(labels == number)
        spots.append(places[:: max(len(places) // _SPOTS, 1)].copy())
    return spots


@TRANSFORMS.register_module()
class RandomView(BaseTransform):
    """A crop of the image as `ShrinkToFit(scale, ratio=ratio)` would show it, zoomed and turned.

    Args:
        zoom: it is up to this many times larger or smaller.
        focus_prob: the share of crops that lie on one of the image's classes, each as likely.
        mirror: half of the crops are mirrored.
        turn: half of the crops are turned by right angles, and the others by any angle.
    """

    ignore_index = IGNORED  # the label of what lies outside the image; a run sets its head's

    def __init__(
        self,
        scale: Sequence[int],
        crop_size: Sequence[int] | int,
        ratio: float = 1.0,
        zoom: float = 1.0,
        focus_prob: float = 0.0,
        mirror: bool = False,
        turn: bool = False,
    ) -> None:
        self.scale, self.ratio, self.zoom = np.broadcast_to(scale, 2).tolist(), ratio, zoom
        self.crop_size = np.broadcast_to(crop_size, 2)
        self.focus_prob, self.mirror, self.turn = focus_prob, mirror, turn

    def get_ready(self, results: dict) -> dict:
        """The work that is the same for every crop of an image. A data set may keep the result."""
        image, labels = results["img"], results["gt_seg_map"]
        factor = self.ratio * shrink_factor(labels.shape, self.scale, 0)
        if (largest := factor * self.zoom) < 1:
            size = scaled(labels.shape, largest)
            image = smoothly_resized(image, size)
            labels = cv2.resize(labels, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            factor /= largest
        ready = dict(img=np.ascontiguousarray(image), gt_seg_map=labels)
        return results | ready | dict(view_factor=factor, view_spots=_spots(labels))

    def _draw_centre(self, results: dict, reach: np.ndarray) -> np.ndarray:
        """(row, column), such that an upright crop stays inside the image where it can."""
        size, spots = np.array(results["gt_seg_map"].shape), results["view_spots"]
        if spots and np.random.random_sample() < self.focus_prob:
            places = spots[np.random.randint(len(spots))]
            spot = divmod(places[np.random.randint(len(places))], size[1])
            centre = spot + np.random.uniform(-0.7, 0.7, 2) * reach
        else:
            centre = np.random.random_sample(2) * size
        margin = np.minimum(reach, size / 2)
        return centre.clip(margin, size - margin)

    def _draw_turn(self) -> np.ndarray:
        """(2, 2): a rotation, perhaps mirrored."""
        quarters = np.random.uniform(0, 4) if self.turn else 0
        angle = np.pi / 2 * (np.floor(quarters) if np.random.randint(2) else quarters)
        sign = -1 if self.mirror and np.random.randint(2) else 1
        cos, sin = np.cos(angle), np.sin(angle)
        return np.array([[sign * cos, -sin], [sign * sin, cos]])

    def transform(self, results: dict) -> dict:
        results = dict(results if "view_spots" in results else self.get_ready(results))
        step = 1 / (results.pop("view_factor") * self.zoom ** np.random.uniform(-1, 1))
        centre = self._draw_centre(results, self.crop_size * step / 2)
        del results["view_spots"]
        # OpenCV takes columns first, and puts a pixel's centre at whole numbers.
        axes, size = step * self._draw_turn(), self.crop_size[::-1]
        to_source = np.column_stack([axes, centre[::-1] - 0.5 - axes @ (size - 1) / 2])

        def warp(pixels: np.ndarray, how: int, **border: Any) -> np.ndarray:
            flags = how | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(pixels, to_source, size.tolist(), flags=flags, **border)

        crop = by_four_bands(
            lambda part: warp(part, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT), results["img"]
        )
        labels = warp(results["gt_seg_map"], cv2.INTER_NEAREST, borderValue=self.ignore_index)
        return results | dict(img=crop, gt_seg_map=labels, img_shape=labels.shape)


@TRANSFORMS.register_module()
class RandomLighting(BaseTransform):
    """Changes gamma, gain and black level by up to `strength`, and the tint by a quarter of it.

    Images of more than 8 bits pass unchanged: their values are often measurements.
    """

    _LEVELS = np.arange(256)[:, None] / 255

    def __init__(self, strength: float = 0.25) -> None:
        self.strength = strength

    def transform(self, results: dict) -> dict:
        image = results["img"]
        if results.get("is_deep", image.dtype != np.uint8) or not self.strength:
            return results
        gamma, gain, black, *tint = np.random.uniform(-1, 1, 3 + image.shape[2]) * self.strength
        levels = self._LEVELS ** np.exp(gamma) * np.exp(gain + np.array(tint) / 4) + black / 4
        table = np.rint(255 * levels.clip(0, 1)).astype(np.uint8)
        lit = cv2.LUT(image.astype(np.uint8, copy=False), table[None])
        return results | dict(img=np.atleast_3d(lit))
