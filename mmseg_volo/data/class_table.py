"""Class tables as annotation tools, data sets and spreadsheets write them."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from mmseg_volo.data.scheme import Colour
from mmseg_volo.errors import UserError

MAX_BYTES = 2**20
_NAME_COLUMNS = (
    *("name", "classname", "classnames", "labelname", "title", "class", "classes", "label"),
    *("labels", "category", "categoryname", "names", "description"),
)
_VALUE_COLUMNS = (
    *("pixelvalue", "value", "id", "classid", "labelid", "categoryid", "index", "idx"),
    *("classindex", "code", "number", "no", "label", "class"),
)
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
_HEX = re.compile(r"#([0-9a-f]{6})(?:[0-9a-f]{2})?\b", re.IGNORECASE)
_CVAT_EXTRAS = re.compile(r"(:\d+,\d+,\d+):[^:]*:[^:]*$")  # a label's parts and actions
_NUMBER = r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
_BETWEEN = r"""[\s,;:|=()\[\]"']"""
# How many numbers stand before and after the name; the first three are ITK-SNAP's, QGIS's
# and 3D Slicer's.
_LAYOUTS = (
    (7, 0),
    (5, 0),
    (1, 4),
    (4, 0),
    (1, 3),
    (3, 1),
    (0, 4),
    (3, 0),
    (0, 3),
    (1, 0),
    (0, 1),
    (0, 0),
)


@dataclass(frozen=True)
class Entry:
    name: str
    value: int | None = None
    colour: Colour | None = None


def parse_colour(text: object) -> Colour | None:
    """From `#c81e0a`, `200,30,10`, `(200 30 10)` or a list; None if it is none of these."""
    text = str(text).strip()
    if match := _HEX.fullmatch("#" + text.removeprefix("#")):
        return tuple(bytes.fromhex(match[1]))
    numbers = [_whole(number) for number in re.findall(_NUMBER, text)]
    colour = tuple(number for number in numbers[:3] if number is not None and 0 <= number < 256)
    return colour if len(colour) == 3 and len(numbers) <= 4 else None


def _whole(text: object) -> int | None:
    """Spreadsheets write 200 as 200.0 or 2.0E+02, too."""
    match = re.fullmatch(_NUMBER, str(text).strip())
    return int(float(match[0])) if match and float(match[0]).is_integer() else None


def _key(title: object) -> str:
    return re.sub(r"[\W\d_]", "", str(title).lower())


def _colour_in(text: object, row: object) -> Colour:
    if (colour := parse_colour(text)) is None:
        raise ValueError(f"{text!r} in {row} is no colour: write R,G,B from 0 to 255, or #RRGGBB")
    return colour


def _colour_of(cells: Mapping[str, Any], name: str) -> Colour | None:
    colour = next((cells[column] for column in _COLOUR_COLUMNS if column in cells), None)
    for channels in _CHANNELS:
        if any(channel in cells for channel in channels):
            colour = [cells.get(channel) for channel in channels]
    return None if colour is None else _colour_in(colour, repr(name))


def _from_records(records: Sequence[Mapping]) -> list[Entry]:
    """Columns go by their titles, or else by being the only one of text or of whole numbers."""
    rows = [{_key(title): x for title, x in r.items() if x not in (None, "")} for r in records]
    painted = {*_COLOUR_COLUMNS, *chain(*_CHANNELS), "a", "alpha"}
    columns = [c for c in dict.fromkeys(chain(*rows)) if c not in painted]
    numeric = [c for c in columns if all(_whole(row[c]) is not None for row in rows if c in row)]
    text = [column for column in columns if column not in numeric]
    names = (
        [c for c in _NAME_COLUMNS if c in text]
        or text
        or [c for c in _NAME_COLUMNS if c in columns]
    )
    if not names:
        raise ValueError("no column holds the class names: title one `name`")
    numeric = [column for column in numeric if column != names[0]]
    values = [column for column in _VALUE_COLUMNS if column in numeric][:1] or numeric
    if len(values) > 1:
        raise ValueError(f"{' or '.join(values)} could hold the mask values: title one `value`")
    entries = []
    for row in rows:
        if names[0] not in row:
            raise ValueError(f"the row {list(row.values())} has no class name")
        name, value = str(row[names[0]]), _whole(row.get(values[0])) if values else None
        entries.append(Entry(name, value, _colour_of(row, name)))
    return entries


def _from_pair(key: str, content: Any) -> Entry:
    if _whole(key) is not None:
        return Entry(str(content), _whole(key))
    if colour := parse_colour(key) if key.startswith(("#", "(")) or "," in key else None:
        return Entry(str(content), colour=colour)
    if _whole(content) is not None:
        return Entry(key, _whole(content))
    return Entry(key, colour=_colour_in(content, repr(key)))


def _from_structure(content: Any) -> list[Entry]:
    """JSON or YAML: a list of names or records, or a mapping, perhaps under a telling key."""
    if isinstance(content, list):
        records = content and all(isinstance(item, Mapping) for item in content)
        return _from_records(content) if records else [Entry(str(item)) for item in content]
    if not isinstance(content, Mapping):
        raise ValueError("it holds neither a list nor a mapping")
    for key in "classes", "labels", "categories", "names", "id2label", "class_names":
        if isinstance(content.get(key), list | Mapping):
            entries, palette = _from_structure(content[key]), content.get("palette") or []
            if len(palette) != len(entries):
                return entries
            return [Entry(e.name, e.value, _colour_in(c, e.name)) for e, c in zip(entries, palette)]
    if content and all(isinstance(item, Mapping) for item in content.values()):
        own = "name" if any(_whole(key) is None for key in content) else "id"
        return _from_records([{own: key, **item} for key, item in content.items()])
    return [_from_pair(str(key), value) for key, value in content.items()]


def _under_header(lines: list[str]) -> list[Entry] | None:
    delimiter = max("\t;,| ", key=lambda mark: lines[0].count(mark) * (1 if mark == " " else 99))
    header, *rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    titles = [_key(title) for title in header if title.strip()]
    known = {*_NAME_COLUMNS, *_VALUE_COLUMNS, *_COLOUR_COLUMNS, *"rgb", "red", "green", "blue"}
    if len(titles) == 1 or _key(lines[0]) in _NAME_COLUMNS:
        is_header = _key(lines[0]) in _NAME_COLUMNS[:9] and not re.search(r"\d", lines[0])
        return _from_lines(lines[1:]) if is_header and rows else None
    above_numbers = rows and all(any(_whole(cell) is not None for cell in row) for row in rows)
    if len(set(titles) & known) < 2 and (
        delimiter == " " or not (above_numbers or set(titles) & set(_NAME_COLUMNS))
    ):
        return None
    if re.search(r"\b\d+\b", lines[0]) or _HEX.search(lines[0]):
        return None
    if any(len(row) > len(header) and "".join(row[len(header) :]).strip() for row in rows):
        return _from_lines(lines[1:])  # unquoted colours, or names with the delimiter in them
    return _from_records([dict(zip(header, map(str.strip, row))) for row in rows])


def _with_numbers(names: list[str], numbers: list[list[int]], value_last: bool) -> list[Entry]:
    """Each row's numbers are a value, a colour, or both."""
    if len(numbers[0]) < 3:
        return [Entry(name, row[0] if row else None) for name, row in zip(names, numbers)]
    if len(numbers[0]) == 4:
        first, *_, last = zip(*numbers)
        value_last |= last == tuple(range(len(numbers)))
        if set(last) == {255} or (len(set(last)) == 1 and len(set(first)) < len(first)):
            numbers = [row[:3] for row in numbers]  # the fourth is opacity
    entries = []
    for name, row in zip(names, numbers):
        value = None if len(row) == 3 else row.pop(-1 if value_last else 0)
        entries.append(Entry(name, value, _colour_in(row[:3], repr(name))))
    return entries


def _row_pattern(before: int, after: int) -> str:
    lead = rf"{_BETWEEN}*+" * bool(before) + rf"(-?\d++)[.]?(?!\d)(?:{_BETWEEN}|-(?!\d))+?" * before
    name = r"""\s*+(?P<name>"(?:[^"]|"")*+"|'[^']*+'|\S.*?(?:\([^()\d]*\))?)"""
    trail = rf"{_BETWEEN}++(-?\d++)" * after + rf"{_BETWEEN}*+" * bool(after)
    return lead + name + trail + r"[\s,;]*+"


def _unquoted(name: str) -> str:
    name = name.strip(" \t,;:|").partition("\t")[0]  # further columns are remarks
    quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "\"'"
    return name[1:-1].replace('""', '"') if quoted else name


def _from_lines(lines: list[str]) -> list[Entry]:
    """Rows with no header: a name, with a number or a colour before or after it."""
    if len(lines) == 1:
        return [Entry(_unquoted(name)) for name in re.split(r"[,;\t]", lines[0]) if name.strip()]
    lines = [_CVAT_EXTRAS.sub(r"\1", line) for line in lines]
    rows = [_HEX.sub(lambda m: ",{},{},{},".format(*bytes.fromhex(m[1])), line) for line in lines]
    for before, after in _LAYOUTS:
        matches = [re.fullmatch(_row_pattern(before, after), row) for row in rows]
        found = [match for match in matches if match]
        if len(found) < len(rows):
            if before + after == 3 and 2 * len(found) >= len(rows):
                raise ValueError(f"the row {lines[matches.index(None)]!r} lacks the others' colour")
            continue
        names = [_unquoted(match["name"]) for match in found]
        numbers = [[int(n) for i, n in enumerate(m.groups()) if i != before] for m in found]
        if stray := [
            row for row, name in zip(lines, names) if re.fullmatch(r"\d+([\s,;]+\d+)+", name)
        ]:
            raise ValueError(f"the row {stray[0]!r} has numbers where its name should be")
        if len(set(names)) == len(names) or not before + after:  # "zone 1" and "zone 2" are names
            return _with_numbers(names, numbers, value_last=(before, after) == (3, 1))
    raise AssertionError("the last layout fits any row")


def _parse(text: str, suffix: str) -> list[Entry]:
    if suffix == ".json" or re.match(r"""\s*(\{|\[\s*["{\]])""", text):
        return _from_structure(json.loads(text))
    if suffix in (".yaml", ".yml"):
        return _from_structure(yaml.load(text, yaml.BaseLoader))  # `no` and `on` stay names
    lines = [line.strip(" \xa0") for line in re.split(r"[\r\n]+", text)]
    lines = [
        line
        for line in lines
        if line.strip(' \t,;|"-\x1a')
        and (not line.startswith("#") or _HEX.match(line))
        and not re.fullmatch(r"sep=.|```\w*", line)  # Excel's note on its delimiter; Markdown
    ]
    if long := next((line for line in lines if len(line) > 4000), None):
        raise ValueError(f"the line starting {long[:30]!r} is over 4,000 characters long")
    for title_rows in range(min(len(lines), 4)):  # above a header of several columns
        if (not title_rows or re.search(r"[\t;,|]", lines[title_rows])) and (
            entries := _under_header(lines[title_rows:])
        ):
            return entries
    return _from_lines(lines) if lines else []


def _tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("\0", "").split())


def read_class_table(path: Path) -> list[Entry]:
    """The classes in file order. All have a value or none has, and likewise a colour."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UserError(f"The class table {path} must be a text file of at most 1 MiB.")
    content = path.read_bytes()
    try:
        entries = _parse(content.decode(json.detect_encoding(content)), path.suffix.lower())
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again in that encoding.") from error
    except (ValueError, yaml.YAMLError, csv.Error, RecursionError) as error:
        raise UserError(f"Cannot read the class table {path}: {error}.") from error
    entries = [
        Entry(_tidy(entry.name), entry.value, entry.colour)
        for entry in entries
        if entry.name != "__ignore__"  # labelme's first line, which takes no number
    ]
    if not entries:
        raise UserError(f"The class table {path} lists no classes.")
    for field in "value", "colour":
        lacking = [entry.name for entry in entries if getattr(entry, field) is None]
        if 0 < len(lacking) < len(entries):
            raise UserError(f"{path} gives no {field} for {lacking[0]!r}, but does for others.")
    keys = Counter(e.value if e.value is not None else e.colour or e.name for e in entries)
    if twice := [key for key, count in keys.items() if count > 1]:
        raise UserError(f"{path} lists {twice[0]!r} twice. Give each class its own.")
    return entries
