"""Tables for the terminal."""

import unicodedata
from collections.abc import Iterable, Sequence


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
