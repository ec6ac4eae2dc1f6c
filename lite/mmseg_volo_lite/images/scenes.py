"""An image as `prepare` reads it: whole, or window by window, to be cut into tiles."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmseg_volo_lite.files import replacing_path
from mmseg_volo_lite.images.decoding import MAX_VALUES, Decoded, decode, tiff_header, upright
from mmseg_volo_lite.images.pictures import (
    check_scene_size,
    hidden_in,
    lies_as_stored,
    with_no_data,
)
from mmseg_volo_lite.images.places import opened_raster, using_gdal
from mmseg_volo_lite.images.reading import ImageFormat, colour_bands, gaps_in

LARGEST_WHOLE = 64 * 10**6  # pixels


class Window(NamedTuple):
    """A part of an image. It indexes an (H, W, ...) array."""

    rows: slice
    columns: slice

    @classmethod
    def whole(cls, size: tuple[int, ...]) -> "Window":
        return cls(slice(0, size[0]), slice(0, size[1]))

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(axis.stop - axis.start for axis in self)

    @property
    def ranges(self) -> tuple[tuple[int, int], ...]:
        """As rasterio takes a window."""
        return tuple((axis.start, axis.stop) for axis in self)


def tiles_of(size: tuple[int, ...], side: int) -> list[Window]:
    """Windows of nearly one size, and at most `side`, that cover an image once."""
    edges = (np.linspace(0, n, math.ceil(n / side) + 1).round().astype(int).tolist() for n in size)
    return [
        Window(*both) for both in product(*([slice(*x) for x in pairwise(own)] for own in edges))
    ]


class Grid(NamedTuple):
    """Where an image's pixels lie on a map."""

    crs: Any
    transform: Any

    @classmethod
    def of(cls, raster: Any) -> "Grid | None":
        has_grid = raster and not raster.transform.is_identity
        return cls(raster.crs, raster.transform) if has_grid else None


class Source:
    """An opened image.

    Attributes:
        size: (height, width), upright.
        decoded: all of it, or just the header of a TIFF that stays on disk.
    """

    def __init__(self, path: Path, raster: Any, in_windows: bool) -> None:
        self.path, self.raster, self.grid = path, raster, Grid.of(raster)
        is_large = raster and (
            in_windows
            or math.prod(raster.shape) > LARGEST_WHOLE
            or math.prod(raster.shape) * raster.count > MAX_VALUES
        )
        header = tiff_header(path) if is_large and raster.driver == "GTiff" else None
        self.decoded, self._is_on_disk = with_no_data(header or decode(path), raster), bool(header)
        if header:
            check_scene_size(path, raster)
        elif self.grid and not lies_as_stored(self.decoded, raster):
            self.grid = None
        pixels = upright(self.decoded.pixels, self.decoded.orientation)
        self.size: tuple[int, ...] = raster.shape if header else pixels.shape[:2]

    def read(self, window: Window) -> Decoded:
        """That part, upright."""
        if not self._is_on_disk:
            pixels = upright(self.decoded.pixels, self.decoded.orientation)[window]
            return replace(self.decoded, pixels=pixels, orientation=1)
        with using_gdal(self.path, "read"):
            return replace(
                self.decoded, pixels=np.moveaxis(self.raster.read(window=window.ranges), 0, 2)
            )

    def _hidden(self, window: Window, wanted: ImageFormat) -> np.ndarray | None:
        with using_gdal(self.path, "read"):
            return hidden_in(self.raster, wanted, window.ranges) if self.grid else None

    def gaps(self, window: Window, part: Decoded, wanted: ImageFormat) -> np.ndarray:
        """(h, w): the pixels of `part`, which is `read(window)`, that have no data in any band."""
        marked, hidden = gaps_in(colour_bands(part), part), self._hidden(window, wanted)
        gaps = np.zeros(window.size, bool) if marked is None else np.asarray(marked.all(2))
        return gaps if hidden is None else gaps | hidden

    def write_tile(self, path: Path, window: Window, part: Decoded, wanted: ImageFormat) -> None:
        """Save `part`, which is `read(window)`, as a TIFF that reads as that part of the image."""
        has_alpha = part.alpha and part.alpha_may_be_data
        planes = np.moveaxis(colour_bands(part, keep_alpha=has_alpha), 2, 0)
        settings: dict[str, Any] = dict(
            count=len(planes), dtype=planes.dtype, compress="deflate", zlevel=1
        )
        settings |= dict(photometric="rgb" if len(planes) - has_alpha == 3 else "minisblack")
        settings |= dict(alpha="yes") if has_alpha else {}
        masked = None if has_alpha else self._hidden(window, wanted)
        if part.palette is not None or part.white:  # the stored numbers are gone
            masked = self.gaps(window, part, wanted)
        elif part.no_data != Decoded.no_data:
            limits = np.finfo(np.float32)
            settings["nodata"] = float(np.clip(part.no_data, limits.min, limits.max))
        with using_gdal(path, "written") as rasterio, replacing_path(path) as partial:
            if self.grid:
                shift = rasterio.Affine.translation(window.columns.start, window.rows.start)
                settings |= dict(crs=self.grid.crs, transform=self.grid.transform @ shift)
            with rasterio.open(partial, "w", "GTiff", *window.size[::-1], **settings) as tile:
                tile.write(planes)
                if masked is not None and masked.any():
                    tile.write_mask(~masked)
            tiff_header(partial)  # GDAL does not report a disk that fills up while it closes a file


@contextmanager
def opened_source(path: Path, *, in_windows: bool = False) -> Iterator[Source]:
    """A TIFF that is large, or wanted `in_windows`, stays on disk while the context lasts."""
    with opened_raster(path) as raster:
        yield Source(path, raster, in_windows)
