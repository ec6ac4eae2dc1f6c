"""What every reader of annotations gives."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.decoding import check_size
from mmseg_volo_lite.labels.class_records import Entry

IGNORE = "__ignore__"  # the label of pixels that are neither learnt nor scored
BOX = "box without an outline (its pixels are ignored)"
Size = tuple[int, ...]
Numbers = Mapping[str, int]  # the number that is drawn for each label
# From the image's size, the labels' numbers and the number for the rest, to (H, W) uint8.
Draw = Callable[[Size, Numbers, int], np.ndarray]
_FARTHEST = 10  # times an image's size: a shape may overhang it, but not by more


@dataclass(frozen=True, kw_only=True)
class Annotation:
    """The labels of one image. Without `draw`, nobody has annotated it yet."""

    file: Path
    image_names: Sequence[str]  # as the file stores them, the likeliest first
    draw: Draw | None
    size: Size | None = None  # as the file states it
    embedded_image: Callable[[], bytes] | None = None


@dataclass
class Annotations:
    """All that some files of one format hold."""

    format: str
    images: list[Annotation] = field(default_factory=list)
    declared: list[Entry] = field(default_factory=list)  # the classes, if the format lists them
    used: dict[str, Path] = field(default_factory=dict)  # each label, and a file that has it
    left_out: Counter[str] = field(default_factory=Counter)  # shapes that cover no area, by kind
    notes: list[str] = field(default_factory=list)

    def use(self, label: Any, file: Path) -> str:
        """Note that a shape has this label. Returns it as a name."""
        self.used.setdefault(name := str(label), file)
        return name


@contextmanager
def naming_faults(file: Path, format: str) -> Iterator[None]:
    """Turn what a missing key or an odd value raises into an error that names the file."""
    try:
        yield
    except UserError:
        raise
    except (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{file} is not valid {format}: {reason}. Export it again.") from error


def stated_size(file: Path, height: Any, width: Any) -> Size | None:
    """None if the file states none."""
    if not height and not width:
        return None
    check_size(f"An image in {file}", int(height), int(width))
    return int(height), int(width)


def points_in(coordinates: Any, size: Size) -> np.ndarray:
    """(N, 2) floats, x before y. Drawing takes as long as a shape is large, so they are checked."""
    points = np.asarray(coordinates, float).reshape(-1, 2)
    if not (np.abs(points) <= _FARTHEST * max(*size, 100)).all():
        raise ValueError(f"a shape reaches {np.abs(points).max():g}, far outside its image")
    return points
