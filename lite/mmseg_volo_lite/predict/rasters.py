"""Masks of scenes and of georeferenced images, written in strips through rasterio."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmseg_volo_lite.files import WriteError, replacing_path
from mmseg_volo_lite.images.places import Place, using_gdal
from mmseg_volo_lite.labels.scheme import Scheme

TILE = 256
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Coding:
    """How a raster stores a map of bytes, in which `IGNORED` may mark the gaps."""

    table: np.ndarray  # (256,): the stored value of each byte
    no_data: int | None = None
    colours: Mapping[int, Sequence[int]] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)


CONFIDENCE = Coding(np.arange(256, dtype=np.uint8), no_data=0)  # the best class always has more


def class_coding(scheme: Scheme, values: Sequence[int]) -> Coding:
    """Classes as these values, with their names and colours. Gaps get a value that none has."""
    dtype = np.result_type(*(np.min_scalar_type(value) for value in values))
    dtype = np.dtype("int16") if dtype == np.int8 else dtype
    no_data = np.iinfo(dtype).max
    while no_data in values:
        no_data -= 1
    table = np.full(256, no_data, dtype)
    table[: len(values)] = values
    colours = dict(zip(values, scheme.palette)) if dtype in (np.uint8, np.uint16) else {}
    tags = {f"CLASS_{value}": name for value, name in zip(values, scheme.classes)}
    return Coding(table, no_data, colours, tags | dict(CLASS_VALUES=json.dumps(list(values))))


@contextmanager
def writing_raster(
    path: Path, size: Sequence[int], place: Place | None, coding: Coding, note: str
) -> Iterator[Callable[[int, np.ndarray], None]]:
    """Gives `write(top, rows)`. The file, a GeoTIFF or a PNG by its suffix, appears once whole."""
    settings = dict(height=size[0], width=size[1], count=1, dtype=coding.table.dtype)
    settings |= dict(tiled=True, blockxsize=TILE, blockysize=TILE, compress="deflate")
    settings |= dict(driver="GTiff", bigtiff="if_safer")
    if place:
        settings |= dict(place.settings, nodata=coding.no_data)
    with replacing_path(path) as partial, using_gdal(path, "written") as rasterio:
        tiff = partial.with_suffix(".tif")
        with rasterio.open(tiff, "w", **settings) as raster:
            raster.update_tags(TIFFTAG_IMAGEDESCRIPTION=note, **coding.tags)
            raster.update_tags(1, **coding.tags)
            if coding.colours:
                raster.write_colormap(1, {value: tuple(x) for value, x in coding.colours.items()})

            def write(top: int, rows: np.ndarray) -> None:
                window = (top, top + len(rows)), (0, size[1])
                raster.write(coding.table[rows], 1, window=window)

            yield write
        # GDAL does not report a disk that fills up while it closes a file.
        try:
            with rasterio.open(tiff, driver="GTiff") as raster:
                raster.checksum(1)
        except rasterio.errors.RasterioIOError as error:
            raise WriteError.at(path) from error
        if tiff != partial:  # a PNG can be written only as a copy
            from rasterio.shutil import copy

            with rasterio.open(tiff, driver="GTiff") as raster:
                copy(raster, partial, driver="PNG", comment=note, zlevel=3)
    if (overviews := path.with_name(f"{path.name}.ovr")).exists():
        _log.warning("%s shows an earlier prediction when you zoom out. Delete it.", overviews)
