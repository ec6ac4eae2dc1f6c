"""All that describes a trained model besides its weights. Sizes are (height, width)."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.resizing import fit_factor, shrink_factor
from mmseg_volo_lite.labels.scheme import Scheme

VERSION = 1
Size = tuple[int, ...]
Resolution = tuple[float, ...]  # metres per pixel, down and across


def _tuples(value: Any) -> Any:
    """JSON has only lists."""
    if isinstance(value, Mapping):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class ResizeRule:
    """How validation resized an image.

    Args:
        kind: "fit" scales it until its long or its short side meets that of `scale`. "shrink" does
            so too, but enlarges it only up to a short side of `min_side`. "stretch" makes it
            `scale`, which is (width, height) as in MMCV.
    """

    kind: str = "shrink"
    scale: Size = (2**30, 2**30)
    min_side: int = 0
    ratio: float = 1.0

    def factors(self, size: Sequence[int], view: float = 1.0) -> np.ndarray:
        """Down and across, for the test-time view of this ratio."""
        if self.kind == "shrink":
            return np.full(2, shrink_factor(size, self.scale, self.min_side) * (self.ratio * view))
        scale = [int(side * view) for side in self.scale]
        if self.kind == "fit":
            return np.full(2, fit_factor(size, scale))
        return np.divide(scale[::-1], size)


@dataclass(frozen=True)
class TrainedScale:
    """The images of a model's data set, before any resizing."""

    typical: Size  # the image of the median area
    short_sides: Size  # the least and the greatest
    long_sides: Size
    resolution: Resolution | None = None  # the median, if the images were georeferenced
    finest: Resolution | None = None
    coarsest: Resolution | None = None
    scenes: tuple[Size, ...] = ()  # that the images were cut from

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Self | None:
        return cls(**_tuples(stored)) if stored else None

    @classmethod
    def measured(cls, sizes: Sequence[Size], resolutions: Sequence[Resolution | None]) -> Self:
        """From each image's size and resolution. Most must have a resolution for it to count."""
        typical = sorted(sizes, key=lambda size: (size[0] * size[1], size))[len(sizes) // 2]
        short, long = np.sort(sizes, 1).T.tolist()
        known = np.array([resolution for resolution in resolutions if resolution])
        ground = []
        if 2 * len(known) > len(sizes):
            ground = [tuple(x.tolist()) for x in (np.median(known, 0), known.min(0), known.max(0))]
        return cls(tuple(typical), (min(short), max(short)), (min(long), max(long)), *ground)

    def is_like_a_scene(self, size: Sequence[int], times: float) -> bool:
        """Whether an image's area is within the square of this factor of a scene's."""
        areas = np.array([height * width for height, width in self.scenes])
        return bool((np.abs(np.log(areas / (size[0] * size[1]))) <= 2 * np.log(times)).any())

    def is_within(self, size: Sequence[int], times: float = 1) -> bool:
        """Whether both sides are in the trained range, widened by this factor at each end."""
        ranges = zip(sorted(size), (self.short_sides, self.long_sides))
        return all(least / times <= side <= most * times for side, (least, most) in ranges)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """`docs/spec.md` says how each field is used."""

    scheme: Scheme
    resize: ResizeRule
    window: Size
    stride: Size
    whole: bool  # an image that is no scene is one window
    tapered: bool = False  # overlapping windows are weighted by Hann's window, not equally
    multiple: int = 1  # the network pads a window's sides to a multiple of this,
    min_side: int = 0  # and to this at least
    align_corners: bool = False
    threshold: float | None = None  # the second class's least probability, for one sigmoid
    ratios: tuple[float, ...] = ()  # of the test-time views
    trained: TrainedScale | None = None
    obstacle: str = ""  # what these fields cannot describe, if anything

    def padded(self, side: int) -> int:
        """A window's side as the network sees it."""
        return max(side + -side % self.multiple, self.min_side)

    def to_dict(self) -> dict[str, Any]:
        """In plain types, for JSON and for checkpoints."""
        own = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        own |= dict(resize=asdict(self.resize), trained=self.trained and asdict(self.trained))
        return dict(version=VERSION) | self.scheme.to_meta() | own

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], source: object) -> Self:
        """The reverse of `to_dict`. `source` is the file to name if `stored` is no spec."""
        try:
            if stored["version"] > VERSION:
                raise UserError(f"{source} was made by a newer mmseg_volo. Upgrade to use it.")
            own = {field.name: _tuples(stored[field.name]) for field in fields(cls)[1:]}
            own |= dict(resize=ResizeRule(**own["resize"]), trained=TrainedScale.of(own["trained"]))
        except (KeyError, TypeError) as error:
            raise UserError(
                f"The spec in {source} is damaged ({error}). Export it again."
            ) from error
        return cls(scheme=Scheme.from_meta(stored, source), **own)
