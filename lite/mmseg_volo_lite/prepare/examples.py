"""What `prepare` knows of each image, and what it asks of a kind of labels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import image_files
from mmseg_volo_lite.images.scenes import Grid, Window
from mmseg_volo_lite.labels.class_records import Entry
from mmseg_volo_lite.labels.masks import Colour
from mmseg_volo_lite.labels.pairing import check_same_size
from mmseg_volo_lite.labels.sources import Sources

Painter = Callable[[Window], np.ndarray]  # from a window of the upright image to its classes


class Folders(NamedTuple):
    """The images and the labels of one split. Each may be a single file."""

    images: Path
    labels: Path

    def image_files(self) -> list[Path]:
        """There may be none."""
        return [self.images] if self.images.is_file() else image_files(self.images)


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """The options of `prepare` that bear on the labels."""

    table: Sequence[Entry]
    ignore: Sequence[str]
    field: str | None
    unlabelled: str | None
    unannotated: str | None


@dataclass
class Example:
    """An image and the file of its labels."""

    image: Path
    labels: Path
    split: str
    name: str = ""
    size: tuple[int, ...] = ()  # upright
    grid: Grid | None = None
    tiles: list[Window] = field(default_factory=list)  # none if it stays whole
    orientation: int = 1
    # Whether the labels were drawn on the image as stored, not upright. None if sizes do not tell.
    as_stored: bool | None = None
    fingerprint: bytes | None = None  # of the image's pixels

    @property
    def stored_size(self) -> tuple[int, ...]:
        return self.size[::-1] if 5 <= self.orientation <= 8 else self.size

    def check_size(self, of_labels: tuple[int, ...]) -> None:
        """Raise unless the labels fit the image, upright or as it is stored. Notes which."""
        if self.stored_size != self.size:
            self.as_stored = of_labels == self.stored_size
        check_same_size(
            self.image, self.stored_size if self.as_stored else self.size, self.labels, of_labels
        )


@dataclass(frozen=True)
class Classes:
    """What the labels turned out to hold."""

    names: list[str]
    palette: list[Colour]
    origins: list[str]  # for people: what each class, and then "ignored", was in the labels
    sources: Sources | None
    notes: list[str]


class Labeller(Protocol):
    """One kind of labels. `inspect` and `painter` run in threads."""

    examples: list[Example]
    fills_gaps: bool  # whether it gives "background" to pixels that nobody has labelled

    def inspect(self, example: Example) -> Any:
        """Check an example whose image has been read."""

    def add(self, example: Example, inspected: Any) -> None:
        """Take the result of `inspect`."""

    def classes(self) -> Classes:
        """Once all examples are added. It may remove some of them."""

    def painter(self, example: Example) -> AbstractContextManager[Painter]:
        """Once the classes are known."""


def without_held_out(examples: list[Example], val: Folders | None) -> list[Example]:
    """An image that `--val` names is not trained on, even if it lies among the training images."""
    held_out = {example.image.resolve() for example in examples if example.split == "val"}
    if not val or not held_out:
        return examples
    kept = [x for x in examples if x.split == "val" or x.image.resolve() not in held_out]
    if len(held_out) == len(kept):
        raise UserError(f"--val {val.images} holds all the images, leaving none to train on.")
    return kept


def settle_orientations(examples: list[Example]) -> list[str]:
    """Annotation tools differ in whether they honour EXIF, but one set comes from one tool."""
    turned = [example for example in examples if 1 < example.orientation <= 8]
    evidence = {example.as_stored for example in turned} - {None}
    for example in turned:
        if example.as_stored is None and len(evidence) > 1:
            raise UserError(
                f"{example.image} is turned by its EXIF tag. Some masks follow such tags and some "
                f"do not, and the size of {example.labels} does not tell. Save that photo without "
                "the tag."
            )
        if example.as_stored is None:
            example.as_stored = True in evidence
    if not turned:
        return []
    masks = f"{sum(1 for example in turned if example.as_stored)} masks drawn without them turn too"
    return [f"{len(turned)} images are stood upright by their EXIF tags; {masks}."]
