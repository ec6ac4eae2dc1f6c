"""What the values in a set of masks mean: a class each, or "ignore"."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.labels.class_records import Entry, parse_colour
from mmseg_volo_lite.labels.mask_survey import Survey
from mmseg_volo_lite.labels.mask_values import (
    goes_by_colour,
    is_soft_binary,
    snap_lossy_marks,
    values_of,
)
from mmseg_volo_lite.labels.masks import BLACK, TRANSPARENT, Colour, Mark
from mmseg_volo_lite.labels.numbering import (
    TOP_VALUES,
    check_top_is_no_object,
    is_background,
    void_beside_values,
    void_by_custom,
    with_values,
)
from mmseg_volo_lite.labels.palettes import VOC_BORDER, default_palette
from mmseg_volo_lite.labels.scheme import MAX_CLASSES
from mmseg_volo_lite.labels.sources import IGNORED, Sources, Value, as_colour, spell


@dataclass(frozen=True)
class Legend:
    """The classes of a set of masks, the class of each mark, and notes for the user."""

    classes: list[str]
    palette: list[Colour]
    values: list[list[Value]]  # of each class, then of the ignored pixels
    sources: Sources  # to read more masks like these
    class_of: dict[Mark, int]
    notes: list[str]


def _parse_ignored(words: Sequence[str], table: Sequence[Entry], in_colour: bool) -> set[Value]:
    """The values among `--ignore`'s words, as colours or as numbers."""
    values: set[Value] = set()
    for word in words:
        if re.fullmatch(r"-?\d{1,5}", word):
            values.add((int(word),) * 3 if in_colour else int(word))
        elif word == "unlisted" or any(entry.name == word for entry in table):
            continue
        elif word == "transparent":
            values.add(TRANSPARENT)
        elif colour := parse_colour(word):
            values.add(colour if in_colour or len(set(colour)) > 1 else colour[0])
        else:
            raise UserError(
                f"--ignore {word} is none of these: a value, R,G,B, a name in the class table, "
                "`transparent`, `unlisted`."
            )
    return values


class _Inference:
    """Weighs the masks, the class table and `--ignore`. Call `names` before the other methods."""

    def __init__(self, survey: Survey, table: Sequence[Entry], ignore_words: Sequence[str]) -> None:
        self.survey, self.table, self.words = survey, table, ignore_words
        self.listed = {entry.colour for entry in table if entry.colour}
        values = values_of(survey, table)
        self.by_colour = goes_by_colour(survey, table)
        self.soft = is_soft_binary(survey, values, table)
        self.blurred = {m for m, v in values.items() if m.lossy or (self.soft and 0 < v < 255)}
        if self.soft:
            values |= {m: 255 if v > 127 else 0 for m, v in values.items() if not m.lossy}
        known = set(self.listed)
        if known:
            known |= _parse_ignored(ignore_words, table, in_colour=True)
        self.values = values | snap_lossy_marks(survey, values, known, table)
        self.notes = []
        if self.blurred:
            self.notes.append("The masks have blurred edges: each pixel takes the nearest class.")
        self.in_colour = any(
            isinstance(v, tuple) and v != TRANSPARENT for v in self.values.values()
        )
        self.ignore = _parse_ignored(ignore_words, table, self.in_colour)
        for mark in self.values:
            if mark.colour in self.ignore and (mark.indexed or mark.colour == TRANSPARENT):
                self.values[mark] = mark.colour  # named by how it looks, whatever its number
        self.example: dict[Value, Path] = {
            value: survey.example[mark] for mark, value in reversed(self.values.items())
        }
        self.solid = {self.values[mark] for mark in survey.solid}
        self.notes += [
            f"No mask holds {spell(v)}, which --ignore names."
            for v in self.ignore - self.example.keys()
        ]
        if TRANSPARENT in self.found:
            raise UserError(
                f"{self.example[TRANSPARENT]} has transparent pixels, and the masks have black "
                "ones too. Pass --ignore transparent, or paint them as the class that they are."
            )

    @property
    def found(self) -> set[Value]:
        """The values in the masks that are not ignored so far."""
        return self.example.keys() - self.ignore

    def _name_colours(self) -> dict[Value, str]:
        if len(self.values) > 2:  # Pascal VOC's unlabelled borders, whatever their colour
            borders = {v for mark, v in self.values.items() if mark.indexed and mark.number == 255}
            if all(channel % 32 == 0 for colour in self.found for channel in colour):
                borders.add(VOC_BORDER)
            self.ignore |= borders - self.listed
        table = self.table
        if table and not self.listed:
            if len(table) != 2 or len(self.found) != 2 or BLACK not in self.found:
                raise UserError(
                    f"{self.example[max(self.example)]} is in colour, but the class table does not "
                    "say which colour is which class. Write name,R,G,B on each line."
                )
            table = [replace(entry, colour=c) for entry, c in zip(table, sorted(self.found))]
        return {entry.colour: entry.name for entry in table}

    def _ignore_no_data(self) -> None:
        """The value that GeoTIFFs declare for gaps is no class, unless the table makes it one."""
        for value in {self.values[mark] for mark in self.survey.no_data} & self.found:
            if self.table and self.table[0].value is not None:
                is_named = any(entry.value == value for entry in self.table)
            else:
                has_a_line = len(self.table) >= len(self.found) and value not in TOP_VALUES
                is_named = value in range(len(self.table)) or has_a_line
            if is_named or value in self.listed or len(self.found) == 2:
                continue
            if value in (0, BLACK):  # rasterisers declare it for the background, too
                raise UserError(
                    f"{self.example[value]} declares 0 as no data. Pass --unlabelled ignore (or "
                    "--ignore 0) if nobody has labelled those pixels, or --unlabelled background."
                )
            self.ignore.add(value)

    def _name_numbers(self) -> dict[Value, str]:
        table = self.table
        if table and table[0].value is not None:
            if self.found == {0, 255} and {entry.value for entry in table} == {0, 1}:
                table = [replace(entry, value=255 if entry.value else 0) for entry in table]
            self.ignore |= void_beside_values(self.found, table)
        else:
            if self.found and not self.ignore & TOP_VALUES:
                check_top_is_no_object(self.found, self.solid, self.example)
                self.ignore |= void_by_custom(
                    self.found, len(table), self.example, self.survey.one_beside_255
                )
            if table:
                table = with_values(table, self.found, self.ignore, self.example)
        self.table = table
        return {entry.value: entry.name for entry in table}

    def names(self) -> dict[Value, str]:
        """The class name of each value that is not ignored, in the classes' order."""
        self._ignore_no_data()
        names = self._name_colours() if self.in_colour else self._name_numbers()
        if not self.table:
            self._check_not_blurred()
            return {value: spell(value) for value in sorted(self.found)}
        unlisted = sorted(self.found - names.keys())
        if unlisted in ([0], [BLACK]) and "unlisted" not in self.words:
            raise UserError(
                f"{self.example[unlisted[0]]} holds {spell(unlisted[0])}, which the class table "
                "lacks. Add a row for it if it is the background, or --ignore it if unlabelled."
            )
        if unlisted and "unlisted" not in self.words:
            raise UserError(
                f"{self.example[unlisted[0]]} holds {spell(unlisted[0])}, which the class table "
                f"lacks ({len(unlisted)} such in all). Add it, repaint those pixels, or pass "
                f"--ignore {spell(unlisted[0])} (or --ignore unlisted, for blended edges)."
            )
        by_name = {word for word in self.words if not word.isdigit()}
        return {
            v: name for v, name in names.items() if v not in self.ignore and name not in by_name
        }

    def _check_not_blurred(self) -> None:
        thin = sorted(self.found - self.solid)
        # Numbers that count up from zero are likely classes, even if many of them are thin.
        counting = not self.in_colour and max(self.found, default=0) < 2 * len(self.found) < 256
        most_thin = max(len(self.found) // 2, 8) if counting else 2
        if len(thin) > most_thin:
            raise UserError(
                f"{self.example[thin[0]]} holds {spell(thin[0])}, one of {len(thin)} values that "
                "fill no area: the masks look blurred or smoothly resized. Export them with hard "
                "edges, or list the real classes with --classes and pass --ignore unlisted. Or "
                "are the two folders swapped?"
            )

    def sources(self, values: Sequence[Sequence[Value]]) -> Sources:
        """`values`, of each class and then of the ignored pixels, as the files store them."""
        stored: dict[Value, set[Value]] = {}
        for mark, value in self.values.items():
            if mark not in self.blurred:
                by_look = self.by_colour or mark.number is None or value == mark.colour
                stored.setdefault(value, set()).add(mark.colour if by_look else mark.number)

        def forms(own: Sequence[Value]) -> tuple[Value, ...]:
            unseen = {as_colour(v) if self.by_colour else v for v in own if v not in stored}
            return tuple(sorted(unseen.union(*(stored.get(v, ()) for v in own)), key=spell))

        *classes, ignored = values
        if self.soft:
            unlisted = "nearest"
        elif "unlisted" in self.words:
            unlisted = "ignore"
        else:
            unlisted = "refuse"
        if unlisted == "ignore" and not self.blurred:  # there may be thousands
            ignored = [value for value in ignored if value in self.ignore]
        ignored = [*ignored, *self.ignore]  # also those that no mask has held so far
        return Sources(tuple(map(forms, classes)), forms(ignored), unlisted)

    def palette(self, values: Sequence[Value]) -> list[Colour]:
        """The colours that users know their classes by, if they have any."""
        known = {value: mark.colour for mark, value in self.values.items() if mark.indexed}
        known |= {entry.value: entry.colour for entry in self.table if entry.colour}
        colours: list = [value if self.in_colour else known.get(value) for value in values]
        distinct = len(set(colours) - {None, TRANSPARENT}) == len(colours)
        if distinct and any(len(set(colour)) > 1 for colour in colours):
            return colours
        return default_palette(len(colours))


def infer_legend(survey: Survey, table: Sequence[Entry], ignore_words: Sequence[str]) -> Legend:
    """Decide what each mark in the masks means, or raise if that is ambiguous.

    Args:
        table: the user's class table, which may be empty.
        ignore_words: what was given to `--ignore`.
    """
    inference = _Inference(survey, table, ignore_words)
    names, example = inference.names(), inference.example
    sources: dict[str, list[Value]] = {}
    for value, name in names.items():  # rows of one name are one class
        sources.setdefault(name, []).append(value)
    first_mask = next(iter(survey.example.values()))
    if len(sources) > MAX_CLASSES:
        raise UserError(
            f"{first_mask} and the other masks have {len(sources)} classes, but the limit is "
            f"{MAX_CLASSES}. Are they instance masks?"
        )
    if len({names[value] for value in example.keys() & names.keys()}) < 2:
        raise UserError(
            f"{first_mask} and the other masks hold only {listing([*map(spell, example)])}, which "
            "leaves fewer than two classes to learn."
        )
    for name, own in sources.items():
        if is_background(name) and own[0] not in (0, BLACK) and example.keys() & {0, BLACK}:
            inference.notes.append(f"{name!r} is value {spell(own[0])}, not zero. Is that right?")
    class_of = {value: number for number, own in enumerate(sources.values()) for value in own}
    values = [*sources.values(), sorted(example.keys() - names.keys(), key=spell)]
    return Legend(
        list(sources),
        inference.palette([own[0] for own in sources.values()]),
        values,
        inference.sources(values),
        {mark: class_of.get(value, IGNORED) for mark, value in inference.values.items()},
        inference.notes,
    )
