"""Label Studio's JSON and JSON-MIN. Coordinates are percentages of the image's sides."""

import base64
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from mmseg_volo_lite.labels.formats.base import Annotation, Annotations, Numbers, Size, stated_size
from mmseg_volo_lite.labels.formats.drawing import blank, box_corners, draw_ellipse, draw_polygon

NAME = "Label Studio"
_OUTLINE_KEYS = ("points", "rle", "imageDataURL", "x", "y", "width", "height", "radiusX")


def _is_task(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    has_work = bool(item.keys() & {"annotations", "completions"})
    return ("data" in item and has_work) or item.keys() >= {"annotation_id", "annotator"}


def recognises(content: Any) -> bool:
    return any(map(_is_task, content if isinstance(content, list) else [content]))


def _brush_alpha(packed: list[int], size: Size) -> np.ndarray:
    """(H, W). The stream has a header, then runs and literal stretches of RGBA values, in bits."""
    bits, place = "".join(f"{byte:08b}" for byte in packed), 0

    def take(count: int) -> int:
        nonlocal place
        place += count
        return int(bits[place - count : place], 2)

    total, word = take(32), take(5) + 1
    length_sizes = [take(4) + 1 for _ in range(4)]
    if total != 4 * size[0] * size[1]:
        raise ValueError(f"a brush mask has {total // 4} pixels, unlike its image")
    values, done = np.zeros(total, np.uint8), 0
    while done < total:
        is_run = take(1)
        length = take(length_sizes[take(2)]) + 1
        values[done : done + length] = take(word) if is_run else [take(word) for _ in range(length)]
        done += length
    return values[3::4].reshape(size)


def _kind(region: dict) -> str | None:
    """None for one that covers no area."""
    if len(region.get("points") or ()) > 2:
        return "polygon"
    if "imageDataURL" in region:
        return "bitmask"
    if "rle" in region:
        return "brush"
    if "radiusX" in region:
        return "ellipse"
    return "rectangle" if "height" in region else None


def _draw_region(canvas: np.ndarray, region: dict, number: int) -> None:
    kind, per_percent = _kind(region), np.array(canvas.shape[::-1]) / 100

    def pixels(*keys: str) -> np.ndarray:
        return per_percent * [region[key] for key in keys]

    if kind == "polygon":
        draw_polygon(canvas, per_percent * region["points"], number)
    elif kind == "brush":
        alpha = _brush_alpha(region["rle"], canvas.shape)
        canvas[alpha > alpha.max() // 2] = number  # a stroke's edge fades out
    elif kind == "bitmask":
        content = base64.b64decode(region["imageDataURL"].partition(",")[2])
        layer = Image.open(io.BytesIO(content), formats=["PNG"])
        if layer.size != canvas.shape[::-1]:
            raise ValueError(f"a bitmask has {layer.width}x{layer.height} pixels, unlike its image")
        shown = (
            layer.convert("RGBA").getchannel("A")
            if layer.has_transparency_data
            else layer.convert("L")
        )
        canvas[np.asarray(shown) > 0] = number
    elif kind == "ellipse":
        centre, radii = pixels("x", "y").tolist(), pixels("radiusX", "radiusY").tolist()
        draw_ellipse(canvas, centre, radii, region.get("rotation", 0), number)
    else:
        corner = pixels("x", "y")
        box = [*corner, *(corner + pixels("width", "height"))]
        draw_polygon(canvas, box_corners(box, region.get("rotation", 0), corner.tolist()), number)


def _draw(regions: list[tuple[str, dict]], size: Size, numbers: Numbers, rest: int) -> np.ndarray:
    canvas = blank(size, rest)
    for label, region in regions:
        _draw_region(canvas, region, numbers[label])
    return canvas


def _time_of(work: dict) -> str:
    return work.get("updated_at") or ""


def _regions(task: dict, found: Annotations) -> list[dict] | None:
    """As JSON-MIN has them. None if the task was skipped, or not reached."""
    if "data" not in task:
        lists = (value for value in task.values() if isinstance(value, list))
        by_outline: dict[str, dict] = {}  # an outline and its label may be in two lists
        for x in (x for items in lists for x in items if isinstance(x, dict)):
            if "original_width" in x:
                outline = repr([x.get(key) for key in _OUTLINE_KEYS])
                by_outline.setdefault(outline, {}).update(x)
        return list(by_outline.values()) if task.get("annotation_id") else None
    done = task.get("annotations") or task.get("completions") or []
    done = [work for work in done if not work.get("was_cancelled")]
    note = "Of a task's several annotations, its ground truth is taken, or else its latest."
    if len(done) > 1 and note not in found.notes:
        found.notes.append(note)
    if not done:
        return None
    chosen = max(done, key=lambda work: (bool(work.get("ground_truth")), _time_of(work)))
    by_id: dict[object, dict] = {}  # a region's outline and its label may be two results
    for place, result in enumerate(chosen["result"]):
        by_id.setdefault(result.get("id", place), {}).update(result, **result.get("value", {}))
    return list(by_id.values())


def _image_names(task: dict) -> Iterator[str]:
    fields = task.get("data", task)
    for text in task.get("file_upload"), fields.get("image"), *fields.values():
        if isinstance(text, str):
            path = unquote(text.rpartition("?d=")[2].partition("?")[0])  # ?d= is for local files
            yield from (text, path)


def read(file: Path, content: Any, found: Annotations) -> None:
    """Add the file's tasks."""
    rows = sorted(content if isinstance(content, list) else [content], key=_time_of)
    # JSON-MIN has a row for each annotation. The latest of a task stays.
    for task in {
        id(row) if "data" in row else row.get("id", id(row)): row for row in rows
    }.values():
        regions, areas, size = _regions(task, found), [], None
        for region in regions or []:
            labels = [x for key, own in region.items() if key.endswith("labels") for x in own]
            if not _kind(region):
                found.left_out[region.get("type", "point")] += 1
                continue
            if len(labels) != 1:
                raise ValueError(
                    f"a region of task {task.get('id')} has {len(labels)} labels, not one"
                )
            areas.append((found.use(labels[0], file), region))
            size = stated_size(file, region.get("original_height"), region.get("original_width"))
        draw = None if regions is None else partial(_draw, areas)
        found.images.append(
            Annotation(file=file, image_names=[*_image_names(task)], draw=draw, size=size)
        )
