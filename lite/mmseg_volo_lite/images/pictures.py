"""An image file as a model takes it: in memory, or, for a large TIFF, read in strips."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.decoding import MAX_BANDS, MAX_PIXELS, Decoded, decode, tiff_header
from mmseg_volo_lite.images.places import Place, opened_raster, place_of, using_gdal
from mmseg_volo_lite.images.reading import ImageFormat, conform, conform_array

MAX_SIDE = 2**18  # of a scene
_MOST_VALUES_IN_A_ROW = 2**21


class Picture:
    """Pixel values as a model takes them: in the file's band order, with gaps filled.

    Args:
        pixels: (H, W, bands).
        gaps: (H, W, bands or 1), true where the file has no data.
    """

    place: Place | None = None

    def __init__(self, pixels: np.ndarray, gaps: np.ndarray | None = None) -> None:
        self.pixels: np.ndarray | None = pixels
        self.size: tuple[int, ...] = pixels.shape[:2]
        self._gaps = gaps

    def _read(self, top: int, bottom: int) -> tuple[np.ndarray, np.ndarray | None]:
        assert self.pixels is not None
        return self.pixels[top:bottom], None if self._gaps is None else self._gaps[top:bottom]

    def rows(self, top: int, bottom: int) -> np.ndarray:
        """(bottom - top, W, bands)."""
        return self._read(top, bottom)[0]

    def rows_and_gaps(self, top: int, bottom: int) -> tuple[np.ndarray, np.ndarray]:
        """These rows, and (bottom - top, W) flags for the pixels with no data in any band."""
        pixels, gaps = self._read(top, bottom)
        if gaps is None:
            return pixels, np.zeros(pixels.shape[:2], bool)
        return pixels, np.asarray(gaps.all(2))


def hidden_in(raster: Any, wanted: ImageFormat, window: Any = None) -> np.ndarray | None:
    """(rows, W), true where an alpha band or a mask says that a map has no data."""
    flags = {flag.name for flag in raster.mask_flag_enums[0]}
    is_data = "alpha" in flags and raster.count == wanted.bands  # near-infrared is often so named
    if "per_dataset" not in flags or is_data:
        return None
    return raster.read_masks(1, window=window) == 0


def with_no_data(decoded: Decoded, raster: Any) -> Decoded:
    """GDAL also finds a no-data value that is declared in an .aux.xml file."""
    if raster and raster.nodata is not None and raster.driver in ("GTiff", "JP2OpenJPEG"):
        return replace(decoded, no_data=raster.nodata)
    return decoded


def lies_as_stored(decoded: Decoded, raster: Any) -> bool:
    """Whether our decoder and GDAL agree on which way up the pixels lie."""
    return decoded.orientation == 1 and decoded.pixels.shape[:2] == raster.shape


def check_scene_size(path: Path, raster: Any) -> None:
    """Raise if an image is too large even to be read in strips."""
    height, width, bands = raster.height, raster.width, raster.count
    if max(height, width) > MAX_SIDE or width * bands > _MOST_VALUES_IN_A_ROW or bands > MAX_BANDS:
        raise UserError(
            f"{path} is {width}x{height} pixels in {bands} bands. The limits are {MAX_SIDE:,} "
            f"pixels a side, {MAX_BANDS} bands and {_MOST_VALUES_IN_A_ROW:,} values in a row."
        )


class _Scene(Picture):
    """A picture that stays on disk."""

    def __init__(
        self, path: Path, raster: Any, header: Decoded, wanted: ImageFormat, place: Place | None
    ) -> None:
        self.pixels, self.size, self.place = None, raster.shape, place
        self._wanted = replace(wanted, peaks=None)
        self._path, self._raster, self._header = path, raster, header
        check_scene_size(path, raster)
        height = raster.height
        # The range of values is judged once, for the whole scene: a strip may be all cloud.
        tops = range(height // 32, height, max(height // 16, 1))
        rows, flags = zip(*(self._stored(top, top + 1) for top in tops))
        hidden = None if flags[0] is None else np.concatenate(flags)
        conform(replace(header, pixels=np.concatenate(rows)), wanted, path, hidden)

    def _stored(self, top: int, bottom: int) -> tuple[np.ndarray, np.ndarray | None]:
        """(rows, W, bands) as the file holds them, and `hidden_in` for them."""
        window = (top, bottom), (0, self.size[1])
        with using_gdal(self._path, "read"):  # or the mask that is being written gets the blame
            planes = self._raster.read(window=window)
            hidden = hidden_in(self._raster, self._wanted, window) if self.place else None
        return np.moveaxis(planes, 0, 2), hidden

    def _read(self, top: int, bottom: int) -> tuple[np.ndarray, np.ndarray | None]:
        pixels, hidden = self._stored(top, bottom)
        return conform(replace(self._header, pixels=pixels), self._wanted, self._path, hidden)


@contextmanager
def opened_picture(path: Path, wanted: ImageFormat, most_values: int) -> Iterator[Picture]:
    """A TIFF with more than `most_values` values is read in strips, while the context lasts."""
    with opened_raster(path) as raster:
        header = None
        if raster and raster.driver == "GTiff":
            pixels = raster.height * raster.width
            if pixels * raster.count > most_values or pixels > MAX_PIXELS:
                header = tiff_header(path)
        decoded = with_no_data(header or decode(path), raster)
        place = place_of(raster)
        if header:
            yield _Scene(path, raster, decoded, wanted, place)
            return
        if place and not lies_as_stored(decoded, raster):
            raise UserError(
                f"{path} is georeferenced, but a tag turns it or its bands lie on another axis, so "
                "its mask would be misplaced. Save it again with GDAL."
            )
        hidden = hidden_in(raster, wanted) if place else None
        picture = Picture(*conform(decoded, wanted, path, hidden))
        picture.place = place
        del decoded  # the stored pixels are not held beside their conformed copy
        yield picture


def read_image(source: Path | np.ndarray, wanted: ImageFormat) -> np.ndarray:
    """A `Picture`'s pixels, with three bands reversed (BGR), as stock pipelines expect."""
    if isinstance(source, np.ndarray):
        pixels, _ = conform_array(source, wanted)
    else:
        with opened_raster(source) as raster:
            decoded = with_no_data(decode(source), raster)
            hidden = hidden_in(raster, wanted) if raster else None
            if hidden is not None and not (place_of(raster) and lies_as_stored(decoded, raster)):
                hidden = None  # a photo's transparency marks no gaps
        pixels, _ = conform(decoded, wanted, source, hidden)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if wanted.bands == 3 else pixels
