"""How a user's own masks stand for the classes, as `prepare` found it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import dist
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.labels.masks import TRANSPARENT, Colour, Mark, Mask

IGNORED = 255
LEAST_GAP = 40  # between values that are to be told apart after lossy compression
Value = Any  # a number or a colour


def spell(value: Value) -> str:
    """A value as `--ignore` takes it."""
    if isinstance(value, int):
        return str(value)
    return "transparent" if value == TRANSPARENT else ",".join(map(str, value))


def as_colour(value: Value) -> Colour:
    """A number as the grey of that level; a colour as it is."""
    return (value,) * 3 if isinstance(value, int) else value


def nearest(levels: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    """For each value, the level that looks most like it."""
    points = np.array([as_colour(level) for level in levels])
    return [levels[np.square(points - value).sum(1).argmin()] for value in values]


def are_far_apart(levels: Sequence[Value]) -> bool:
    """Whether these values survive lossy compression."""
    if all(isinstance(level, int) for level in levels):
        return all(abs(a - b) >= LEAST_GAP for a, b in combinations(levels, 2))
    return all(dist(a, b) >= LEAST_GAP for a, b in combinations(map(as_colour, levels), 2))


def _from_json(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(
        tuple(value) if isinstance(value, list | tuple) else int(value) for value in values
    )


@dataclass(frozen=True)
class Sources:
    """The numbers or colours that stand for each class in the masks given to `prepare`."""

    values: tuple[tuple[Value, ...], ...]  # of each class; (-1, -1, -1) is transparent
    ignored: tuple[Value, ...] = ()
    unlisted: str = "refuse"  # or "ignore", or "nearest" for soft edges
    turned: bool = False  # the masks were drawn on photos that their EXIF tags turn

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        """From the result of `dataclasses.asdict`, which may have been through JSON."""
        values = tuple(map(_from_json, stored["values"]))
        return cls(values, _from_json(stored["ignored"]), stored["unlisted"], stored["turned"])

    @cached_property
    def _class_of(self) -> dict[Value, int]:
        classes = {value: number for number, own in enumerate(self.values) for value in own}
        return dict.fromkeys(self.ignored, IGNORED) | classes

    def _listed(self, mark: Mark) -> int | None:
        return self._class_of.get(mark.colour, self._class_of.get(mark.number))

    def labels_of(self, mask: Mask, path: Path) -> np.ndarray:
        """(H, W) uint8 classes from a mask like those. `path` names it in errors."""
        classes = [self._listed(mark) for mark in mask.marks]
        levels = [value for value in self._class_of if value != TRANSPARENT]
        if mask.lossy and not are_far_apart(levels):
            raise UserError(f"{path} is a JPEG or the like, which blurs labels. Save it as PNG.")
        for place, mark in enumerate(mask.marks):
            if classes[place] is not None:
                continue
            if mark.colour and (mask.lossy or self.unlisted == "nearest"):
                classes[place] = self._class_of[nearest(levels, [mark.colour])[0]]
            elif self.unlisted != "ignore":
                value = mark.colour if mark.number is None else mark.number
                raise UserError(
                    f"{path} holds the value {spell(value)}, unlike the masks that the data set "
                    "was prepared from. Correct the file, or check --dataset."
                )
        return mask.relabelled([IGNORED if number is None else number for number in classes])
