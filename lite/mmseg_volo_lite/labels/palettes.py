"""Class colours, and label files whose palette an editor or optimiser has renumbered."""

import colorsys
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.decoding import Decoded
from mmseg_volo_lite.labels.masks import BLACK, Colour
from mmseg_volo_lite.labels.sources import IGNORED

VOC_BORDER = (224, 224, 192)
_UNCLEAR = -1


def default_palette(count: int) -> list[Colour]:
    """`count` RGB colours, with hues a golden angle apart so that neighbouring classes differ."""
    shades = ((i * 0.618 % 1, 0.85 - i % 3 * 0.15, 0.95 - i // 3 % 3 * 0.2) for i in range(count))
    return [tuple(round(255 * c) for c in colorsys.hsv_to_rgb(*shade)) for shade in shades]


def ignored_colour(class_colours: Sequence[Colour]) -> Colour:
    """A colour for ignored pixels, by which they can be told once a palette is renumbered."""
    return BLACK if VOC_BORDER in class_colours else VOC_BORDER


def _by_class_colours(entries: list[Colour], colour_of: dict[int, Colour]) -> list[int]:
    numbers: list[int] = []
    for index, colour in enumerate(entries):
        owners = [number for number, own in colour_of.items() if own == colour]
        if index in owners or index == IGNORED:
            numbers.append(index)
        elif not owners and BLACK not in entries[:index]:  # another program's colour for ignored
            numbers.append(IGNORED)
        elif len(owners) == 1 and (owners[0] not in numbers or colour != BLACK):
            numbers.append(owners[0])
        else:  # several classes have this colour, or it is the black that palettes are padded with
            numbers.append(_UNCLEAR)
    return numbers


@lru_cache(256)
def _renumbering(
    palette: bytes, values: tuple[int, ...], colours: tuple[Colour, ...], ignored: tuple[int, ...]
) -> np.ndarray | None:
    """The label number that each of 256 indices stands for, or None if it is the index itself."""
    entries: list[Colour] = list(zip(palette[::3], palette[1::3], palette[2::3]))
    shown = set(entries) - {BLACK}
    colour_of = dict(zip(values, colours))
    in_place = all(entries[value : value + 1] == [colour] for value, colour in colour_of.items())
    if (in_place and len(entries) == 256) or not shown:
        return None
    colour_of[IGNORED] = ignored_colour(colours)
    greys = {red for red, green, blue in entries if red == green == blue}
    is_grey = len(greys) == len(set(entries))
    black_and_white = len(values) == 2 and greys == {0, 255}  # how two classes are often shown
    if shown <= set(colour_of.values()):
        numbers = _by_class_colours(entries, colour_of)
    elif is_grey and greys <= {*values, *ignored} and not black_and_white:
        # A grey file was given a palette. Black after the first is padding.
        numbers = [red or index for index, (red, _, _) in enumerate(entries)]
        if BLACK in entries:
            numbers[entries.index(BLACK)] = 0
    else:
        return None  # colours of the file's own, which say nothing of our classes
    table = np.array([*numbers, *range(len(numbers), 256)], np.int16)
    return None if (table == np.arange(256)).all() else table


def original_numbers(
    decoded: Decoded,
    path: Path,
    values: tuple[int, ...],
    colours: tuple[Colour, ...],
    ignored: tuple[int, ...],
) -> Decoded:
    """A mask as it was numbered before any program rearranged its palette.

    Args:
        values: the classes' numbers in such masks.
        colours: the colour of each.
        ignored: the other numbers that such masks may hold.
    """
    if decoded.palette is None or decoded.palette_entries > 256:
        return decoded
    palette = decoded.palette[: decoded.palette_entries, :3].tobytes()
    if (table := _renumbering(palette, values, colours, ignored)) is None:
        return decoded
    numbers = cv2.LUT(decoded.pixels[..., 0].astype(np.uint8), table)
    if numbers.min() == _UNCLEAR:
        raise UserError(
            f"{path} holds the value {decoded.pixels.flat[numbers.argmin()]}, whose colour in the "
            "file's palette is not that of one class. Save the class numbers without a palette."
        )
    return replace(decoded, pixels=numbers.astype(np.uint8)[..., None], palette=None, white=None)
