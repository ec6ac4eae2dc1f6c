"""Tables for the terminal and for spreadsheets."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from mmseg_volo_lite.files import write_text


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def _printable(cell: object) -> str:
    """With line breaks and control characters escaped, so that a name cannot upset the table."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(cell))


def _padded(text: str, side: str, width: int) -> str:
    padding = " " * (width - _width(text))
    return text + padding if side == "<" else padding + text


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> str:
    """The rows in columns under their header. `align` has `<` or `>` for each column."""
    cells = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    lines = ["  ".join(map(_padded, row, align, widths)) for row in cells]
    return "\n".join(line.rstrip() for line in lines)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as `=1+1.png`."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Excel knows UTF-8 by the byte order mark. Quotes keep a `;` from starting a cell."""
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([*map(_as_text, row)] for row in (header, *rows))
    write_text(path, "\ufeff" + text.getvalue())
