"""From a predicted mask to shapes that a person can edit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mmseg_volo_lite.labels.formats.drawing import draw_polygon
from mmseg_volo_lite.labels.masks import Colour
from mmseg_volo_lite.labels.numbering import is_background
from mmseg_volo_lite.labels.predicted import read_classes
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme, count_values

_TOLERANCES = (4, 2, 1.2, 0.8, 0)  # pixels by which an outline may be simplified
_MOST_CHANGE = 0.008  # of a patch's pixels
_MOST_CHANGE_TO_BACKGROUND = 0.015  # of its pixels, by all patches together


def drawn_classes(scheme: Scheme) -> dict[int, tuple[str, Colour]]:
    """Those that get shapes. What lies under no shape is read back as the background."""
    described = enumerate(zip(scheme.classes, scheme.palette))
    return {n: own for n, own in described if not is_background(own[0]) and (n, own[0]) != (0, "0")}


class Patch(NamedTuple):
    """Connected pixels of one class."""

    number: int
    corner: np.ndarray  # (x, y) of `pixels` in the image
    pixels: np.ndarray  # (h, w) bool
    slack: float  # how many pixels a simpler outline may get wrong


@dataclass(frozen=True)
class Prediction:
    """One image's mask file, to be written in an annotation format."""

    image: Path
    name: str  # of its outputs, without a suffix
    mask: Path
    scheme: Scheme

    @property
    def image_name(self) -> str:
        """With as many folders as it takes to tell it from the other images."""
        return "/".join(self.image.absolute().parts[-len(Path(self.name).parts) :])

    def traced(self) -> tuple[tuple[int, ...], Iterator[Patch]]:
        """The mask's size and its patches: the largest first, so that none hides a small one."""
        mask, found = read_classes(self.mask, self.scheme), []
        counts = count_values(mask)
        numbers = list(filter(counts.item, drawn_classes(self.scheme)))
        drawn = max(counts[numbers].sum(), 1)
        # What an outline cuts off becomes background, of which there may be little.
        background = (counts[:IGNORED].sum() - drawn) or drawn
        change = min(_MOST_CHANGE, _MOST_CHANGE_TO_BACKGROUND * background / drawn)
        for number in numbers:
            _, owners, boxes, _ = cv2.connectedComponentsWithStats((mask == number).view(np.uint8))
            for owner, (x, y, width, height, area) in enumerate(boxes[1:].tolist(), 1):
                pixels = owners[y : y + height, x : x + width] == owner
                found.append((area, Patch(number, np.array([x, y]), pixels, change * area)))
        return mask.shape, (patch for _, patch in sorted(found, key=lambda both: -both[0]))


def rings_of(pixels: np.ndarray) -> list[np.ndarray]:
    """A patch's outline, then those of its holes, as (N, 2) places of its own border pixels."""
    rings, nesting = cv2.findContours(
        pixels.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
    )
    is_hole = nesting[0, :, 3] >= 0
    return [rings[place][:, 0] for place in np.argsort(is_hole, kind="stable")]


def simplest(
    ring: np.ndarray, patch: Patch, drawn: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray | None:
    """The ring in the image's coordinates, with as few points as still give the patch, if any do.

    Args:
        drawn: the pixels that a tool would fill for a polygon, in an array like the patch's.
    """
    for tolerance in _TOLERANCES if patch.slack >= 1 else [0]:
        points = cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0] if tolerance else ring
        if len(points) > 2 and np.count_nonzero(drawn(points) != patch.pixels) <= patch.slack:
            return points + patch.corner
    return None


def corner_polygon(patch: Patch) -> np.ndarray | None:
    """For tools that draw as pycocotools does. None if the patch has a hole."""
    outline, *holes = rings_of(patch.pixels.repeat(2, 0).repeat(2, 1))
    corners = (outline + 1) // 2  # each of a pixel's quarters stands for its corner
    corners = corners[(corners != np.roll(corners, 1, 0)).any(1)]

    def drawn(points: np.ndarray) -> np.ndarray:
        draw_polygon(canvas := np.zeros(patch.pixels.shape, np.uint8), points, 1)
        return canvas.view(bool)

    return None if holes else simplest(corners, patch, drawn)
