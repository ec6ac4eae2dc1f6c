"""Drawing run lengths, and polygons as pycocotools does, in time that follows a shape's size."""

from collections.abc import Sequence

import cv2
import numpy as np

from mmseg_volo_lite.labels.formats.base import Size, points_in


def runs_of(flat: np.ndarray) -> list[int]:
    """The lengths of the runs of a flat boolean array, which start with one of `False`."""
    changes = np.flatnonzero(np.diff(flat, prepend=False))
    return np.diff(changes, prepend=0, append=len(flat)).tolist()


def places_in(runs: Sequence[int] | np.ndarray, total: int) -> np.ndarray:
    """The reverse of `runs_of`: the places of the pixels that are set, among `total`."""
    lengths = np.asarray(runs, np.int64)
    if not 0 <= lengths.min() <= lengths.max() <= total or lengths.sum() != total:
        raise ValueError(f"a mask's run lengths do not add up to its {total} pixels")
    gaps, filled = lengths[:-1:2].cumsum(), lengths[1::2]
    return gaps.repeat(filled) + np.arange(filled.sum())


def unpacked_runs(text: str | bytes) -> np.ndarray:
    """COCO's compressed run lengths.

    A letter holds five bits, and a flag if more follow. From the fourth on, a number is the
    difference from the run two places before.
    """
    codes = (
        np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64)
        - 48
    )
    ends = np.flatnonzero(codes & 32 == 0)
    starts = np.append(0, ends[:-1] + 1)
    letters = ends - starts + 1
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(letters))
    runs = np.add.reduceat((codes & 31) << shifts, starts)
    runs -= (codes[ends] >> 4 & 1) << 5 * letters  # the sign
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def draw_column_runs(canvas: np.ndarray, runs: Sequence[int] | np.ndarray, number: int) -> None:
    """Runs that go down each column of the (H, W) canvas in turn."""
    columns, rows = np.divmod(places_in(runs, canvas.size), len(canvas))
    canvas[rows, columns] = number


def draw_polygon(canvas: np.ndarray, coordinates: object, number: int) -> None:
    """Whole coordinates lie on the corners of pixels."""
    from pycocotools.mask import frPyObjects

    points = points_in(coordinates, canvas.shape)
    (packed,) = frPyObjects([points.ravel().tolist()], *canvas.shape)
    draw_column_runs(canvas, unpacked_runs(packed["counts"]), number)


def draw_ellipse(
    canvas: np.ndarray, centre: Sequence[float], radii: Sequence[float], degrees: float, number: int
) -> None:
    """As CVAT does."""
    whole_centre, whole_radii = (
        points_in([centre, radii], canvas.shape).round().astype(int).tolist()
    )
    cv2.ellipse(canvas, whole_centre, [abs(r) for r in whole_radii], degrees, 0, 360, number, -1)


def box_corners(box: Sequence[float], degrees: float, pivot: Sequence[float]) -> np.ndarray:
    """(4, 2): the corners of (left, top, right, bottom), turned clockwise about `pivot`."""
    left, top, right, bottom = box
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (corners - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot if degrees else corners


def blank(size: Size, number: int) -> np.ndarray:
    """A canvas."""
    return np.full(size, number, np.uint8)
