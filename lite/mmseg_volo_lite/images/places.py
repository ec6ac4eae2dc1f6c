"""Where an image lies on the map. rasterio is imported only for files that can say so."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import spelt_in_utf8
from mmseg_volo_lite.images.decoding import is_jpeg_2000, is_tiff

_CACHE_BYTES = 2**27  # GDAL would take a twentieth of the machine's memory
_METRES_PER_DEGREE = 111_195
_DRIVERS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP"}


@dataclass(frozen=True)
class Place:
    """An image's georeferencing: a transform, control points or a sensor model."""

    settings: dict[str, Any]  # for `rasterio.open`, to write a file in the same place
    resolution: tuple[float, float] | None  # metres per pixel, down and across, if it can be told


def sidecars_of(path: Path) -> list[Path]:
    """The files beside an image that say where it lies."""
    suffix = path.suffix.lower()
    world_files = (f".{suffix[1:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    names = {path.stem + ending for own in world_files for ending in (own, own.upper())}
    sidecars = map(path.with_name, sorted({*names, f"{path.name}.aux.xml"}))
    return [sidecar for sidecar in sidecars if sidecar.is_file()]


def _driver_for(path: Path) -> str | None:
    """GDAL is told the format: some that it would guess can point to other files or to servers."""
    with path.open("rb") as file:
        start = file.read(8)
    if is_tiff(start):
        return "GTiff"
    if is_jpeg_2000(start):
        return "JP2OpenJPEG"
    driver = _DRIVERS.get(path.suffix.lower())
    return driver if driver and sidecars_of(path) else None


@contextmanager
def using_gdal(path: Path, doing: str) -> Iterator[Any]:
    """rasterio, with a small cache, and with its errors as `UserError`s that name `path`."""
    import rasterio

    try:
        with rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES), warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            yield rasterio
    except (rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError) as error:
        raise UserError(f"{path} cannot be {doing} ({error.__cause__ or error}).") from error


@contextmanager
def opened_raster(path: Path) -> Iterator[Any]:
    """The file as a rasterio data set, or None if it is of a kind that has no place."""
    if not path.is_file() or not (driver := _driver_for(path)):
        yield None
        return
    with using_gdal(path, "read") as rasterio, spelt_in_utf8(path) as alias:
        try:
            raster = rasterio.open(alias, driver=driver)
        except rasterio.errors.RasterioIOError:
            yield None  # our own decoders read it, or say what is wrong with it
            return
        with raster:
            yield raster


def _resolution(crs: Any, transform: Any, size: tuple[int, int]) -> tuple[float, float] | None:
    """Measured on the globe, at the image's centre, since a map's own units can be stretched."""
    from rasterio import warp
    from rasterio._err import CPLE_BaseError
    from rasterio.transform import xy

    if not crs or not (crs.is_geographic or crs.is_projected):
        return None
    row, column = size[0] / 2, size[1] / 2
    xs, ys = xy(transform, [row, row + 1, row], [column, column, column + 1])
    try:
        longitudes, latitudes = warp.transform(crs, "EPSG:4326", xs, ys)
    except CPLE_BaseError:  # another planet, or coordinates that the projection does not have
        return None
    if not all(abs(latitude) <= 90 for latitude in latitudes):  # metres that are called degrees
        return None
    narrowing = math.cos(math.radians(latitudes[0]))
    down, across = (
        _METRES_PER_DEGREE
        * math.hypot(north - latitudes[0], math.remainder(east - longitudes[0], 360) * narrowing)
        for east, north in zip(longitudes[1:], latitudes[1:])
    )
    return (down, across) if 0 < down * across < math.inf else None


def place_of(raster: Any) -> Place | None:
    """From the result of `opened_raster`. None if the image is not georeferenced."""
    if raster is None:
        return None
    from rasterio.crs import CRS
    from rasterio.transform import from_gcps

    points, points_crs = raster.gcps
    settings: dict[str, Any] = dict(rpcs=raster.rpcs) if raster.rpcs else {}
    if not raster.transform.is_identity:
        settings |= dict(crs=raster.crs, transform=raster.transform)
        return Place(settings, _resolution(raster.crs, raster.transform, raster.shape))
    if points:
        settings |= dict(crs=points_crs or CRS(), gcps=points)  # rasterio cannot write None
        return Place(settings, _resolution(points_crs, from_gcps(points), raster.shape))
    return Place(settings, None) if settings else None


def read_place(path: Path) -> Place | None:
    """Where the image in this file lies, from its header."""
    with opened_raster(path) as raster:
        return place_of(raster)
