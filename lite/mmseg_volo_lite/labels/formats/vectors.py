"""Polygons from GeoJSON, GeoPackages and shapefiles, drawn on an image's own grid."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import spelt_in_utf8
from mmseg_volo_lite.images.places import using_gdal
from mmseg_volo_lite.images.scenes import Grid, Window
from mmseg_volo_lite.labels.formats import geojson
from mmseg_volo_lite.labels.formats.base import Annotations, Numbers, Size
from mmseg_volo_lite.labels.formats.drawing import blank

_COLLECTIONS = 4  # shapely's type ids from here up have parts
_BY_DEFAULT = "EPSG:4326"  # for GeoJSON that names no CRS, unless its image has none either


@dataclass(frozen=True)
class Layer:
    """Polygons and their labels. Without a `crs`, they have the image's own coordinates."""

    file: Path
    crs: Any
    index: shapely.STRtree
    labels: np.ndarray
    is_seen: np.ndarray  # whether each has been found to lie on an image


def _label(value: Any, file: Path, field: str) -> str:
    value = value.get("name") if isinstance(value, dict) else value  # QuPath's classification
    if value is None or value != value or value == "":
        raise UserError(f"A polygon in {file} has no {field}. Give it one, or remove it.")
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if is_whole else value)


def _check_field(file: Path, field: str | None, fields: Sequence[str]) -> None:
    if field and not len(fields):
        raise UserError(f"{file} has no fields. A shapefile needs its .dbf file beside it.")
    if field and field not in fields:
        raise UserError(f"{file} has no field {field!r}. Choose from {listing(list(fields), 30)}.")


def _from_geojson(file: Path, content: Any, field: str | None) -> Iterator[tuple]:
    features = geojson.features_in(content)
    properties = [feature.get("properties") or {} for feature in features]
    if features:
        _check_field(file, field, list({key: 0 for own in properties for key in own}))
    shapes = [x["geometry"] and shapely.geometry.shape(x["geometry"]) for x in features]
    crs = geojson.declared_crs(content)
    if not crs and shapes and (np.abs(shapely.total_bounds(shapes)) <= (180, 90, 180, 90)).all():
        crs = _BY_DEFAULT
    yield crs, shapes, [own.get(field) for own in properties]


def _from_database(file: Path, field: str | None) -> Iterator[tuple]:
    import pyogrio
    from rasterio.crs import CRS

    try:
        with spelt_in_utf8(file) as alias, warnings.catch_warnings(action="ignore"):
            for layer, kind in (both for both in pyogrio.list_layers(alias) if both[1]):
                columns = (
                    [field]
                    if field and not kind.removeprefix("Multi").startswith(("Point", "Line"))
                    else []
                )
                if columns:
                    _check_field(file, field, pyogrio.read_info(alias, layer)["fields"])
                meta, _, shapes, values = pyogrio.raw.read(
                    alias, layer, columns=columns, force_2d=True
                )
                crs = meta["crs"] and CRS.from_user_input(meta["crs"])
                yield crs, shapely.from_wkb(shapes), values[0] if columns else shapes
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise UserError(f"{file} cannot be read ({error}). Export it again.") from error


def _single_parts(shapes: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The shapes without collections, and the place of each one's owner."""
    parts, owners = np.array(shapes, object), np.arange(len(shapes))
    while (shapely.get_type_id(parts) >= _COLLECTIONS).any():
        parts, places = shapely.get_parts(parts, return_index=True)
        owners = owners[places]
    return parts, owners


def read(
    file: Path, content: Any, field: str | None, only_class: str, found: Annotations
) -> list[Layer]:
    """The file's layers. `content` is None unless it is GeoJSON.

    Args:
        only_class: the label of all shapes if there is no `field`.
    """
    field = field or (content.get(geojson.CLASS_FIELD) if isinstance(content, dict) else None)
    layers = []
    try:
        tables = [
            *(
                _from_database(file, field)
                if content is None
                else _from_geojson(file, content, field)
            )
        ]
    except shapely.errors.ShapelyError as error:
        raise ValueError(error) from error
    for crs, shapes, values in tables:
        parts, owners = _single_parts(shapes)
        is_polygon = shapely.get_type_id(parts) == shapely.GeometryType.POLYGON
        found.left_out.update(
            getattr(part, "geom_type", "no geometry") for part in parts[~is_polygon]
        )
        labels = [
            _label(values[n], file, field) if field else only_class for n in owners[is_polygon]
        ]
        for label in dict.fromkeys(labels):
            found.use(label, file)
        index, is_seen = shapely.STRtree(parts[is_polygon]), np.zeros(len(labels), bool)
        layers.append(Layer(file, crs, index, np.array(labels, object), is_seen))
    return layers


def _candidates(layer: Layer, size: Size, grid: Grid | None) -> np.ndarray:
    """The places of the polygons that may touch an image, in the file's order."""
    from rasterio import warp

    corners = np.array([[0, size[1], size[1], 0], [0, 0, size[0], size[0]]], float)
    xs, ys = grid.transform @ tuple(corners) if grid else corners
    west, south, east, north = xs.min(), ys.min(), xs.max(), ys.max()
    if grid and grid.crs and layer.crs:
        west, south, east, north = warp.transform_bounds(
            grid.crs, layer.crs, west, south, east, north
        )
    if east < west:  # it crosses the 180th meridian
        west, east = -180, 180
    return np.sort(layer.index.query(shapely.box(west, south, east, north)))


def _in_pixels(polygons: np.ndarray, layer: Layer, grid: Grid | None) -> np.ndarray:
    from rasterio import warp

    def move(points: np.ndarray) -> np.ndarray:
        assert grid
        xs, ys = points.T
        if grid.crs and layer.crs and grid.crs != layer.crs:
            xs, ys = np.array(warp.transform(layer.crs, grid.crs, xs, ys))
        return np.column_stack(~grid.transform @ (xs, ys))

    return shapely.transform(polygons, move) if grid and len(polygons) else polygons


def _as_mappings(polygons: np.ndarray) -> list[dict]:
    """For rasterio. Shapely's own conversion takes longer than the drawing."""
    _, points, (ring_starts, polygon_starts) = shapely.to_ragged_array(polygons, include_z=False)
    listed, starts = points.tolist(), ring_starts.tolist()
    rings = [listed[start:end] for start, end in pairwise(starts)]
    return [
        dict(type="Polygon", coordinates=rings[a:b]) for a, b in pairwise(polygon_starts.tolist())
    ]


@dataclass(frozen=True)
class PlacedShapes:
    """The polygons that lie on one image, in its pixels."""

    index: shapely.STRtree
    labels: np.ndarray

    @classmethod
    def on(
        cls, layers: Sequence[Layer], image: Path, size: Size, grid: Grid | None
    ) -> "PlacedShapes":
        polygons, labels = [np.empty(0, object)], [np.empty(0, object)]
        for layer in layers:
            if layer.crs and layer.crs is not _BY_DEFAULT and not grid:
                raise UserError(
                    f"{layer.file} lies on a map, but {image} has no CRS and grid. Save it as a "
                    "GeoTIFF that has."
                )
            with using_gdal(layer.file, f"laid over {image}"):
                places = _candidates(layer, size, grid)
                polygons.append(_in_pixels(layer.index.geometries[places], layer, grid))
            labels.append(layer.labels[places])
            layer.is_seen[places] = True
        return cls(shapely.STRtree(np.concatenate(polygons)), np.concatenate(labels))

    def painter(self, numbers: Numbers, rest: int) -> Callable[[Window], np.ndarray]:
        """From a window to its labels. As in GDAL, a pixel's centre decides."""
        from rasterio import Affine, features

        def paint(window: Window) -> np.ndarray:
            canvas, (rows, columns) = blank(window.size, rest), window
            places = np.sort(
                self.index.query(shapely.box(columns.start, rows.start, columns.stop, rows.stop))
            )
            if len(places):
                shapes = zip(
                    _as_mappings(self.index.geometries[places]),
                    map(numbers.get, self.labels[places]),
                )
                features.rasterize(
                    shapes, out=canvas, transform=Affine.translation(columns.start, rows.start)
                )
            return canvas

        return paint
