"""YOLO's polygons: a text file for each image, and a YAML file with the names."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.labels.class_records import Entry
from mmseg_volo_lite.labels.class_table import read_class_table
from mmseg_volo_lite.labels.formats.base import BOX, IGNORE, Annotation, Annotations, Numbers, Size
from mmseg_volo_lite.labels.formats.drawing import blank, box_corners
from mmseg_volo_lite.labels.formats.tracing import Patch, Prediction, drawn_classes, rings_of
from mmseg_volo_lite.labels.scheme import Scheme

NAME, SUFFIX = "YOLO", ".txt"
_SHAPE = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+.,\de]+){4}")
_NAME_LISTS = ("classes.txt", "obj.names")


def recognises(content: Any) -> bool:
    """An empty file is an image with nothing in it."""
    return isinstance(content, str) and (not content.strip() or bool(_SHAPE.match(content)))


def names_near(folder: Path, given: Sequence[Entry]) -> list[Entry]:
    """The classes from the nearest list, which lies up to two folders above the labels.

    The `given` ones serve if there is none, or if there are several.
    """
    for place in folder.resolve(), *folder.resolve().parents[:2]:
        files = [*place.glob("*.yaml"), *place.glob("*.yml")]
        files = [file for file in files if re.search(rb"^names *:", file.read_bytes(), re.M)]
        if poses := [file for file in files if b"kpt_shape" in file.read_bytes()]:
            raise UserError(f"{poses[0]} describes poses, which have no outlines. Export polygons.")
        files = files or [place / name for name in _NAME_LISTS if (place / name).is_file()]
        tables = {tuple(read_class_table(file)) for file in files}
        if len(tables) > 1 and not given:
            raise UserError(f"{listing(files)} list different classes. Choose one with --classes.")
        if tables:
            return list(tables.pop() if len(tables) == 1 else given)
    return list(given)


def _draw(
    polygons: list[tuple[str, np.ndarray]], size: Size, numbers: Numbers, rest: int
) -> np.ndarray:
    """As Ultralytics does: coordinates are rounded down, and smaller shapes lie on top."""
    canvas = blank(size, rest)
    for label, shares in sorted(polygons, key=lambda x: (x[0] != IGNORE, -cv2.contourArea(x[1]))):
        cv2.fillPoly(
            canvas, [(shares * np.array(size[::-1], np.float32)).astype(np.int32)], numbers[label]
        )
    return canvas


def _name_of(number: int, names: Sequence[Entry]) -> str:
    for place, entry in enumerate(names):
        if number == (place if entry.value is None else entry.value):
            return entry.name
    if names:
        raise ValueError(f"class {number} is not among its {len(names)} names")
    return f"class {number}"


def read(file: Path, content: str, found: Annotations) -> None:
    """Add the file's one image. The names are in `found.declared` already."""
    polygons = []
    for line in filter(str.strip, content.splitlines()):
        number, *values = np.array(line.split(), np.float32)
        shares = np.reshape(values[: len(values) // 2 * 2], (-1, 2))  # a confidence may come last
        if not (abs(shares - 0.5) < 1).all():
            raise ValueError(
                f"its coordinates reach {abs(shares).max():g}, but must be from 0 to 1"
            )
        label = _name_of(int(number), found.declared)
        if len(shares) < 3:
            found.left_out[BOX] += 1
            centre, sides = shares
            label, shares = (
                IGNORE,
                box_corners([*(centre - sides / 2), *(centre + sides / 2)], 0, centre),
            )
        polygons.append((found.use(label, file), shares))
    found.images.append(
        Annotation(file=file, image_names=[str(file)], draw=partial(_draw, polygons))
    )


def _with_holes_joined(patch: Patch) -> np.ndarray:
    """YOLO has no holes, so the outline goes in to each one, around it, and back the same way."""
    ring, *holes = rings_of(patch.pixels)
    for hole in sorted(holes, key=lambda hole: hole[0, 1]):
        nearest = int(np.square(ring - hole[0]).sum(1).argmin())
        ring = np.concatenate([ring[: nearest + 1], hole, hole[:1], ring[nearest:]])
    return np.resize(ring, (max(len(ring), 3), 2)) + patch.corner


def entry(prediction: Prediction, file: Path) -> str:
    """The content of `file`."""
    size, patches = prediction.traced()
    numbers = {number: place for place, number in enumerate(drawn_classes(prediction.scheme))}
    lines = []
    for patch in patches:
        # A quarter into the pixel, since some readers round down and others to the nearest.
        shares = (_with_holes_joined(patch) + 0.25) / size[::-1]
        lines.append(
            f"{numbers[patch.number]} {' '.join(f'{x:.6f}' for x in shares.ravel().tolist())}\n"
        )
    return "".join(lines)


def common_files(scheme: Scheme, entries: list) -> dict[str, str]:
    """The names. The images are to be copied to `images/`, beside `labels/`."""
    names = [name for name, _ in drawn_classes(scheme).values()]
    content = dict(train="images", val="images", nc=len(names), names=names)
    return {"data.yaml": yaml.safe_dump(content, allow_unicode=True)}
