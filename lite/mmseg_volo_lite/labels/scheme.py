"""A data set's classes, and how its label files number them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import read_json, write_png
from mmseg_volo_lite.images.decoding import Decoded, decode
from mmseg_volo_lite.images.reading import ImageFormat
from mmseg_volo_lite.labels.masks import USE_PREPARE, Colour, numbers_in, read_mask
from mmseg_volo_lite.labels.numbering import is_background
from mmseg_volo_lite.labels.palettes import default_palette, ignored_colour, original_numbers
from mmseg_volo_lite.labels.sources import IGNORED, Sources

MAX_CLASSES = 255
DESCRIPTION = "dataset.json"


def count_values(labels: np.ndarray) -> np.ndarray:
    """The 256 counts of a uint8 map. OpenCV counts in float32, which is exact up to 2**24."""
    flat = labels.ravel()
    parts = (flat[None, start : start + 2**24] for start in range(0, len(flat), 2**24))
    counts = [cv2.calcHist([part], [0], None, [256], [0, 256]).ravel() for part in parts]
    return np.array(counts, int).sum(0)


def _background(meta: Mapping[str, Any], classes: Sequence[str]) -> int | None:
    """The class that is named so, or else a first class that covers most of the pixels."""
    if "background" in meta:
        return meta["background"] if meta["background"] in range(len(classes)) else None
    named = (number for number, name in enumerate(classes) if is_background(name))
    pixels = meta.get("train_pixels") or [0]
    return next(named, 0 if pixels[0] > 0.6 * sum(pixels) else None)


@dataclass(frozen=True)
class Scheme:
    """In memory, classes run from 0 and `IGNORED` marks the rest. Files may number otherwise."""

    classes: tuple[str, ...]
    palette: tuple[Colour, ...]
    values: tuple[int, ...]  # each class's number in the files
    ignored: tuple[int, ...] = (IGNORED,)
    image_format: ImageFormat = field(default_factory=ImageFormat)
    sources: Sources | None = field(default=None, compare=False)  # the masks given to `prepare`
    background: int | None = field(default=None, compare=False)  # overlays leave it unpainted

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any], source: object = "metainfo") -> Self:
        """From `dataset.json`, or from the `dataset_meta` of a data set or a checkpoint."""
        classes = meta.get("classes") if isinstance(meta, Mapping) else None
        if not isinstance(classes, list | tuple) or not 2 <= len(classes) <= MAX_CLASSES:
            raise UserError(f'{source} must list from 2 to {MAX_CLASSES} names under "classes".')
        classes = tuple(map(str, classes))
        if twice := [name for name, count in Counter(classes).items() if count > 1]:
            raise UserError(f"{source} names two classes {twice[0]!r}. Give each its own name.")
        palette = meta.get("palette") or default_palette(len(classes))
        first = int(meta.get("reduce_zero_label", False))
        try:
            colours = np.array(palette, np.uint8).reshape(len(classes), 3).tolist()
            image_format = ImageFormat.of(meta.get("image_format"))
        except (ValueError, TypeError, OverflowError, KeyError) as error:
            raise UserError(
                f'{source}: "palette" needs one [r, g, b] from 0 to 255 for each class, and '
                '"image_format", if given, needs "bands", "dtype", "mean" and "std".'
            ) from error
        values = meta.get("label_values") or range(first, first + len(classes))
        ignored = meta.get("ignored_values") or [*range(first), IGNORED]
        if len(set(values)) != len(classes) or not {*values, *ignored} <= set(range(256)):
            raise UserError(f'{source}: "label_values" needs a distinct byte for each class.')
        try:
            sources = Sources.of(meta["sources"]) if meta.get("sources") else None
        except (ValueError, TypeError, KeyError) as error:
            raise UserError(f'{source}: "sources" is not as `prepare` wrote it.') from error
        if sources and len(sources.values) != len(classes):
            raise UserError(f'{source}: "sources" needs values for each class. Mend or remove it.')
        palette = tuple(map(tuple, colours))
        background = _background(meta, classes)
        return cls(
            classes, palette, tuple(values), tuple(ignored), image_format, sources, background
        )

    def to_meta(self) -> dict[str, Any]:
        """What `from_meta` takes, in plain types."""
        meta = dict(
            classes=self.classes,
            palette=[list(colour) for colour in self.palette],
            label_values=self.values,
            ignored_values=self.ignored,
            image_format=self.image_format.to_meta(),
            background=self.background,
        )
        return meta | dict(sources=asdict(self.sources)) if self.sources else meta

    @cached_property
    def _to_class(self) -> np.ndarray:
        """For each number in a file: its class, `IGNORED`, or one past the last class."""
        table = np.full(256, len(self.values), np.uint8)
        table[list(self.ignored)] = IGNORED
        table[list(self.values)] = range(len(self.values))
        return table

    def check_not_binary(self, pixels: np.ndarray, example: object) -> None:
        """Refuse masks of 0 and 255 alone, whose objects would all be ignored.

        Args:
            pixels: (256,) counts of the classes in memory, over all masks.
            example: a mask that holds 255.
        """
        if self.ignored == (IGNORED,) and pixels[IGNORED] and not pixels[1:IGNORED].any():
            raise UserError(
                f"{example} and all masks beside it hold only 0 and 255. Here 255 means 'ignore', "
                f"which leaves one class and a perfect score. {USE_PREPARE}"
            )

    @property
    def source_numbers(self) -> tuple[int, ...]:
        """Each class's value in the masks that were given to `prepare`, if those held numbers."""
        firsts = [own[0] if own else None for own in self.sources.values] if self.sources else []
        numbers = tuple(value for value in firsts if isinstance(value, int))
        return numbers if len(set(numbers)) == len(self.classes) else self.values

    def check_fits(self, trained_on: "Scheme", model: object) -> None:
        """Raise unless a model that was trained on other data can be tested on these."""
        if trained_on.classes != self.classes:
            raise UserError(
                f"{model} was trained on the classes {listing(trained_on.classes)}, but the data "
                f"set has {listing(self.classes)}. Check --data-root."
            )
        if str(trained_on.image_format) != str(self.image_format):
            raise UserError(
                f"{model} takes images with {trained_on.image_format}, but the data set's have "
                f"{self.image_format}. Check --data-root."
            )

    def for_label_file(self, path: Path) -> "Scheme":
        """The scheme of one label file: Cityscapes' `_labelTrainIds` files number from 0."""
        if path.stem.endswith("_labelTrainIds"):
            return replace(self, values=tuple(range(len(self.classes))), ignored=(IGNORED,))
        return self

    def check_values(self, path: Path, counts: np.ndarray, ignored: Sequence[int]) -> None:
        """Raise if a file's (256,) `counts` show a number that is no class and not `ignored`."""
        wrong = sorted(set(np.flatnonzero(counts).tolist()) - {*self.values, *ignored})
        if wrong:
            run = len(self.values) == self.values[-1] - self.values[0] + 1
            valid = f"{self.values[0]} to {self.values[-1]}" if run else listing(self.values, 255)
            raise UserError(
                f"{path} holds the value {listing(wrong)}, but the classes are numbered {valid}. "
                "Correct the file, or check that it belongs to this data set."
            )

    def has_own_palette(self, decoded: Decoded) -> bool:
        """Whether a file shows each class's number in that class's colour, as `write_mask` does."""
        if decoded.palette is None or decoded.palette_entries != 256:
            return False
        return np.array_equal(decoded.palette[list(self.values), :3], self.palette)

    def numbers_in(self, decoded: Decoded, path: Path) -> np.ndarray:
        """(H, W) uint8: a label file's numbers, as they were before any change to its palette."""
        decoded = original_numbers(decoded, path, self.values, self.palette, self.ignored)
        return numbers_in(decoded, path)

    def source_labels(self, decoded: Decoded, path: Path) -> np.ndarray:
        """(H, W) uint8 classes, from a mask like those that the data set was prepared from."""
        assert self.sources
        if self.sources.turned:
            raise UserError(
                f"{path} may be drawn on a photo that its EXIF tag turns, as the data set's masks "
                "were. Score against the labels that `prepare` wrote."
            )
        colour_of = {v: c for own, c in zip(self.sources.values, self.palette) for v in own}
        if colour_of.keys() <= set(range(256)):
            values, colours = zip(*colour_of.items())
            decoded = original_numbers(decoded, path, values, colours, self.sources.ignored)
        return self.sources.labels_of(read_mask(path, decoded), path)

    def read_labels(self, path: Path) -> np.ndarray:
        """(H, W) uint8 classes from a label file, with `IGNORED` where there is none."""
        scheme = self.for_label_file(path)
        numbers = scheme.numbers_in(decode(path), path)
        labels = cv2.LUT(numbers, scheme._to_class)
        if (labels == len(self.classes)).any():
            scheme.check_values(path, count_values(numbers), scheme.ignored)
        return labels

    def write_mask(self, path: Path, mask: np.ndarray, *, note: str = "") -> None:
        """Write (H, W) classes as a palette PNG, numbered like the data set's own label files."""
        numbers = np.full(256, IGNORED, np.uint8)
        numbers[: len(self.values)] = self.values
        colours = np.zeros((256, 3), np.uint8)
        colours[list(self.values)] = self.palette
        if IGNORED not in self.values:
            colours[IGNORED] = ignored_colour(self.palette)
        write_png(path, cv2.LUT(np.ascontiguousarray(mask, np.uint8), numbers), colours, note)

    def paint(self, mask: np.ndarray) -> np.ndarray:
        """(H, W) uint8 classes to (H, W, 3) RGB, black where ignored."""
        colours = np.zeros((1, 256, 3), np.uint8)
        colours[0, : len(self.palette)] = self.palette
        return cv2.LUT(cv2.cvtColor(mask, cv2.COLOR_GRAY2RGB), colours)


_CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)


@cache
def public_scheme(name: str) -> Scheme:
    """The scheme of "ade20k" or "cityscapes", as downloaded."""
    colours = read_json(Path(__file__).with_name("public.json"))[name]
    meta: dict[str, Any] = dict(classes=list(colours), palette=list(colours.values()))
    if name == "ade20k":
        return Scheme.from_meta(meta | dict(reduce_zero_label=True))
    ignored = sorted({*range(34), IGNORED} - set(_CITYSCAPES_IDS))
    return Scheme.from_meta(meta | dict(label_values=_CITYSCAPES_IDS, ignored_values=ignored))


def stored_scheme(root: Path) -> Scheme:
    """The scheme in a data set's `dataset.json`."""
    if not (root / DESCRIPTION).is_file():
        raise UserError(
            f"{root / DESCRIPTION} does not exist. Make a data set from your files with "
            "`mmseg-volo prepare IMAGES LABELS --out FOLDER`, and name that folder. If the data "
            "set has moved, give its new place with --data-root."
        )
    return Scheme.from_meta(read_json(root / DESCRIPTION), root / DESCRIPTION)
