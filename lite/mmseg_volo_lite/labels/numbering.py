"""Matching the numbers in masks with a class table, and telling which mean "ignore"."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.labels.class_records import Entry

TOP_VALUES = {255, 65535}
_VOID_NAME = re.compile(r"_*(void|ignored?|unlabell?ed|unknown|no.?data|none|undefined)_*", re.I)


def is_background(name: str) -> bool:
    """Whether a class is called `background`, `_background_`, `BG` or the like."""
    return name.strip("_").lower() in ("background", "bg")


def _is_blank(name: str) -> bool:
    return is_background(name) or bool(_VOID_NAME.fullmatch(name))


def void_beside_values(found: set[int], table: Sequence[Entry]) -> set[int]:
    """With a table of values: 255 and negative numbers, unless it gives them a real class."""
    if found == {0, 255}:
        return set()  # a binary mask, not one class
    named = {entry.value for entry in table if not _VOID_NAME.fullmatch(entry.name)}
    customary = found | {entry.value for entry in table if entry.value is not None}
    return {
        number
        for number in customary - named
        if number is not None and (number in TOP_VALUES or number < 0)
    }


def check_top_is_no_object(found: set[int], solid: set[int], example: Mapping[int, Path]) -> None:
    """In 0/255 masks with a few stray values, 255 must not be taken for "ignore"."""
    others = found - {0, 255}
    if 255 in found & solid and others and not others & solid:
        raise UserError(
            f"{example[min(others)]} holds {min(others)}, which fills no area in any mask, while "
            f"255 does. Pass --ignore {min(others)} if it is a stray value or an edge, --ignore "
            "255 if that marks unlabelled pixels, or list values and names with --classes."
        )


def void_by_custom(
    found: set[int], name_count: int, example: Mapping[int, Path], one_beside_255: bool
) -> set[int]:
    """The values that mean "ignore": negative ones, and 255 or 65535 beside small numbers.

    Args:
        name_count: how many classes the class table lists.
        example: a mask that holds each value.
        one_beside_255: whether any one mask holds both 1 and 255.
    """
    top = max(found)
    void = {number for number in found if number < 0}
    rest = sorted(found - void - {top})
    if top not in TOP_VALUES or not rest:
        return void
    if rest == [0, 1] and top == 255 and not one_beside_255:
        raise UserError(
            f"{example[1]} holds 1 and {example[255]} holds 255, but no mask holds both. Save all "
            "masks with the same values, or pass --ignore 255 if it marks unlabelled pixels."
        )
    # Class numbers count up with few gaps, unlike grey levels such as 0, 128 and 255.
    counting = rest[-1] > 0 and (rest[-1] < 2 * len(rest) + 6 or 1 in np.diff(rest))
    one_name_spare = counting and name_count == len(rest) + 1 and rest[-1] < len(rest)
    if one_name_spare or (rest == [0] and name_count > 2):
        raise UserError(
            f"{example[top]} holds {top}, which could be a named class or unlabelled pixels. Pass "
            f"--ignore {top}, or put each class's value before its name in the class table."
        )
    all_others_are_named = name_count > 1 and name_count == len(rest)
    return void | {top} if counting or all_others_are_named else void


def with_values(
    names: Sequence[Entry], found: set[int], ignore: set[int], example: Mapping[int, Path]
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
    if 0 not in found | ignore and options[0] in fitting and not _is_blank(names[0].name):
        raise UserError(
            f"No mask holds 0, so cannot tell whether {names[0].name!r} is value 0 or 1. Put each "
            "class's value before its name in the class table."
        )
    lost = [entry.name for entry, number in zip(names, fitting[0]) if number in ignore]
    doubtful = [n for n in lost if not _is_blank(n)]
    if doubtful and skipping in fitting and len(found) < count - len(lost):
        raise UserError(
            f"Cannot tell whether {doubtful[0]!r} is the name of the ignored value. Put each "
            "class's value before its name in the class table."
        )
    return [replace(entry, value=number) for entry, number in zip(names, fitting[0])]
