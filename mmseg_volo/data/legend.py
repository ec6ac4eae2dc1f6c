"""What the marks in a set of masks mean: a class each, or "ignore"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmseg_volo.data.class_table import Entry, parse_colour
from mmseg_volo.data.mask_survey import TRANSPARENT, Mark, Survey, blurred_beyond_repair
from mmseg_volo.data.scheme import IGNORED, MAX_CLASSES, Colour, default_palette
from mmseg_volo.errors import UserError, listing

Value = int | Colour  # what tells a mask's pixels apart
BLACK = (0, 0, 0)
_VOID_NAME = re.compile(r"_*(void|ignored?|unlabell?ed|unknown|no.?data|none|undefined)_*", re.I)


@dataclass(frozen=True)
class Legend:
    classes: list[str]
    palette: list[Colour]
    sources: list[list[Value]]  # of each class, then of the ignored pixels
    class_of: dict[Mark, int]
    notes: list[str]


def spell(value: Value) -> str:
    if isinstance(value, int):
        return str(value)
    return "transparent" if value == TRANSPARENT else ",".join(map(str, value))


def _goes_by_colour(survey: Survey, table: Sequence[Entry]) -> bool:
    marks, listed = survey.pixels.keys(), {entry.colour for entry in table}
    if any(mark.colour is None for mark in marks):
        return False
    if any(mark.number is None and mark.colour != TRANSPARENT for mark in marks):
        return True
    if survey.colours_repeat:
        return False
    shown = {mark.colour for mark in marks} - {BLACK, TRANSPARENT}
    in_palettes = {mark.colour for mark in marks if mark.indexed and mark.number != 255} - {BLACK}
    if shown and (shown <= listed or in_palettes & listed):
        return True
    # Optimisers and editors renumber each file's palette, so that only the colours agree.
    pairs = {(mark.number, mark.colour) for mark in marks if mark.number is not None}
    indexed = [mark.number for mark in marks if mark.indexed]
    one_colour_two_numbers = len({colour for _, colour in pairs}) < len(pairs)
    return len(set(indexed)) < len(indexed) or (one_colour_two_numbers and 255 not in indexed)


def _values(survey: Survey, table: Sequence[Entry]) -> dict[Mark, Value]:
    """Each mark's number or colour, whichever all the masks agree on."""
    marks = list(survey.pixels)
    by_colour = _goes_by_colour(survey, table)
    values: dict = {m: m.colour if by_colour or m.number is None else m.number for m in marks}
    if (
        any(
            value is not None and value != TRANSPARENT and not isinstance(value, int)
            for value in values.values()
        )
        and not by_colour
    ):
        deep = next(survey.example[m] for m in marks if m.colour is None)
        colourful = next(survey.example[m] for m in marks if m.number is None)
        raise UserError(f"{deep} holds numbers but {colourful} holds colours. Save all alike.")
    opaque = np.array([v for v in values.values() if v != TRANSPARENT]).reshape(
        -1, 3 if by_colour else 1
    )
    zero: Value = BLACK if by_colour else 0
    if by_colour and not (table and table[0].colour):
        # Numbers in disguise: grey levels, or a single channel.
        if (opaque == opaque[:, :1]).all() or (
            np.count_nonzero(opaque.any(0)) == 1 and opaque.max() < 255
        ):
            values, zero = {m: v if v == TRANSPARENT else max(v) for m, v in values.items()}, 0
    found = set(values.values())
    if found == {TRANSPARENT, zero}:  # drawn in black on nothing
        return {m: 0 if v == TRANSPARENT else 255 for m, v in values.items()}
    if zero not in found:
        return {m: zero if v == TRANSPARENT else v for m, v in values.items()}
    return values


def _sharpen(
    survey: Survey, values: dict[Mark, Value], table: Sequence[Entry], ignore: set[Value]
) -> tuple[dict[Mark, Value], list[str]]:
    """Move values that JPEG or a smooth resize made up to the nearest real one."""
    pixels: dict[Value, int] = {}
    for mark, value in values.items():
        pixels[value] = pixels.get(value, 0) + survey.pixels[mark]
    numbers = sorted(value for value in pixels if isinstance(value, int))
    solid = {values[mark] for mark in survey.solid}
    levels: list
    if not survey.lossy:
        # Soft edges between two far levels; many thin classes would be numbered closely.
        soft = len(numbers) == len(pixels) > max(len(table), 4) and len(solid) <= 2
        if (
            not soft
            or numbers[0] != 0
            or numbers[-1] != 255
            or numbers[-2] < 128
            or solid - {0, 255}
        ):
            return values, []
        levels = [0, 255]
    elif table and table[0].colour:
        values = {m: (v,) * 3 if isinstance(v, int) else v for m, v in values.items()}
        levels = [*{entry.colour for entry in table} | {v for v in ignore if isinstance(v, tuple)}]
    elif len(numbers) < len(pixels):
        raise UserError(
            f"{survey.lossy} is a colour JPEG or the like, which blurs the colours. List them "
            "with --classes (name,R,G,B on each line), or export the masks again as PNG."
        )
    else:
        levels = []
        for number in sorted(solid, key=lambda value: -pixels[value]):
            if all(abs(number - level) > 16 for level in levels):
                levels.append(number)
        for end, nearest in (0, numbers[0]), (255, numbers[-1]):  # thin lines fill no block
            if abs(nearest - end) < 56 and all(abs(level - end) > 80 for level in levels):
                levels.append(end)
        levels = [0 if level < 4 else 255 if level > 251 else level for level in levels]
    points = np.array(levels).reshape(len(levels), -1)
    gaps = [np.linalg.norm(a - b) for i, a in enumerate(points) for b in points[:i]]
    if survey.lossy and min(gaps, default=0) < 40:
        raise UserError(blurred_beyond_repair(survey.lossy, sorted(levels if gaps else numbers)))
    nearest_levels = {
        mark: levels[np.square(points - value).sum(1).argmin()] for mark, value in values.items()
    }
    return nearest_levels, ["The masks have blurred edges: each pixel takes the nearest class."]


def _void_numbers(survey: Survey, found: set[int], names: int, example: dict) -> set[int]:
    """By custom, 255 beside small class numbers means "ignore". So do negative numbers."""
    top = max(found)
    void = {number for number in found if number < 0}
    rest = sorted(found - void - {top})
    if top not in (255, 65535) or not rest:
        return void
    dense = rest[-1] > 0 and (rest[-1] < 2 * len(rest) + 6 or 1 in np.diff(rest))
    if rest == [0, 1] and top == 255 and not survey.one_beside_255:
        raise UserError(
            f"{example[1]} holds 1 and {example[255]} holds 255, but no mask holds both. Save all "
            "masks with the same values, or pass --ignore 255 if it marks unlabelled pixels."
        )
    if names and ((dense and names == len(rest) + 1 > rest[-1] + 1) or (rest == [0] and names > 2)):
        raise UserError(
            f"{example[top]} holds {top}, which could be a named class or unlabelled pixels. Pass "
            f"--ignore {top}, or put each class's value before its name in the class table."
        )
    return void | {top} if dense or names == len(rest) > 1 else void


def _number_names(
    names: Sequence[Entry], found: set[int], ignore: set[Value], example: dict
) -> list[Entry]:
    """Give each line of a plain list of names its value."""
    count = len(names)
    skipping = [n for n in range(count + len(ignore)) if n not in ignore][:count]
    options = [list(range(count)), sorted(found), skipping, list(range(1, count + 1))]
    fitting = [option for option in options if len(option) == count and found <= set(option)]
    if not fitting:
        extra = next((n for n in sorted(found) if n >= count), max(found))
        raise UserError(
            f"{example[extra]} holds the value {extra}, but the class table names only {count} "
            f"classes for the values {listing(sorted(found), 12)}. Name every value, background "
            "included, or pass --ignore for it."
        )
    lost = [e.name for e, n in zip(names, fitting[0]) if n in ignore]
    doubtful = [n for n in lost if not _VOID_NAME.fullmatch(n) and "background" not in n.lower()]
    if doubtful and skipping in fitting and len(found) < count - len(lost):
        raise UserError(
            f"Cannot tell whether {doubtful[0]!r} is the name of the ignored value. Put each "
            "class's value before its name in the class table."
        )
    return [replace(entry, value=number) for entry, number in zip(names, fitting[0])]


def _parse_ignored(words: Sequence[str], table: Sequence[Entry], colours: bool) -> set[Value]:
    values: set[Value] = set()
    for word in words:
        if re.fullmatch(r"-?\d{1,5}", word):
            values.add((int(word),) * 3 if colours else int(word))
        elif any(entry.name == word for entry in table) or word == "unlisted":
            continue
        elif colour := TRANSPARENT if word == "transparent" else parse_colour(word):
            values.add(
                colour[0] if not colours and len(set(colour)) == 1 <= colour[0] + 1 else colour
            )
        else:
            raise UserError(
                f"--ignore {word} is no value, colour (R,G,B), class name, `transparent` or `unlisted`."
            )
    return values


def infer_legend(survey: Survey, table: Sequence[Entry], ignore_words: Sequence[str]) -> Legend:
    values = _values(survey, table)
    values, notes = _sharpen(survey, values, table, _parse_ignored(ignore_words, table, True))
    colours = any(isinstance(v, tuple) and v != TRANSPARENT for v in values.values())
    ignore = _parse_ignored(ignore_words, table, colours)
    if "transparent" in ignore_words:
        values |= {mark: TRANSPARENT for mark in values if mark.colour == TRANSPARENT}
    # Pascal VOC's unlabelled borders, whatever their colour.
    listed = {entry.colour for entry in table}
    ignore |= {
        v
        for m, v in values.items()
        if colours and m.indexed and m.number == 255 and v not in listed and len(values) > 2
    }
    example: dict[Value, Path] = {v: survey.example[m] for m, v in reversed(values.items())}
    found: set = example.keys() - ignore
    if TRANSPARENT in found:
        raise UserError(
            f"{example[TRANSPARENT]} has transparent pixels, and the masks have black ones too. "
            "Pass --ignore transparent, or paint them as the class that they are."
        )
    named_only = bool(table) and table[0].value is None
    if colours and table and not table[0].colour:
        if len(table) != 2 or len(found) != 2 or BLACK not in found:
            raise UserError(
                f"{example[max(found)]} is in colour, but the class table does not say which "
                "colour is which class. Write name,R,G,B on each line."
            )
        table = [replace(entry, colour=colour) for entry, colour in zip(table, sorted(found))]
    elif found and not colours:
        if table and not named_only:
            ignore |= {n for n in found if n in (255, 65535) or n < 0} - {
                e.value for e in table if e.value != 255 or not _VOID_NAME.fullmatch(e.name)
            }
            if found == {0, 255} and 255 in ignore:
                ignore.remove(255)  # a binary mask, not one class
        elif not ignore & {255, 65535}:
            ignore |= _void_numbers(survey, found, len(table), example)
        found -= ignore
        if named_only:
            table = _number_names(table, found, ignore, example)
    keyed: list = [(entry.colour if colours else entry.value, entry.name) for entry in table]
    ignore |= {value for value, name in keyed if name in ignore_words}
    keyed = (
        [pair for pair in keyed if pair[0] not in ignore]
        if table
        else [(v, spell(v)) for v in sorted(found)]
    )
    classes = list(dict.fromkeys(name for _, name in keyed))  # rows of one name are one class
    number_of = {name: number for number, name in enumerate(classes)}
    class_of = {value: number_of[name] for value, name in keyed}
    if (unlisted := sorted(found - class_of.keys() - ignore)) and "unlisted" not in ignore_words:
        raise UserError(
            f"{example[unlisted[0]]} holds {spell(unlisted[0])}, which the class table lacks "
            f"({len(unlisted)} such in all). Add it, repaint those pixels, or pass --ignore "
            f"{spell(unlisted[0])} (or --ignore unlisted, for blended edges)."
        )
    _check_count(classes, found & class_of.keys(), example, survey, values, bool(table))
    sources: list[list[Value]] = [[] for _ in classes]
    for value, number in class_of.items():
        sources[number].append(value)
    sources.append(sorted(example.keys() - class_of.keys(), key=spell))
    shown = {v: m.colour for m, v in values.items() if m.indexed and m.colour != TRANSPARENT}
    shown |= {e.value: e.colour for e in table if e.colour and e.value is not None}
    palette: list = [first if colours else shown.get(first) for first, *_ in sources[:-1]]
    if (
        None in palette
        or len(set(palette)) < len(palette)
        or all(len(set(c)) == 1 for c in palette)
    ):
        palette = default_palette(len(classes))
    by_mark = {mark: class_of.get(value, IGNORED) for mark, value in values.items()}
    return Legend(classes, palette, sources, by_mark, notes)


def _check_count(
    classes: list[str], used: set, example: dict, survey: Survey, values: dict, named: bool
) -> None:
    thin = sorted(used - {values[mark] for mark in survey.solid})
    counted = all(isinstance(v, int) for v in used) and max(used, default=0) < 2 * len(used) < 256
    if not named and len(thin) > 2 and not counted:
        raise UserError(
            f"{example[thin[0]]} holds {spell(thin[0])}, one of {len(thin)} values that fill no "
            "area: the masks look blurred or smoothly resized. Export them with hard edges, or "
            "list the real classes with --classes and pass --ignore unlisted."
        )
    if len(classes) > MAX_CLASSES:
        raise UserError(
            f"{example[max(used)]} and the other masks have {len(classes)} classes, but the limit "
            f"is {MAX_CLASSES}. Are they instance masks?"
        )
    if len(used) < 2:
        raise UserError(
            f"{next(iter(example.values()))} and the other masks hold only "
            f"{listing([*map(spell, example)])}, which leaves fewer than two classes to learn."
        )
