"""The demo's data: discs, boxes and triangles on a mottled ground."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from mmseg_volo_lite.files import new_folder, write_json
from mmseg_volo_lite.labels.scheme import DESCRIPTION, Scheme

SHAPES = Scheme.from_meta(
    dict(
        classes=["ground", "disc", "box", "triangle"],
        palette=[[40, 40, 40], [230, 70, 60], [70, 200, 90], [70, 120, 240]],
    )
)


def draw_scene(seed: int, side: int = 128) -> tuple[np.ndarray, np.ndarray]:
    """A (side, side, 3) RGB image and its (side, side) labels, both uint8.

    Each kind of shape leans to a colour, but varies widely.
    """
    random = np.random.default_rng(seed)
    ground = random.normal(random.uniform(70, 170), 22, (6, 6, 3))
    image = cv2.resize(ground, (side, side), interpolation=cv2.INTER_CUBIC)
    labels = np.zeros((side, side), np.uint8)
    for kind in random.integers(1, 4, 5):
        corners = {1: 40, 2: 4, 3: 3}[int(kind)]
        angles = np.linspace(0, 2 * np.pi, corners, endpoint=False) + random.uniform(0, 7)
        outline = random.uniform(14, 28) * np.stack([np.cos(angles), np.sin(angles)], 1)
        shape = np.zeros_like(labels)
        cv2.fillPoly(shape, [(outline + random.uniform(10, side - 10, 2)).astype(np.int32)], 1)
        labels[shape > 0] = kind
        image[shape > 0] = random.normal(SHAPES.palette[kind], 30)
    return (image + random.normal(0, 8, image.shape)).clip(0, 255).astype(np.uint8), labels


def write_shapes(root: Path, train: int = 200, val: int = 25) -> None:
    """Write a prepared data set with this many scenes in each split. They never differ."""
    with new_folder(root) as folder:
        for seed in range(train + val):
            split = "train" if seed < train else "val"
            image, labels = draw_scene(seed)
            (folder / "images" / split).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"images/{split}/{seed:03}.png", compress_level=1)
            SHAPES.write_mask(folder / f"labels/{split}/{seed:03}.png", labels)
        write_json(folder / DESCRIPTION, dict(classes=SHAPES.classes, palette=SHAPES.palette))
