"""Cutting scenes into tiles, and choosing what is held out for validation."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.images.scenes import LARGEST_WHOLE, Window, tiles_of
from mmseg_volo_lite.prepare.examples import Example
from mmseg_volo_lite.prepare.measuring import Tally

_FEW_SCENES = 9
_ENOUGH_TILES = 16
_SMALLEST_TILE, _LARGEST_TILE = 64, 1024


@dataclass
class Piece:
    """A written image of the data set: a whole example, or one tile of it."""

    example: Example
    name: str
    suffix: str
    window: Window
    tally: Tally
    split: str


def tiles_for(example: Example, images: int) -> list[Window]:
    """None for an image that stays whole. `images` is how many the data set has."""
    pixels = math.prod(example.size)
    is_scene = images == 1 or (example.grid and images <= _FEW_SCENES)
    if not is_scene and pixels <= LARGEST_WHOLE:
        return []
    side = np.clip(
        math.ceil(math.sqrt(pixels * images / _ENOUGH_TILES)), _SMALLEST_TILE, _LARGEST_TILE
    )
    tiles = tiles_of(
        example.size, min(side, math.ceil(max(example.size) / 2)) if images == 1 else side
    )
    return tiles if len(tiles) > 1 else []


def hold_out_by_name(examples: list[Example], fraction: float) -> None:
    """Move a share to "val", by a hash of the name: neither machine nor order changes it."""
    order = sorted(examples, key=lambda x: hashlib.sha256(x.name.encode(errors="replace")).digest())
    copies: dict[object, list[Example]] = {}  # of one image, which stay on one side
    for example in order:
        original, is_augmented, _ = example.image.name.partition(".rf.")  # as Roboflow names them
        key = original if is_augmented else example.fingerprint or example.name
        copies.setdefault(key, []).append(example)
    groups = list(copies.values()) if len(copies) > 1 else [[example] for example in order]
    wanted = max(round(fraction * len(examples)), 1)
    for group in groups[:-1]:
        if wanted > 0:
            wanted -= len(group)
            for example in group:
                example.split = "val"


def _centres(tiles: Sequence[Piece]) -> np.ndarray:
    """(N, 2): on the map if all lie on one, so that scenes of one place are held out together."""
    grids = [tile.example.grid for tile in tiles]
    middles = [[(axis.start + axis.stop) / 2 for axis in tile.window[::-1]] for tile in tiles]
    if all(grid and grids[0] and grid.crs == grids[0].crs for grid in grids):
        return np.array([grid.transform @ tuple(xy) for grid, xy in zip(grids, middles) if grid])
    return np.divide(middles, [tile.example.size[::-1] for tile in tiles])


def hold_out_by_place(tiles: Sequence[Piece], fraction: float, classes: int) -> None:
    """Move the tiles along one side to "val": the side that best keeps each class on both."""
    pixels = np.array([tile.tally.pixels[:classes] for tile in tiles])
    totals, best = pixels.sum(0), None
    places, spot_of = np.unique(_centres(tiles), axis=0, return_inverse=True)
    count = min(max(round(fraction * len(places)), 1), len(places) - 1)
    for keys in places.T, -places.T, places.T[::-1], -places.T[::-1]:
        is_held = np.isin(spot_of.ravel(), np.lexsort(keys)[:count])
        shares = pixels[is_held].sum(0)[totals > 0] / totals[totals > 0]
        faults = (np.sum(shares == 1), np.sum(shares == 0), np.abs(shares - fraction).sum())
        if not best or faults < best[0]:
            best = faults, is_held
    for tile, is_in_val in zip(tiles, best[1] if best else ()):
        tile.split = "val" if is_in_val else "train"


def check_splits_differ(examples: list[Example]) -> None:
    """Raise if a validation image is also trained on."""
    trained_on = {x.fingerprint: x.image for x in examples if x.split == "train"}
    faults = [
        f"{x.image} is the same image as {trained_on[x.fingerprint]}, which is trained on."
        for x in examples
        if x.split == "val" and x.fingerprint and x.fingerprint in trained_on
    ]
    if faults:
        advice = "That would flatter the validation score. Remove one of each, with its mask."
        raise UserError("\n".join([listing(faults, 5, "\n"), advice]))
