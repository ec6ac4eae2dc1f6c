"""Tables for the terminal."""

import unicodedata
from collections.abc import Iterable, Sequence


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> str:
    """`align` has `<` or `>` for each column."""
    cells = [
        ["".join(c if c.isprintable() else repr(c)[1:-1] for c in str(cell)) for cell in row]
        for row in (header, *rows)
    ]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    lines = (
        "  ".join(
            f"{cell:{side}{width - _width(cell) + len(cell)}}"
            for cell, side, width in zip(row, align, widths)
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
