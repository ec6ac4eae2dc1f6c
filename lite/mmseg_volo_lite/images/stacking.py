"""`stack`: one image from bands that are kept in separate files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import distinct_stems, image_files, is_vacant, new_folder, replacing_path
from mmseg_volo_lite.images.decoding import Decoded, tiff_header
from mmseg_volo_lite.images.places import using_gdal
from mmseg_volo_lite.images.reading import colour_bands
from mmseg_volo_lite.images.scenes import Source, Window, opened_source
from mmseg_volo_lite.parallel import all_of

_USUAL_BANDS = r"b(?:and)?_?\d+a?|red|green|blue|nir\d*|swir\d*|rededge\d*|vv|vh|hh|hv"
_RESOLUTION = re.compile(r"[_. -]\d\dm$")  # as Sentinel-2 ends its names


def _band_and_rest(path: Path, bands: str) -> tuple[str, Path] | None:
    """The band that a file is named after, and its path without that."""
    word = re.compile(rf"[_. -]?(?<![a-z0-9])({bands})(?![a-z0-9])", re.IGNORECASE)
    if found := [*word.finditer(path.stem)]:
        rest = path.stem[: found[-1].start()] + path.stem[found[-1].end() :]
        folder = path.parents[1] if re.fullmatch(r"R\d\dm", path.parent.name) else path.parent
        name = _RESOLUTION.sub("", rest).strip("_. -") or folder.absolute().name
        return found[-1][1].casefold(), folder / f"{name}.tif"
    if in_folder := word.search(path.parent.name):
        return in_folder[1].casefold(), path.parents[
            1
        ] / f"{_RESOLUTION.sub('', word.sub('', path.stem))}.tif"
    return None


def check_not_bands(images: Sequence[Path]) -> None:
    """Raise if these images of one band and one place are named like the bands of one scene."""
    bands = defaultdict(list)
    for found in filter(None, (_band_and_rest(image, _USUAL_BANDS) for image in images)):
        bands[found[1]].append(found[0])
    if named := next((own for own in bands.values() if len(own) > 1), None):
        raise UserError(
            f"{images[0].parent} seems to hold the bands of a scene. Join them first: mmseg-volo "
            f"stack {images[0].parent} --bands {' '.join(named)} --out stacked/"
        )


def _covers(one: Source, other: Source) -> bool:
    """Whether two images show the same ground, to half a pixel of the second."""
    if not (one.grid and other.grid):
        return one.size == other.size
    to_other = ~other.grid.transform @ one.grid.transform
    corners = np.array([to_other @ (0, 0), to_other @ one.size[::-1]])
    return one.grid.crs == other.grid.crs and np.allclose(
        corners, [(0, 0), other.size[::-1]], 0, 0.5
    )


def _planes(source: Source, window: Window, size: tuple[int, ...]) -> np.ndarray:
    """(bands, h, w) for a window of an image of `size`. A coarser band's pixels are repeated."""
    rows, columns = (
        ((np.arange(axis.start, axis.stop) + 0.5) * own / wanted).astype(int)
        for axis, own, wanted in zip(window, source.size, size)
    )
    part = source.read(Window(slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))
    return np.moveaxis(colour_bands(part), 2, 0)[:, rows - rows[0]][:, :, columns - columns[0]]


def _write(files: Sequence[Path], out: Path) -> None:
    with ExitStack() as stack:
        sources = [stack.enter_context(opened_source(file, in_windows=True)) for file in files]
        finest = max(sources, key=lambda source: source.size)
        for source in sources:
            if not _covers(finest, source) or str(source.decoded.no_data) != str(
                finest.decoded.no_data
            ):
                raise UserError(
                    f"{source.path} and {finest.path} differ in their extent, CRS or no-data value."
                )
        samples = [_planes(source, Window.whole((1, 1)), finest.size) for source in sources]
        settings: dict[str, Any] = dict(
            count=sum(map(len, samples)), dtype=np.result_type(*samples)
        )
        settings |= dict(
            photometric="minisblack", tiled=True, compress="deflate", zlevel=1, bigtiff="if_safer"
        )
        settings |= finest.grid._asdict() if finest.grid else {}
        settings |= (
            {} if finest.decoded.no_data == Decoded.no_data else dict(nodata=finest.decoded.no_data)
        )
        with using_gdal(out, "written") as rasterio, replacing_path(out) as partial:
            with rasterio.open(partial, "w", "GTiff", *finest.size[::-1], **settings) as stacked:
                for top in range(0, finest.size[0], 256):
                    window = Window(
                        slice(top, min(top + 256, finest.size[0])), slice(0, finest.size[1])
                    )
                    planes = [_planes(source, window, finest.size) for source in sources]
                    stacked.write(np.concatenate(planes), window=window.ranges)
            tiff_header(partial)  # GDAL does not report a disk that fills up while it closes a file


def stack(folder: Path, bands: Sequence[str], out: Path) -> int:
    """Write a TIFF for each set of files whose names differ in `bands` alone. Returns how many."""
    if not is_vacant(out):
        raise UserError(f"{out} exists and is not empty. Remove it, or choose another --out.")
    names = [band.casefold() for band in bands]
    scenes: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file in image_files(folder):
        if found := _band_and_rest(file, "|".join(map(re.escape, bands))):
            band, scene = found
            # Of a band at several resolutions, the finest comes first.
            if scenes[scene].setdefault(band, file) != file and not _RESOLUTION.search(file.stem):
                raise UserError(
                    f"{file} and {scenes[scene][band]} are both band {band}. Remove one."
                )
    if not scenes:
        raise UserError(f"No image in {folder} is named after one of {listing(bands)}.")
    for own in scenes.values():
        if missing := [name for name in names if name not in own]:
            raise UserError(
                f"{next(iter(own.values()))} has no file for {listing(missing)} beside it."
            )
    with new_folder(out) as partial:
        jobs = list(zip(scenes.values(), distinct_stems(list(scenes))))
        list(
            all_of(
                lambda job: _write([job[0][n] for n in names], partial / f"{job[1]}.tif"),
                jobs,
                "stacking",
            )
        )
    return len(scenes)
