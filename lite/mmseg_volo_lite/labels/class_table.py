"""Class tables as annotation tools, data sets and spreadsheets write them."""

import csv
import json
import re
import unicodedata
from collections import Counter
from pathlib import Path

import yaml

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.labels.class_records import (
    HEX,
    KNOWN_COLUMNS,
    LIST_HEADERS,
    NAME_COLUMNS,
    Entry,
    YamlLoader,
    colour_in,
    from_records,
    from_structure,
    title_key,
    whole_number,
    without_repeats,
)

MAX_BYTES = 2**20
_COMMENT = re.compile(r"#(?!\d|N/A|[A-Z/0]+[!?])")  # not `#1`, nor a spreadsheet's `#REF!`
_CVAT_EXTRAS = re.compile(r"(:\d+,\d+,\d+):[^:]*:[^:]*$")  # a label's parts and actions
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


def _under_header(lines: list[str]) -> list[Entry] | None:
    """The classes under the first line, or None if that line is no header."""
    # Titles may hold spaces, so a space is the delimiter only if there is hardly any other.
    delimiter = max("\t;,| ", key=lambda mark: lines[0].count(mark) * (1 if mark == " " else 99))
    ended = (f"{line}\n" for line in lines)  # a quoted cell may hold a line break
    header, *rows = csv.reader(ended, delimiter=delimiter, skipinitialspace=True)
    titles = [title_key(title) for title in header if title.strip()]
    if titles == ["value"] and all(whole_number(line) is not None for line in lines[1:]):
        raise ValueError("no column holds the class names: title one `name`")
    if len(titles) == 1 or title_key(lines[0]) in LIST_HEADERS:
        is_header = title_key(lines[0]) in LIST_HEADERS and not re.search(r"\d", lines[0])
        return _from_lines(lines[1:]) if is_header and rows else None
    above_numbers = rows and all(
        any(whole_number(cell) is not None for cell in row) for row in rows
    )
    has_known_titles = len(set(titles) & KNOWN_COLUMNS) >= 2
    looks_like_header = delimiter != " " and (above_numbers or set(titles) & set(NAME_COLUMNS))
    if not (has_known_titles or looks_like_header):
        return None
    if re.search(r"\b\d+\b", lines[0]) or HEX.search(lines[0]):
        return None
    if any(len(row) > len(header) and "".join(row[len(header) :]).strip() for row in rows):
        return _from_lines(lines[1:])  # unquoted colours, or names with the delimiter in them
    return from_records(zip(header, map(str.strip, row)) for row in rows)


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
        entries.append(Entry(name, value, colour_in(row[:3], repr(name))))
    return entries


def _row_pattern(before: int, after: int) -> str:
    """A regex for a name with this many numbers on each side, each in a group."""
    leading_number = rf"(-?\d++)[.]?(?!\d)(?:{_BETWEEN}|-(?!\d))+?"
    name = r"""\s*+(?P<name>"(?:[^"]|"")*+"|'[^']*+'|\S.*?(?:\([^()\d]*\))?)"""
    trailing_number = rf"{_BETWEEN}++(-?\d++)"
    punctuation = rf"{_BETWEEN}*+"
    lead = punctuation + leading_number * before if before else ""
    trail = trailing_number * after + punctuation if after else ""
    return lead + name + trail + r"[\s,;]*+"


def _unquoted(name: str) -> str:
    name, *remarks = name.strip(" \t,;:|").split("\t")
    if any(whole_number(remark) is not None for remark in remarks):
        raise ValueError(f"the row of {name!r} has a number of unknown meaning: add a header")
    quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "\"'"
    return name[1:-1].replace('""', '"') if quoted else name


def _is_numbered(line: str) -> bool:
    """Whether a line has a number that is set apart from its name."""
    return bool(re.search(r"^-?\d+\s*[\s,;:|=]|[\t,;:|=]\s*-?\d+\s*([\t,;|]|$)", line))


def _from_lines(lines: list[str]) -> list[Entry]:
    """Rows with no header: a name, with a number or a colour before or after it."""
    if len(lines) == 1:
        return [Entry(_unquoted(name)) for name in re.split(r"[,;\t]", lines[0]) if name.strip()]
    lines = [_CVAT_EXTRAS.sub(r"\1", line) for line in lines]
    rows = [HEX.sub(lambda m: ",{},{},{},".format(*bytes.fromhex(m[1])), line) for line in lines]
    for before, after in _LAYOUTS:
        matches = [re.fullmatch(_row_pattern(before, after), row) for row in rows]
        found = [match for match in matches if match]
        if len(found) < len(rows):
            if before + after == 3 and 2 * len(found) >= len(rows):
                raise ValueError(f"the row {lines[matches.index(None)]!r} lacks the others' colour")
            continue
        plain = [line for line in lines if not _is_numbered(line)]
        names_only = before == after == 0
        if names_only and len(lines) - len(plain) >= max(len(plain), 2):
            raise ValueError(
                f"the row {(plain or lines)[-1]!r} is not laid out like the others: give each row "
                "one value and one name, under the header `value,name`"
            )
        names = [_unquoted(match["name"]) for match in found]
        numbers = [[int(n) for i, n in enumerate(m.groups()) if i != before] for m in found]
        stray = [row for row, name in zip(lines, names) if re.fullmatch(r"\d+([\s,;]+\d+)+", name)]
        if stray:
            raise ValueError(f"the row {stray[0]!r} has numbers where its name should be")
        # "zone 1" and "zone 2" are names, whereas "1,zone" and "2,zone" are one class.
        if len(set(names)) == len(names) or not plain or names_only:
            return _with_numbers(names, numbers, value_last=(before, after) == (3, 1))
    raise AssertionError("the last layout fits any row")


def _parse(text: str, suffix: str) -> list[Entry]:
    if suffix == ".json" or re.match(r"""\s*(\{|\[\s*["{\[\]])""", text):
        return from_structure(json.loads(text, object_pairs_hook=without_repeats))
    if suffix in (".yaml", ".yml"):
        return from_structure(yaml.load(text, YamlLoader))
    lines = [line.strip(" \xa0") for line in re.split(r"[\r\n]+", text)]
    lines = [
        line
        for line in lines
        if line.strip(' \t,;|"-\x1a')
        and (not _COMMENT.match(line) or HEX.match(line))
        and not re.fullmatch(r"sep=.|```\w*", line)  # Excel's note on its delimiter; Markdown
    ]
    if long := next((line for line in lines if len(line) > 4000), None):
        raise ValueError(f"the line starting {long[:30]!r} is over 4,000 characters long")
    for title_rows in range(min(len(lines), 4)):
        header = lines[title_rows]
        if title_rows and not re.search(r"[\t;,|]", header):
            continue  # only a header of several columns may have title rows above it
        if entries := _under_header(lines[title_rows:]):
            titled = any(title_key(word) in KNOWN_COLUMNS for word in re.split(r"\W", header))
            classes_above = any(map(_is_numbered, lines[:title_rows]))
            if titled or not classes_above:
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
