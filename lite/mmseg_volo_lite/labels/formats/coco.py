"""COCO's JSON: polygons and both kinds of run lengths, for many images in one file."""

import json
from collections import defaultdict, deque
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_volo_lite.labels.class_records import Entry, parse_colour
from mmseg_volo_lite.labels.formats.base import (
    BOX,
    IGNORE,
    Annotation,
    Annotations,
    Numbers,
    Size,
    stated_size,
)
from mmseg_volo_lite.labels.formats.drawing import (
    blank,
    box_corners,
    draw_column_runs,
    draw_polygon,
    unpacked_runs,
)
from mmseg_volo_lite.labels.formats.tracing import Patch, Prediction, corner_polygon, drawn_classes
from mmseg_volo_lite.labels.scheme import Scheme

NAME, SUFFIX = "COCO", None


def recognises(content: Any) -> bool:
    return isinstance(content, dict) and content.keys() >= {"images", "annotations"}


def _draw(shapes: deque[tuple[str, Any]], size: Size, numbers: Numbers, rest: int) -> np.ndarray:
    canvas = blank(size, rest)
    for label, shape in shapes:
        if not isinstance(shape, dict):
            draw_polygon(canvas, shape, numbers[label])
        elif tuple(shape["size"]) != size:
            raise ValueError(f"a mask has the size {shape['size']}, but its image has {list(size)}")
        else:
            runs = shape["counts"]
            draw_column_runs(
                canvas, unpacked_runs(runs) if isinstance(runs, str) else runs, numbers[label]
            )
    return canvas


def _parts(annotation: dict) -> list:
    """Its run lengths, or its polygons."""
    if "segments_info" in annotation:
        raise ValueError("it is panoptic, and has no shapes of its own")
    shape = annotation.get("segmentation") or []
    if isinstance(shape, dict):
        return [shape]
    polygons = [shape] if shape and not isinstance(shape[0], list) else shape
    return [np.array(polygon, float) for polygon in polygons]


def read(file: Path, content: dict, found: Annotations) -> None:
    """Add the file's images. A crowd is drawn like any other shape, and later shapes lie on top."""
    categories = {category["id"]: category for category in content["categories"]}
    shapes: dict[object, deque] = defaultdict(deque)
    for annotation in content["annotations"]:
        parts, number = _parts(annotation), annotation["category_id"]
        if number not in categories:
            raise ValueError(f"category {number} is used, but not listed")
        if not parts and len(box := annotation.get("bbox") or []) == 4:
            found.left_out[BOX] += 1
            corners = box_corners([*box[:2], box[0] + box[2], box[1] + box[3]], 0, box[:2])
            shapes[annotation["image_id"]].appendleft((found.use(IGNORE, file), corners))
        elif not parts:
            found.left_out[
                "keypoints" if annotation.get("keypoints") else "annotation without a shape"
            ] += 1
        for part in parts:
            if not isinstance(part, dict) and part.size < 6:
                found.left_out[f"polygon of {part.size // 2} points"] += 1
            else:
                shapes[annotation["image_id"]].append(
                    (found.use(categories[number]["name"], file), part)
                )
    used = {annotation["category_id"] for annotation in content["annotations"]}
    groups = {category.get("supercategory") for category in categories.values()}
    for number, category in sorted(categories.items()):
        is_heading = number == 0 and category["name"] in groups  # Roboflow's name for the project
        if number in used or not is_heading:
            colour = parse_colour(category.get("color", ""))
            found.declared.append(Entry(str(category["name"]), int(number), colour))
    listed = [image["id"] for image in content["images"]]
    if len(set(listed)) < len(listed):
        raise ValueError("two images have one id")
    if strays := shapes.keys() - listed:
        raise ValueError(f"image {strays.pop()!r} has shapes, but is not listed")
    for image in content["images"]:
        size = stated_size(file, image.get("height"), image.get("width"))
        draw = partial(_draw, shapes[image["id"]])
        found.images.append(
            Annotation(file=file, image_names=[str(image["file_name"])], draw=draw, size=size)
        )


def _packed(patch: Patch, size: Size) -> dict[str, Any]:
    """The patch's run lengths in the whole image, without making an array of that size."""
    from pycocotools.mask import frPyObjects

    columns, rows = np.nonzero(np.diff(patch.pixels.T, axis=1, prepend=False, append=False))
    changes = (columns + patch.corner[0]) * size[0] + rows + patch.corner[1]
    runs = np.diff(changes, prepend=0, append=size[0] * size[1]).tolist()
    packed = frPyObjects(dict(counts=runs, size=list(size)), *size)
    return dict(size=list(size), counts=packed["counts"].decode())


def entry(prediction: Prediction, file: Path) -> tuple[dict, list[dict]]:
    """One image, and its annotations: polygons, or run lengths where there is a hole."""
    size, patches = prediction.traced()
    numbers = {number: place for place, number in enumerate(drawn_classes(prediction.scheme), 1)}
    annotations = []
    for patch in patches:
        polygon = corner_polygon(patch)
        annotation = dict(
            category_id=numbers[patch.number],
            segmentation=_packed(patch, size) if polygon is None else [polygon.ravel().tolist()],
            area=int(patch.pixels.sum()),
            bbox=[*patch.corner.tolist(), *patch.pixels.shape[::-1]],
            iscrowd=0,
        )
        annotations.append(annotation)
    return dict(file_name=prediction.image_name, height=size[0], width=size[1]), annotations


def common_files(scheme: Scheme, entries: list[tuple[dict, list[dict]]]) -> dict[str, str]:
    """The one file."""
    images, annotations = [], list[dict]()
    for number, (image, own) in enumerate(entries, 1):
        images.append(dict(image, id=number))
        annotations += [
            dict(x, id=n, image_id=number) for n, x in enumerate(own, len(annotations) + 1)
        ]
    categories = [
        dict(id=number, name=name, supercategory="", color=colour)
        for number, (name, colour) in enumerate(drawn_classes(scheme).values(), 1)
    ]
    content = dict(
        info={}, licenses=[], categories=categories, images=images, annotations=annotations
    )
    return {"annotations.json": json.dumps(content)}
