"""`prepare` on LabelMe's files beside LabelMe's own converter, which must be installed."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.timing import Row, take_turns
from mmseg_volo_lite.prepare.dataset import prepare

LABELS = {"_background_": 0, "cat": 1, "dog": 2, "bird": 3}


def write_annotated(folder: Path, count: int) -> None:
    """500x375 photos, each with eight polygons of 24 points."""
    folder.mkdir()
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    for index in range(count):
        random = np.random.default_rng(index)
        blotches = random.integers(256, size=(75, 100, 3), dtype=np.uint8)
        cv2.imwrite(str(folder / f"{index}.jpg"), cv2.resize(blotches, (500, 375)))
        shapes = []
        for label in random.choice(list(LABELS)[1:], 8):
            spokes = random.uniform(30, 70, (24, 1)) * np.column_stack(
                [np.cos(angles), np.sin(angles)]
            )
            points = spokes + random.uniform(70, 300, 2)
            shapes.append(dict(label=label, points=points.tolist(), shape_type="polygon"))
        content = dict(shapes=shapes, imagePath=f"{index}.jpg", imageData=None)
        (folder / f"{index}.json").write_text(json.dumps(content))


def convert_with_labelme(folder: Path, out: Path) -> None:
    """The work of its `labelme2voc.py` with all optional outputs off."""
    import labelme

    out.mkdir()
    for path in folder.glob("*.json"):
        file = labelme.LabelFile(filename=str(path))
        image = labelme.utils.img_data_to_arr(file.image_data)
        Image.fromarray(image).save(out / f"{path.stem}.jpg")
        classes, _ = labelme.utils.shapes_to_label(image.shape, file.shapes, LABELS)
        labelme.utils.lblsave(str(out / f"{path.stem}.png"), classes.astype(np.uint8))


def preparing() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        write_annotated(folder := Path(scratch, "annotated"), 1000)
        outs = [Path(scratch, name) for name in ("theirs", "ours")]
        times = take_turns(
            lambda: convert_with_labelme(folder, outs[0]),
            lambda: prepare(folder, folder, outs[1]),
            rounds=1,
            warm_up=0,
        )
        yield Row("prepare, 1,000 LabelMe files", *times)
