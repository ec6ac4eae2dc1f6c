"""From the marks in a set of masks to the values that their author meant."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.labels.class_records import Entry
from mmseg_volo_lite.labels.mask_survey import Survey, blurred_beyond_repair
from mmseg_volo_lite.labels.masks import BLACK, TRANSPARENT, Colour, Mark
from mmseg_volo_lite.labels.sources import Value, are_far_apart, as_colour, nearest


def goes_by_colour(survey: Survey, table: Sequence[Entry]) -> bool:
    """Whether it is the colours of the masks that mean classes, and not their numbers."""
    marks, listed = survey.pixels.keys(), {entry.colour for entry in table}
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
    if shown and (shown <= listed or in_palettes & listed):
        return True
    # The table may list the greys that a palette, or a file of few bits, shows.
    numbers = {entry.value for entry in table if entry.value is not None}
    numbered = all(mark.number in {*numbers, 255, None} for mark in marks)
    if shown and shown <= set(map(as_colour, numbers)) and not numbered:
        return True
    # Nobody shows a class in a grey this dark: a grey file was given a palette, as in a GIF.
    not_white = in_palettes - {(255, 255, 255)}
    if not_white and not_white <= {(grey,) * 3 for grey in range(1, 32)}:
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


def values_of(survey: Survey, table: Sequence[Entry]) -> dict[Mark, Value]:
    """Each mark's number or colour, whichever all masks agree on."""
    by_colour, listed = goes_by_colour(survey, table), any(entry.colour for entry in table)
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


def _totals(counts: Mapping[Mark, int], values: Mapping[Mark, Value]) -> Counter:
    totals: Counter = Counter()
    for mark, value in values.items():
        totals[value] += counts[mark]
    return totals


def is_soft_binary(survey: Survey, values: Mapping[Mark, Value], table: Sequence[Entry]) -> bool:
    """Whether the lossless masks are black and white, with greys only on the slopes between."""
    values = {mark: value for mark, value in values.items() if not mark.lossy}
    pixels, crests = _totals(survey.pixels, values), _totals(survey.crests, values)
    if len(table) > 2 or not pixels or not all(isinstance(value, int) for value in pixels):
        return False
    greys = [number for number in pixels if 12 <= number <= 243]
    if (min(pixels), max(pixels)) != (0, 255) or any(values.get(m) in greys for m in survey.solid):
        return False
    grey_pixels = sum(pixels[grey] for grey in greys)
    # Faint lines have crests too, but of ever-changing greys.
    is_class = (crests[grey] > max(pixels[grey] / 2, grey_pixels / 20) for grey in greys)
    darker = sum(0 < number < 128 for number in pixels)
    brighter = sum(128 < number < 255 for number in pixels)
    return darker > 0 and brighter > 1 and not any(is_class)


def _grey_levels(pixels: Counter, solid: set[int]) -> list[int]:
    """The levels that compression has scattered values around."""
    levels: list[int] = []
    for number in sorted(solid, key=pixels.__getitem__, reverse=True):
        if all(abs(number - level) > 16 for level in levels):
            levels.append(number)
    for end, extreme in (0, min(pixels)), (255, max(pixels)):  # thin lines fill no block
        if abs(extreme - end) < 56 and all(abs(level - end) > 80 for level in levels):
            levels.append(end)
    return [0 if level < 4 else 255 if level > 251 else level for level in levels]


def _check_no_thin_class(survey: Survey, values: Mapping[Mark, Value], levels: list[int]) -> None:
    """A grey line fills no block, so it has no level, and would be moved to another class."""
    far = [mark for mark, value in values.items() if min(abs(value - n) for n in levels) > 64]
    crests = sum(survey.crests[mark] for mark in far)
    if crests > max(sum(survey.pixels[mark] for mark in far) / 2, 50):
        mark = max(far, key=survey.crests.__getitem__)
        raise UserError(
            f"{survey.example[mark]} is a JPEG or the like, with thin lines of about "
            f"{values[mark]} that may be a class. List each class's value with --classes, or "
            "export the masks again as PNG."
        )


def snap_lossy_marks(
    survey: Survey, values: Mapping[Mark, Value], listed: Collection[Colour], table: Sequence[Entry]
) -> dict[Mark, Value]:
    """The marks of lossy masks, each with the nearest real value. Other masks are left alone."""
    lossy = {mark: value for mark, value in values.items() if mark.lossy}
    exact = {value for mark, value in values.items() if not mark.lossy} - {TRANSPARENT}
    if not survey.lossy or not lossy:
        return {}
    levels: list[Value]
    if listed:
        levels = sorted(listed)  # a grey value is as far from each as its three equal channels are
    elif all(isinstance(value, int) for value in values.values()):
        named = {entry.value for entry in table if entry.value is not None}
        known = exact | (named if are_far_apart(list(named)) else set())
        solid = {lossy[mark] for mark in survey.solid if mark.lossy}
        seen = _grey_levels(_totals(survey.pixels, lossy), solid)
        levels = [*known, *(level for level in seen if all(abs(level - n) > 16 for n in known))]
        if levels:
            _check_no_thin_class(survey, lossy, levels)
    else:
        raise UserError(
            f"{survey.lossy} is a colour JPEG or the like, which blurs the colours. List them "
            "with --classes (name,R,G,B on each line), or export the masks again as PNG."
        )
    if len(levels) < 2 or not are_far_apart(levels):
        close = levels if len(levels) > 1 else {*lossy.values()}
        raise UserError(blurred_beyond_repair(survey.lossy, sorted(close)))
    return dict(zip(lossy, nearest(levels, [as_colour(value) for value in lossy.values()])))
