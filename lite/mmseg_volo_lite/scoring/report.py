"""`report.html`: one file, with no scripts and nothing to fetch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from mmseg_volo_lite.files import write_text
from mmseg_volo_lite.scoring.confusion import Confusion

_MOST_POINTS = 400


def _curve(title: str, points: Sequence[Sequence[float]]) -> dict[str, Any]:
    """A line in a box of 400 by 160, from zero on both axes."""
    runs = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
    line = np.array([run.mean(0) for run in runs])
    right, top = max(points[-1][0], 1), line[:, 1].max() or 1
    unit = 10 ** np.floor(np.log10(abs(top))) / 2
    top = np.ceil(top / unit) * unit
    placed = [(round(400 * x / right, 1), round(160 - 160 * y / top, 1)) for x, y in line]
    return dict(title=title, points=placed, right=int(right), top=float(top))


def write_report(
    path: Path,
    title: str,
    confusion: Confusion,
    palette: Sequence[Sequence[int]],
    worst: Sequence[Mapping],
    history: Mapping[str, Sequence[Sequence[float]]],
) -> None:
    """`history` holds (iteration, value) pairs under "loss" and "mIoU", where there are any."""
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    shares = 100 * confusion.counts.sum(1) / confusion.counts.sum()
    classes = zip(
        confusion.classes, palette, confusion.iou(), shares, zip(*confusion.by_class().values())
    )
    titles = dict(loss="Training loss", mIoU="Validation mIoU")
    page = pages.get_template("report.html").render(
        title=title,
        metrics=confusion.metrics(),
        curves=[_curve(titles[key], history[key]) for key in titles if history.get(key)],
        classes=[row for row in classes if not np.isnan(row[2])],
        errors=confusion.commonest_errors(10),
        worst=worst,
    )
    write_text(path, page)
