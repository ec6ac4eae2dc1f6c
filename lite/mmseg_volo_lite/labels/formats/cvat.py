"""CVAT's XML "for images", version 1.1."""

from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.labels.class_records import Entry, parse_colour
from mmseg_volo_lite.labels.formats.base import Annotation, Annotations, Numbers, Size, stated_size
from mmseg_volo_lite.labels.formats.drawing import (
    blank,
    box_corners,
    draw_ellipse,
    draw_polygon,
    places_in,
    runs_of,
)
from mmseg_volo_lite.labels.formats.tracing import Prediction, corner_polygon, drawn_classes
from mmseg_volo_lite.labels.scheme import Scheme

NAME, SUFFIX = "CVAT", None
_AREAS = ("polygon", "mask", "box", "ellipse")


def recognises(content: Any) -> bool:
    return isinstance(content, Element) and content.tag == "annotations"


def _draw_mask(canvas: np.ndarray, shape: Element, number: int) -> None:
    left, top, width, height = (
        int(float(shape.attrib[k])) for k in ("left", "top", "width", "height")
    )
    if width * height > 4 * canvas.size:
        raise ValueError(f"it holds a mask of {width}x{height} pixels")
    runs = [int(run) for run in shape.attrib["rle"].split(",")]
    if sum(runs) == (width + 1) * (height + 1):  # CVAT 2.3 stated each side one too small
        width, height = width + 1, height + 1
    rows, columns = np.divmod(places_in(runs, width * height), width) + np.array([[top], [left]])
    inside = (rows >= 0) & (rows < canvas.shape[0]) & (columns >= 0) & (columns < canvas.shape[1])
    canvas[rows[inside], columns[inside]] = number


def _draw_shape(canvas: np.ndarray, shape: Element, number: int) -> None:
    def values(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    degrees = float(shape.get("rotation", 0))
    if shape.tag == "polygon":
        draw_polygon(canvas, shape.attrib["points"].replace(";", ",").split(","), number)
    elif shape.tag == "box":
        box = values("xtl", "ytl", "xbr", "ybr")
        draw_polygon(canvas, box_corners(box, degrees, np.reshape(box, (2, 2)).mean(0)), number)
    elif shape.tag == "ellipse":
        draw_ellipse(canvas, values("cx", "cy"), values("rx", "ry"), degrees, number)
    else:
        _draw_mask(canvas, shape, number)


def _draw(shapes: list[Element], size: Size, numbers: Numbers, rest: int) -> np.ndarray:
    canvas = blank(size, rest)
    for shape in sorted(shapes, key=lambda shape: int(shape.get("z_order", 0))):
        _draw_shape(canvas, shape, numbers[shape.attrib["label"]])
    return canvas


def read(file: Path, content: Element, found: Annotations) -> None:
    """Add the file's images."""
    if content.find("track") is not None:
        raise UserError(f"{file} holds a video's tracks. Export it as 'CVAT for images'.")
    for label in content.iterfind("meta//labels/label"):
        if label.findtext("type", "any") in ("any", "rectangle", *_AREAS):
            colour = parse_colour(label.findtext("color", ""))
            found.declared.append(Entry(label.findtext("name", ""), colour=colour))
    for image in content.iterfind("image"):
        shapes = []
        for shape in image:
            if shape.tag in _AREAS and shape.get("points", ";;").count(";") > 1:
                found.use(shape.attrib["label"], file)
                shapes.append(shape)
            else:
                found.left_out[shape.tag] += 1
        size = stated_size(file, image.get("height"), image.get("width"))
        names = ["/".join(filter(None, (image.get("subset"), image.attrib["name"])))]
        found.images.append(
            Annotation(file=file, image_names=names, draw=partial(_draw, shapes), size=size)
        )


def entry(prediction: Prediction, file: Path) -> Element:
    """One image, with polygons, or masks where there is a hole."""
    (height, width), patches = prediction.traced()
    image = Element("image", name=prediction.image_name, width=str(width), height=str(height))
    for layer, patch in enumerate(patches):
        label = prediction.scheme.classes[patch.number]
        common = dict(label=label, source="auto", occluded="0", z_order=str(layer))
        if (polygon := corner_polygon(patch)) is not None:
            SubElement(
                image, "polygon", common, points=";".join(f"{x},{y}" for x, y in polygon.tolist())
            )
            continue
        box = zip(("left", "top", "width", "height"), (*patch.corner, *patch.pixels.shape[::-1]))
        runs = ", ".join(map(str, runs_of(patch.pixels.ravel())))
        SubElement(image, "mask", common | {key: str(value) for key, value in box}, rle=runs)
    return image


def common_files(scheme: Scheme, entries: list[Element]) -> dict[str, str]:
    """The one file."""
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    task = SubElement(SubElement(root, "meta"), "task")
    SubElement(task, "mode").text = "annotation"
    labels = SubElement(task, "labels")
    for name, colour in drawn_classes(scheme).values():
        label = SubElement(labels, "label")
        for key, text in dict(name=name, color="#" + bytes(colour).hex(), type="any").items():
            SubElement(label, key).text = text
        SubElement(label, "attributes")
    for number, image in enumerate(entries):
        image.set("id", str(number))
        root.append(image)
    indent(root)
    return {
        "annotations.xml": '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, "unicode")
    }
