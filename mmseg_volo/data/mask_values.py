"""From the marks in a set of masks to the values that their author meant."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mmseg_volo.data.mask_survey import TRANSPARENT, Mark, Survey, blurred_beyond_repair
from mmseg_volo.data.scheme import Colour
from mmseg_volo.errors import UserError

Value = Any  # a number or a colour; within one set of masks, all but TRANSPARENT are of one kind
BLACK = (0, 0, 0)


def spell(value: Value) -> str:
    if isinstance(value, int):
        return str(value)
    return "transparent" if value == TRANSPARENT else ",".join(map(str, value))


def _goes_by_colour(survey: Survey, listed: Collection[Colour]) -> bool:
    marks = survey.pixels.keys()
    deep = [mark for mark in marks if mark.colour is None]
    painted = [mark for mark in marks if mark.number is None and mark.colour != TRANSPARENT]
    if deep and painted:
        raise UserError(
            f"{survey.example[deep[0]]} holds numbers, but {survey.example[painted[0]]} holds "
            "colours. Save all masks alike."
        )
    if painted or deep or survey.colours_repeat:
        return bool(painted)
    shown = {mark.colour for mark in marks} - {BLACK, TRANSPARENT}
    in_palettes = {mark.colour for mark in marks if mark.indexed and mark.number != 255} - {BLACK}
    if shown and (shown <= set(listed) or in_palettes & set(listed)):
        return True
    # Optimisers and editors renumber each file's palette, so that only the colours agree.
    pairs = {(mark.number, mark.colour) for mark in marks if mark.number is not None}
    indices = [mark.number for mark in marks if mark.indexed]
    one_colour_two_numbers = len({colour for _, colour in pairs}) < len(pairs)
    return len(set(indices)) < len(indices) or (one_colour_two_numbers and 255 not in indices)


def _are_numbers_in_disguise(colours: Collection[Colour]) -> bool:
    """Grey levels, or numbers in one channel."""
    channels = np.array(list(colours)).reshape(-1, 3)
    grey = (channels == channels[:, :1]).all()
    return bool(grey or (np.count_nonzero(channels.any(0)) == 1 and channels.max() < 255))


def values_of(survey: Survey, listed: Collection[Colour]) -> dict[Mark, Value]:
    """Each mark's number or colour, whichever all masks agree on. `listed` come from a table."""
    by_colour = _goes_by_colour(survey, listed)
    values: dict[Mark, Value] = {
        mark: mark.colour if by_colour or mark.number is None else mark.number
        for mark in survey.pixels
    }
    zero: Value = BLACK if by_colour else 0
    if by_colour and not listed and _are_numbers_in_disguise({*values.values()} - {TRANSPARENT}):
        values, zero = {m: v if v == TRANSPARENT else max(v) for m, v in values.items()}, 0
    found = set(values.values())
    if found == {TRANSPARENT, zero}:  # drawn in black on nothing
        return {mark: 0 if value == TRANSPARENT else 255 for mark, value in values.items()}
    if zero not in found:  # the background is transparent
        return {mark: zero if value == TRANSPARENT else value for mark, value in values.items()}
    return values


def _is_soft_binary(numbers: Sequence[int], solid: set[int]) -> bool:
    """Black and white, with greys at the edges only."""
    has_greys = sum(128 < number < 255 for number in numbers) > 1
    ends_only = all(number < 12 or number > 243 for number in solid)
    return has_greys and ends_only and (numbers[0], numbers[-1]) == (0, 255)


def _grey_levels(pixels: Counter, solid: set[int]) -> list[int]:
    """The levels that compression has scattered values around."""
    levels: list[int] = []
    for number in sorted(solid, key=pixels.__getitem__, reverse=True):
        if all(abs(number - level) > 16 for level in levels):
            levels.append(number)
    for end, nearest in (0, min(pixels)), (255, max(pixels)):  # thin lines fill no block
        if abs(nearest - end) < 56 and all(abs(level - end) > 80 for level in levels):
            levels.append(end)
    return [0 if level < 4 else 255 if level > 251 else level for level in levels]


def sharpened(
    survey: Survey, values: dict[Mark, Value], listed: Collection[Colour], names: int
) -> dict[Mark, Value] | None:
    """Values that JPEG or a smooth resize made up, moved to the nearest real one; None if sharp."""
    pixels: Counter = Counter()
    for mark, value in values.items():
        pixels[value] += survey.pixels[mark]
    grey = all(isinstance(value, int) for value in pixels)
    solid = {values[mark] for mark in survey.solid}
    levels: list[Value]
    if not survey.lossy:
        if not (grey and len(pixels) > names and _is_soft_binary(sorted(pixels), solid)):
            return None
        levels = [0, 255]
    elif listed:
        levels = sorted(listed)  # a grey value is as far from each as its three equal channels are
    elif grey:
        levels = _grey_levels(pixels, solid)
    else:
        raise UserError(
            f"{survey.lossy} is a colour JPEG or the like, which blurs the colours. List them "
            "with --classes (name,R,G,B on each line), or export the masks again as PNG."
        )
    points = np.array(levels).reshape(len(levels), 3 if survey.lossy and listed else 1)
    gaps = [np.linalg.norm(a - b) for i, a in enumerate(points) for b in points[:i]]
    if survey.lossy and min(gaps, default=0) < 40:
        raise UserError(blurred_beyond_repair(survey.lossy, sorted(levels if gaps else pixels)))
    return {m: levels[np.square(points - v).sum(1).argmin()] for m, v in values.items()}
