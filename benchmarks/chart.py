from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.timing import Row


def draw(rows: Sequence[Row], path: Path) -> None:
    figure = Figure((8, 0.9 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [row.what for row in rows], [row.baseline / row.ours for row in rows], color="#2f6fde"
    )
    axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.axvline(1, color="#566070", linewidth=0.8)
    axes.set(xlabel="baseline / ours (more is better)", ylim=(len(rows) - 0.4, -0.6), xmargin=0.1)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
