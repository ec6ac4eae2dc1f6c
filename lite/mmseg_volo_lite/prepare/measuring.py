"""The sizes of a data set's images and the shapes of its classes, from which a run is planned."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from mmseg_volo_lite.labels.scheme import count_values
from mmseg_volo_lite.parallel import all_of

_SPREAD = 24  # images that are measured whatever they show
_EXAMPLES = 8  # of each class, if there are so many
_MOST_COUNTED = 1000
_ENOUGH_FOR_EXTENTS = 1024  # pixels along a side


@dataclass(frozen=True)
class ClassShape:
    """Lengths are in the pixels of a typical image."""

    share: float  # of all labelled pixels
    thickness: float  # twice its area over its outline: the width of a line
    extent: float  # the length of the patch that a typical pixel lies in
    below: float  # from -1 if it always keeps above an image's middle, to 1 if below
    right: float  # likewise


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    """What the training images are like. Sizes are (height, width)."""

    images: int
    typical: tuple[int, int]
    same_view: bool  # whether a larger image shows larger objects, and not more of them
    classes: dict[str, ClassShape]  # those that occur

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        """The reverse of `to_meta`."""
        classes = {name: ClassShape(**shape) for name, shape in stored["classes"].items()}
        return cls(**{**stored, "typical": tuple(stored["typical"]), "classes": classes})

    def to_meta(self) -> dict[str, Any]:
        """In plain types, for `dataset.json`."""
        return asdict(self)


class Tally(NamedTuple):
    """What is cheap to know of every label map."""

    size: tuple[int, ...]
    pixels: np.ndarray  # (256,) of each class

    @classmethod
    def of(cls, labels: np.ndarray) -> Self:
        return cls(labels.shape, count_values(labels))


class _Sighting(NamedTuple):
    """One class in one image."""

    side: int  # the image's longer one
    area: int
    thickness: float
    extent: float
    below: float  # its centre, from -0.5 at the top to 0.5 at the bottom
    right: float


def _outlines(labels: np.ndarray) -> np.ndarray:
    """(256,): the length of each class's border with the others."""
    edges = np.zeros(256)
    for one, other in (labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1]):
        differ = one != other
        edges += np.bincount(one[differ], minlength=256) + np.bincount(other[differ], minlength=256)
    return edges * np.pi / 4  # steps along the grid are longer than the curve that they follow


def _sightings(labels: np.ndarray, classes: int) -> dict[int, _Sighting]:
    areas, outlines, found = count_values(labels), _outlines(labels), {}
    step = max(max(labels.shape) // _ENOUGH_FOR_EXTENTS, 1)
    coarse = np.ascontiguousarray(labels[::step, ::step])
    for number in np.flatnonzero(areas[:classes]).tolist():
        thickness = min(2 * areas[number] / max(outlines[number], 1), min(labels.shape))
        _, _, boxes, centres = cv2.connectedComponentsWithStats((coarse == number).view(np.uint8))
        patches = boxes[1:, cv2.CC_STAT_AREA]  # the first is all that is not of this class
        extent, (right, below) = thickness, (0.0, 0.0)
        if len(patches):
            lengths = boxes[1:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(1)
            extent = step * _weighted_median(lengths, patches)
            right, below = (np.average(centres[1:], 0, patches) + 0.5) / coarse.shape[::-1] - 0.5
        found[number] = _Sighting(max(labels.shape), areas[number], thickness, extent, below, right)
    return found


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values, kind="stable")
    reached = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(reached, reached[-1] / 2)])


def evenly_spread(count: int, most: int) -> list[int]:
    """No more than `most` of the numbers below `count`."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int)).tolist()


def _worth_measuring(tallies: Mapping[int, Tally], classes: int) -> list[int]:
    """Images from all over the set, and enough of those that show each rare class."""
    numbers = np.array(list(tallies))
    shows = np.array([tally.pixels[:classes] > 0 for tally in tallies.values()])
    chosen = np.zeros(len(numbers), bool)
    chosen[evenly_spread(len(numbers), _SPREAD)] = True
    for showing in shows.T:
        others = np.flatnonzero(showing & ~chosen)
        missing = max(_EXAMPLES - int(np.sum(showing & chosen)), 0)
        chosen[others[evenly_spread(len(others), missing)]] = True
    return numbers[chosen].tolist()


def _shows_same_view(by_class: Sequence[np.ndarray]) -> bool:
    """Whether thickness grows with an image's side. Without a sign against it, it is taken to."""
    logs = [np.log(seen[:, [0, 2]]) for seen in by_class]
    sides, thicknesses = np.concatenate([own - own.mean(0) for own in logs]).T
    return bool(sides.std() < 0.1 or sides @ thicknesses > 0.5 * (sides @ sides))


def _lean(centres: np.ndarray) -> float:
    """From -1 to 1: how surely these lie to one side. A few examples prove little."""
    return float(np.sign(centres)[np.abs(centres) > 0.1].sum() / (len(centres) + 1))


def _shape(seen: np.ndarray, share: float, common_side: int | None) -> ClassShape:
    side, area, thickness, extent, below, right = seen.T
    factor = common_side / side if common_side else 1
    # By the root of the area, so that neither specks nor one close-up decide.
    lengths = (_weighted_median(x * factor, np.sqrt(area) * factor) for x in (thickness, extent))
    values = *lengths, _lean(below), _lean(right)
    return ClassShape(float(f"{share:.3g}"), *(round(value, 2) for value in values))


def measure(
    read: Callable[[int], np.ndarray],
    images: int,
    classes: Sequence[str],
    tallies: Sequence[Tally] | None = None,
) -> DataFacts:
    """Look at a sample of the label maps.

    Args:
        read: from an image's number to its (H, W) uint8 labels.
        tallies: those of all images, if the caller has them.
    """
    numbers = list(range(images)) if tallies else evenly_spread(images, _MOST_COUNTED)
    counted = tallies or all_of(lambda number: Tally.of(read(number)), numbers, "measuring")
    known = dict(zip(numbers, counted, strict=True))
    sizes = sorted((tally.size for tally in known.values()), key=lambda x: (x[0] * x[1], x))
    height, width = sizes[len(sizes) // 2]
    pixels = np.sum([tally.pixels[: len(classes)] for tally in known.values()], 0)

    sample = _worth_measuring(known, len(classes))
    found = list(all_of(lambda number: _sightings(read(number), len(classes)), sample, "measuring"))
    seen = {
        number: np.array([image[number] for image in found if number in image], float)
        for number in np.flatnonzero(pixels).tolist()
    }
    objects = [own for number, own in seen.items() if number != pixels.argmax()]
    same_view = not objects or _shows_same_view(objects)
    common_side = max(height, width) if same_view else None
    return DataFacts(
        images=images,
        typical=(height, width),
        same_view=same_view,
        classes={
            classes[number]: _shape(own, pixels[number] / pixels.sum(), common_side)
            for number, own in seen.items()
        },
    )
