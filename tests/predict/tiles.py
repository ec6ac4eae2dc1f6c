"""Generated tiles and mosaics, on a map."""

import numpy as np
import rasterio
from rasterio.transform import from_origin

from mmseg_volo_lite.prepare.shapes import draw_scene

VALUES = np.array([10, 20, 30, 300], np.uint16)
NAMES = ["ground", "disc & <co>", "box", "triangle"]


def save(path, pixels, metres=0.5, **settings):
    planes = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    count, height, width = planes.shape
    settings |= dict(crs="EPSG:32633", transform=from_origin(5e5, 6e6, metres, metres))
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=planes.dtype, **settings
    ) as f:
        f.write(planes)
    return path


def mosaic(side):
    """An image and its labels, from side x side tiles that no run has seen."""
    tiles = [[draw_scene(1000 + side * y + x) for x in range(side)] for y in range(side)]
    return [np.vstack([np.hstack([tile[i] for tile in row]) for row in tiles]) for i in (0, 1)]


def miou(mask, labels):
    return 100 * np.mean(
        [
            ((mask == c) & (labels == c)).sum() / ((mask == c) | (labels == c)).sum()
            for c in range(4)
        ]
    )
