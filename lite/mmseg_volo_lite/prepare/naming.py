"""From the labels of shapes to a data set's classes. Nothing has to be guessed."""

import re
from pathlib import Path

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.labels.class_records import Entry
from mmseg_volo_lite.labels.formats.base import IGNORE, Annotations, Numbers
from mmseg_volo_lite.labels.numbering import is_background
from mmseg_volo_lite.labels.palettes import default_palette
from mmseg_volo_lite.labels.scheme import MAX_CLASSES
from mmseg_volo_lite.labels.sources import IGNORED, Sources
from mmseg_volo_lite.prepare.examples import Classes, Wishes

BACKGROUND = "background"
_WHOLE_NUMBER = re.compile(r"\d{1,9}")


def _in_natural_order(label: str) -> tuple[float, str]:
    return int(label) if _WHOLE_NUMBER.fullmatch(label) else float("inf"), label


def _rows(found: Annotations, wishes: Wishes, used: dict[str, Path]) -> dict[str, Entry]:
    """For each label, in the classes' order, its name, value and colour."""
    if not wishes.table:
        listed = {entry.name: entry for entry in reversed(found.declared)}
        names = [entry.name for entry in found.declared]
        names = [name for name in names if name in used or len(listed) < MAX_CLASSES]
        names += sorted(used.keys() - listed.keys(), key=_in_natural_order)
        values = {name: int(name) for name in names if _WHOLE_NUMBER.fullmatch(name)}
        return {name: listed.get(name, Entry(name, values.get(name))) for name in names}
    rows = {}
    for entry in wishes.table:  # a table can give names to a field's numbers
        is_by_number = str(entry.value) in used and entry.name not in used
        rows[str(entry.value) if is_by_number else entry.name] = entry
    strays = [label for label in used if label not in rows and not is_background(label)]
    if strays and "unlisted" not in wishes.ignore:
        raise UserError(
            f"{used[strays[0]]} has the label {strays[0]!r}, which the class table lacks. Add it, "
            "correct it, or pass --ignore with its name."
        )
    return rows


def _described(classes: list[Entry], notes: list[str]) -> Classes:
    """With the labels' own colours and values, if each class has a distinct one."""
    colours = [entry.colour for entry in classes if entry.colour]
    values = [entry.value for entry in classes if entry.value is not None]
    has_values = len(set(values)) == len(classes)
    return Classes(
        names=[entry.name for entry in classes],
        palette=colours if len(set(colours)) == len(classes) else default_palette(len(classes)),
        origins=[*map(str, values), "-"] if has_values else ["-"] * (len(classes) + 1),
        sources=Sources(tuple(zip(values))) if has_values else None,
        notes=notes,
    )


def name_classes(found: Annotations, wishes: Wishes) -> tuple[Classes, Numbers, int]:
    """The classes, the number of each label, and the number for what lies under no shape."""
    known = {*found.used, *(entry.name for entry in (*found.declared, *wishes.table)), "unlisted"}
    if unknown := [word for word in wishes.ignore if word not in known and word != BACKGROUND]:
        raise UserError(
            f"--ignore {unknown[0]} is no label. They are {listing(sorted(found.used), 30)}."
        )
    ignored = {IGNORE, *wishes.ignore}
    used = {label: file for label, file in found.used.items() if label not in ignored}
    rows = {k: row for k, row in _rows(found, wishes, used).items() if not {k, row.name} & ignored}
    is_sparse = wishes.unlabelled == "ignore" or BACKGROUND in ignored
    backgrounds = [
        label for label in used if is_background(rows[label].name if label in rows else label)
    ]

    classes = {BACKGROUND: Entry(BACKGROUND, 0, (0, 0, 0))} if backgrounds or not is_sparse else {}
    for row in rows.values():
        if not is_background(row.name):
            classes.setdefault(row.name, row)
    names = list(classes)
    if not used or len(names) < 2:
        left_out = "".join(f" Left out: {count} {kind}." for kind, count in found.left_out.items())
        raise UserError(
            f"The {found.format} labels give {len(names) * bool(used)} classes, but there must be "
            f"two to tell apart. Only shapes that cover an area count.{left_out}"
        )
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"The labels have {len(names)} classes, such as {listing(names[1:])}, but the limit is "
            f"{MAX_CLASSES}. Are they names of single objects?"
        )
    numbers = dict.fromkeys(found.used, IGNORED) | dict.fromkeys(backgrounds, 0)
    numbers |= {label: names.index(row.name) for label, row in rows.items() if row.name in classes}

    return _described(list(classes.values()), found.notes), numbers, IGNORED if is_sparse else 0
