"""Making inputs for `prepare`, and reading its results."""

import json
import re
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

from tests.running import run


def prepared(*words, out="out"):
    """Run `prepare`. Gives each image's labels as class names, with tiles put back together."""
    assert run("prepare", *words, "--out", out) == 0
    return names_in(Path(out))


def names_in(root):
    classes = json.loads((root / "dataset.json").read_text())["classes"]
    table = np.array([*classes, *["(ignored)"] * (256 - len(classes))], object)
    parts = {}
    for file in root.glob("labels/*/**/*.png"):
        name, top, left = re.fullmatch(r"(.*?)(?:_y(\d+)_x(\d+))?", file.stem).groups(0)
        parts.setdefault(name, []).append((int(top), int(left), np.array(Image.open(file))))
    whole = {}
    for name, tiles in parts.items():
        size = np.max([np.add((top, left), tile.shape) for top, left, tile in tiles], 0)
        labels, covered = np.full(size, 255), np.zeros(size, int)
        for top, left, tile in tiles:
            window = np.s_[top : top + tile.shape[0], left : left + tile.shape[1]]
            labels[window] = tile
            covered[window] += 1
        assert covered.max() == 1
        whole[name] = table[labels]
    return whole


def photos(folder, *names, size=(40, 60)):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        noise = np.random.default_rng(list(f"{folder}{name}".encode())).integers(
            256, size=(*size, 3)
        )
        Image.fromarray(noise.astype(np.uint8)).save(Path(folder, name))


def geotiff(path, planes, pixel=2.0, west=500_000, crs="EPSG:32632", **settings):
    planes = planes.reshape(-1, *planes.shape[-2:])
    place = dict(crs=crs, transform=rasterio.Affine(pixel, 0, west, 0, -pixel, 5_000_000))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path,
        "w",
        "GTiff",
        *planes.shape[:0:-1],
        len(planes),
        dtype=planes.dtype,
        **place,
        **settings,
    ) as file:
        file.write(planes)
