"""Classes from data that names its parts: titled columns, JSON and YAML."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import yaml

from mmseg_volo_lite.labels.masks import Colour

NAME_COLUMNS = (
    *("name", "classname", "classnames", "labelname", "title", "class", "classes", "label"),
    *("labels", "category", "categoryname", "names", "description"),
)
_VALUE_COLUMNS = (
    *("pixelvalue", "maskvalue", "labelvalue", "classvalue", "grayvalue", "greyvalue"),
    *("value", "id", "classid", "labelid", "categoryid", "index", "idx"),
    *("classindex", "code", "number", "no", "label", "class"),
)
# A first line like `title` or `description` is a class: documents have such regions.
LIST_HEADERS = set(NAME_COLUMNS) - {"title", "description"} | {"categories"}
_COLOUR_COLUMNS = (
    "color",
    "colour",
    "rgb",
    "hex",
    "colorrgb",
    "hexcolor",
    "rgbvalues",
    "colorcode",
)
_CHANNELS = ("rgb", ("red", "green", "blue"))
KNOWN_COLUMNS = {*NAME_COLUMNS, *_VALUE_COLUMNS, *_COLOUR_COLUMNS, *chain(*_CHANNELS)}
HEX = re.compile(r"#([0-9a-f]{6})(?:[0-9a-f]{2})?\b", re.IGNORECASE)
_NUMBER = r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"


@dataclass(frozen=True)
class Entry:
    """One row of a class table: a name, and the value or colour that marks it in masks."""

    name: str
    value: int | None = None
    colour: Colour | None = None


def parse_colour(text: object) -> Colour | None:
    """From `#c81e0a`, `200,30,10`, `(200 30 10)` or a list; None if it is none of these."""
    text = str(text).strip()
    if match := HEX.fullmatch("#" + text.removeprefix("#")):
        return tuple(bytes.fromhex(match[1]))
    numbers = [whole_number(number) for number in re.findall(_NUMBER, text)]
    colour = tuple(number for number in numbers[:3] if number is not None and 0 <= number < 256)
    return colour if len(colour) == 3 and len(numbers) <= 4 else None


def whole_number(text: object) -> int | None:
    """The integer in a cell, or None. Spreadsheets write 200 as 200.0 or 2.0E+02, too."""
    match = re.fullmatch(_NUMBER, str(text).strip())
    return int(float(match[0])) if match and float(match[0]).is_integer() else None


def title_key(title: object) -> str:
    """A column's title in lower-case letters alone: `Class_Name 1` gives `classname`."""
    return re.sub(r"[\W\d_]", "", str(title).lower())


def colour_in(text: object, row: object) -> Colour:
    """As `parse_colour`, but raises a ValueError that names `row` if there is no colour."""
    if (colour := parse_colour(text)) is None:
        raise ValueError(f"{text!r} in {row} is no colour: write R,G,B from 0 to 255, or #RRGGBB")
    return colour


def _colour_of(cells: Mapping[str, Any], name: str) -> Colour | None:
    colour = next((cells[column] for column in _COLOUR_COLUMNS if column in cells), None)
    for channels in _CHANNELS:
        if any(channel in cells for channel in channels):
            colour = [cells.get(channel) for channel in channels]
    return None if colour is None else colour_in(colour, repr(name))


def _cells(record: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """A row's filled cells, by the keys of their titles."""
    cells: dict[str, Any] = {}
    for title, cell in record:
        if cell in (None, ""):
            continue
        if cells.setdefault(title_key(title), cell) != cell and title_key(title) in KNOWN_COLUMNS:
            raise ValueError(f"two columns are titled like {title!r}: remove or rename one")
    return cells


def _check_not_mixed(rows: Sequence[Mapping], column: str) -> None:
    """A column of mask values must not pass for text because of one cell."""
    filled = [row for row in rows if column in row]
    odd = [row for row in filled if whole_number(row[column]) is None]
    if 0 < len(odd) < len(filled):
        raise ValueError(
            f"{odd[0][column]!r} in the row {list(odd[0].values())} is no whole number, unlike "
            "others in its column: give it one value, or remove the row"
        )


def _name_and_value_columns(rows: Sequence[Mapping[str, Any]]) -> tuple[str, str | None]:
    """Columns go by their titles, or else by being the only one of text or of whole numbers."""
    painted = {*_COLOUR_COLUMNS, *chain(*_CHANNELS), "a", "alpha"}
    columns = [c for c in dict.fromkeys(chain(*rows)) if c not in painted]
    numeric = [
        c for c in columns if all(whole_number(row[c]) is not None for row in rows if c in row)
    ]
    text = [column for column in columns if column not in numeric]
    titled_as_names = [column for column in NAME_COLUMNS if column in columns]
    names = [column for column in titled_as_names if column in text] or text or titled_as_names
    if not names:
        raise ValueError("no column holds the class names: title one `name`")
    name_column = names[0]

    numeric = [column for column in numeric if column != name_column]
    titled_as_values = [column for column in _VALUE_COLUMNS if column in columns]
    values = [column for column in titled_as_values if column in numeric][:1] or numeric
    # A likelier column of values may have been passed over for a single cell of text.
    candidates = titled_as_values if values else titled_as_values + columns
    for column in takewhile(lambda column: column not in values, candidates):
        if column != name_column or column not in NAME_COLUMNS:
            _check_not_mixed(rows, column)
    if len(values) > 1:
        raise ValueError(f"{' or '.join(values)} could hold the mask values: title one `value`")
    return name_column, values[0] if values else None


def from_records(records: Iterable[Iterable[tuple[Any, Any]]]) -> list[Entry]:
    """One entry for each row, which is given as pairs of a column's title and its cell."""
    rows = [_cells(record) for record in records]
    name_column, value_column = _name_and_value_columns(rows)
    entries = []
    for row in rows:
        if name_column not in row:
            raise ValueError(f"the row {list(row.values())} has no class name")
        name = str(row[name_column])
        value = None if value_column is None else whole_number(row.get(value_column))
        entries.append(Entry(name, value, _colour_of(row, name)))
    return entries


def _name_in(item: object) -> str:
    if item is None or isinstance(item, list | Mapping):
        raise ValueError(f"{item} is no class name: write each class as {{name: ..., value: ...}}")
    return str(item)


def without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """A dict of these pairs, or a ValueError where JSON and YAML would drop a repeated key."""
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has the key {twice[0]!r} twice")
    return dict(pairs)


class YamlLoader(yaml.BaseLoader):
    """Reads every scalar as text, so that `no` and `on` stay names, and refuses repeated keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        without_repeats([(str(key.value), value) for key, value in node.value])
        return super().construct_mapping(node, deep)


def _from_pair(key: str, content: Any) -> Entry:
    if whole_number(key) is not None:
        return Entry(_name_in(content), whole_number(key))
    may_be_colour = key.startswith(("#", "(")) or "," in key
    if may_be_colour and (colour := parse_colour(key)):
        return Entry(_name_in(content), colour=colour)
    if whole_number(content) is not None:
        return Entry(key, whole_number(content))
    return Entry(key, colour=colour_in(content, repr(key)))


def from_structure(content: Any) -> list[Entry]:
    """JSON or YAML: a list of names or records, or a mapping, perhaps under a telling key."""
    if isinstance(content, list):
        if content and all(isinstance(item, Mapping) for item in content):
            return from_records(item.items() for item in content)
        return [Entry(_name_in(item)) for item in content]
    if not isinstance(content, Mapping):
        raise ValueError("it holds neither a list nor a mapping")
    for key in "classes", "labels", "categories", "names", "id2label", "class_names":
        if isinstance(content.get(key), list | Mapping):
            entries, palette = from_structure(content[key]), content.get("palette") or []
            if not palette or not isinstance(palette, list):
                return entries
            if all(isinstance(number, int) for number in palette):  # flat, as Pillow has it
                palette = [palette[start : start + 3] for start in range(0, len(palette), 3)]
            if len(palette) < len(entries):
                raise ValueError(f"its palette has no colour for {entries[len(palette)].name!r}")
            return [Entry(e.name, e.value, colour_in(c, e.name)) for e, c in zip(entries, palette)]
    if content and all(isinstance(item, Mapping) for item in content.values()):
        own = "name" if any(whole_number(key) is None for key in content) else "id"
        return from_records({own: key, **item}.items() for key, item in content.items())
    return [_from_pair(str(key), value) for key, value in content.items()]
