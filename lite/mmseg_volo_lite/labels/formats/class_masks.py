"""One black and white mask for each class: `masks/cat/a.png`, or `masks/a_cat.png`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.decoding import decode
from mmseg_volo_lite.images.reading import colour_bands
from mmseg_volo_lite.labels.formats.base import Annotation, Annotations, Numbers, Size
from mmseg_volo_lite.labels.formats.drawing import blank
from mmseg_volo_lite.labels.masks import BLACK, TRANSPARENT, read_mask
from mmseg_volo_lite.labels.pairing import check_same_size

NAME = "one mask for each class"
_ROLE = re.compile(
    r"^(masks?|gt|labels?|seg)([_. -]+|$)|[_. -]+(masks?|gt|labels?|seg)$", re.IGNORECASE
)
_NO_CLASS = re.compile(r"|\d+|\(\d+\)|copy.*|train(ing)?|val(id(ation)?)?|test", re.IGNORECASE)
_MOST_OVERLAP = 0.02  # of a class's pixels, for outlines that were drawn twice


def _owner_and_class(mask: Path, root: Path, stems: set[str]) -> tuple[str, str] | None:
    ends = [len(mask.stem), *reversed([m.start() for m in re.finditer(r"[_. -]", mask.stem)])]
    for end in ends:
        if (stem := mask.stem[:end]) in stems:
            folder = "" if mask.parent == root else mask.parent.name
            return stem, _ROLE.sub("", mask.stem[end:].lstrip("_. -")) or folder
    return None


def _object_in(path: Path) -> np.ndarray:
    """(H, W) bool: all that is not zero, black or transparent."""
    decoded = decode(path)
    mask = read_mask(path, decoded)
    if mask.lossy:
        return colour_bands(decoded).max(2) > 127
    if len(mask.marks) > 2:
        raise UserError(f"{path} has {len(mask.marks)} values, but the mask of one class has two.")
    if any(mark.colour == TRANSPARENT for mark in mask.marks):  # strokes on a clear layer
        is_object = [mark.colour != TRANSPARENT for mark in mask.marks]
    else:
        is_object = [
            bool(mark.number) or (mark.number is None and mark.colour != BLACK)
            for mark in mask.marks
        ]
    return mask.relabelled([*map(int, is_object)]).view(bool)


def _draw(
    files: dict[str, Path], is_ordered: bool, size: Size, numbers: Numbers, rest: int
) -> np.ndarray:
    canvas, taken = blank(size, rest), np.zeros(size, bool)
    for label in sorted(files, key=numbers.__getitem__):
        pixels = _object_in(files[label])
        check_same_size("its image", size, files[label], pixels.shape)
        if not is_ordered and (taken & pixels).sum() > _MOST_OVERLAP * min(
            pixels.sum(), taken.sum()
        ):
            raise UserError(
                f"{files[label]} overlaps another class's mask of the same image. List the classes "
                "with --classes: later ones lie on top. If they are no classes, keep one mask."
            )
        canvas[pixels], taken = numbers[label], taken | pixels
    return canvas


def read(
    masks: Sequence[Path], root: Path, images: Sequence[Path], is_ordered: bool
) -> Annotations | None:
    """None unless all masks are named so, for two classes or more.

    Args:
        is_ordered: whether the user has given the classes an order, which settles overlaps.
    """
    stems, found = {image.stem for image in images}, Annotations(NAME)
    files: dict[str, dict[str, Path]] = defaultdict(dict)
    for mask in masks:
        owner, label = _owner_and_class(mask, root, stems) or ("", "")
        if _NO_CLASS.fullmatch(label) or label in files[owner]:
            return None
        files[owner][found.use(label, mask)] = mask
    if len(found.used) < 2 or len(stems) < len(images):
        return None
    for stem, own in files.items():
        draw = partial(_draw, own, is_ordered)
        found.images.append(
            Annotation(file=next(iter(own.values())), image_names=[f"{stem}.any"], draw=draw)
        )
    return found
