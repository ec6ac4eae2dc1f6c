"""LabelMe's JSON: one file for each image."""

import base64
import io
import json
import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from mmseg_volo_lite.files import read_json
from mmseg_volo_lite.labels.formats.base import (
    IGNORE,
    Annotation,
    Annotations,
    Numbers,
    Size,
    points_in,
    stated_size,
)
from mmseg_volo_lite.labels.formats.tracing import (
    Patch,
    Prediction,
    drawn_classes,
    rings_of,
    simplest,
)
from mmseg_volo_lite.labels.scheme import Scheme

NAME, SUFFIX = "LabelMe", ".json"
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # as LabelMe's own converter has them
_THICKENED = "LabelMe's lines are drawn 10 pixels wide and its points as discs, as it does itself."
_FEWEST_POINTS = dict(
    polygon=3,
    oriented_rectangle=4,
    rotation=4,
    rectangle=2,
    circle=2,
    line=2,
    linestrip=2,
    point=1,
    mask=2,
)


def recognises(content: Any) -> bool:
    return isinstance(content, dict) and "shapes" in content and "imagePath" in content


def _kind(shape: dict) -> str:
    return shape.get("shape_type") or "polygon"


def _can_be_drawn(shape: dict) -> bool:
    return len(shape["points"]) >= _FEWEST_POINTS.get(_kind(shape), math.inf)


def _draw_shape(canvas: Image.Image, shape: dict, number: int) -> None:
    pen, kind, points = (
        ImageDraw.Draw(canvas),
        _kind(shape),
        points_in(shape["points"], canvas.size),
    )
    if kind in ("circle", "point"):
        radius = math.dist(*points[:2]) if kind == "circle" else _POINT_RADIUS
        pen.ellipse([*(points[0] - radius), *(points[0] + radius)], number, number)
    elif kind == "rectangle":
        pen.rectangle([*points.min(0), *points.max(0)], number, number)
    elif kind in ("line", "linestrip"):
        pen.line(points.ravel().tolist(), number, _LINE_WIDTH)
    elif kind == "mask":
        mask = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        if max(mask.size) > 2 * max(canvas.size):
            raise ValueError(f"it holds a mask of {mask.width}x{mask.height} pixels")
        is_set = np.atleast_3d(np.asarray(mask))[..., 0] > 0
        canvas.paste(number, tuple(points[0].astype(int).tolist()), Image.fromarray(is_set))
    else:
        pen.polygon(points.ravel().tolist(), number, number)


def _draw(file: Path, size: Size, numbers: Numbers, rest: int) -> np.ndarray:
    canvas = Image.new("L", (size[1], size[0]), rest)
    # The file is read again, as thousands of them would not fit in memory.
    for shape in filter(_can_be_drawn, read_json(file)["shapes"]):
        _draw_shape(canvas, shape, numbers[str(shape["label"])])
    return np.array(canvas)


def _embedded_image(file: Path) -> bytes:
    return base64.b64decode(read_json(file)["imageData"])


def read(file: Path, content: dict, found: Annotations) -> None:
    """Add the file's one image."""
    for shape in content["shapes"]:
        if not _can_be_drawn(shape):
            found.left_out[f"{_kind(shape)} of {len(shape['points'])} points"] += 1
            continue
        found.use(shape["label"], file)
        if _kind(shape) in ("line", "linestrip", "point") and _THICKENED not in found.notes:
            found.notes.append(_THICKENED)
    annotation = Annotation(
        file=file,
        image_names=[str(content["imagePath"]), file.name],
        draw=partial(_draw, file),
        size=stated_size(file, content.get("imageHeight"), content.get("imageWidth")),
        embedded_image=partial(_embedded_image, file) if content.get("imageData") else None,
    )
    found.images.append(annotation)


def _shape(patch: Patch) -> dict[str, Any]:
    """A polygon, or LabelMe's mask where there is a hole."""
    height, width = patch.pixels.shape

    def drawn(points: np.ndarray) -> np.ndarray:
        _draw_shape(canvas := Image.new("L", (width, height)), dict(points=points), 1)
        return np.asarray(canvas).view(bool)

    outline, *holes = rings_of(patch.pixels)
    if not holes and (points := simplest(outline, patch, drawn)) is not None:
        return dict(shape_type="polygon", points=points.astype(float).tolist(), mask=None)
    Image.fromarray(patch.pixels.view(np.uint8)).save(png := io.BytesIO(), "PNG")
    box = patch.corner + np.array([[0.0, 0.0], [width - 1, height - 1]])
    return dict(
        shape_type="mask", points=box.tolist(), mask=base64.b64encode(png.getvalue()).decode()
    )


def entry(prediction: Prediction, file: Path) -> str:
    """The content of `file`."""
    (height, width), patches = prediction.traced()
    unused: dict = dict(group_id=None, description="", flags={})
    shapes = [
        dict(label=prediction.scheme.classes[p.number], **_shape(p), **unused) for p in patches
    ]
    image = os.path.relpath(prediction.image.absolute(), file.parent.resolve())
    content: dict = dict(version="5.4.0", flags={}, shapes=shapes, imagePath=image, imageData=None)
    return json.dumps(content | dict(imageHeight=height, imageWidth=width))


def common_files(scheme: Scheme, entries: list) -> dict[str, str]:
    """The list for LabelMe's `--labels` and for our `--classes`."""
    names = [IGNORE, "_background_", *(name for name, _ in drawn_classes(scheme).values())]
    return {"labels.txt": "\n".join(names) + "\n"}
