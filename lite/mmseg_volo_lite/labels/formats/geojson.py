"""GeoJSON, in a map's coordinates or, for an image that has no place, in pixels."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.places import opened_raster
from mmseg_volo_lite.labels.formats.tracing import Prediction, drawn_classes
from mmseg_volo_lite.labels.predicted import read_classes
from mmseg_volo_lite.labels.scheme import Scheme

NAME, SUFFIX = "GeoJSON", ".geojson"
CLASS_FIELD = "class_field"  # our files name the property that holds the class


def recognises(content: Any) -> bool:
    features = content[:1] if isinstance(content, list) else [content]  # QuPath writes a bare list
    return any(
        isinstance(x, dict) and x.get("type") in ("FeatureCollection", "Feature") for x in features
    )


def features_in(content: Any) -> list[dict]:
    """Those of a collection, or a lone one."""
    return content if isinstance(content, list) else content.get("features", [content])


def declared_crs(content: Any) -> Any:
    """None if there is none. GDAL is not given the text: it would follow a path or a URL."""
    from rasterio.crs import CRS

    if not isinstance(content, dict) or not content.get("crs"):
        return None
    name = str(content["crs"]["properties"].get("name"))
    if "[" in name:
        return CRS.from_wkt(name)
    if name.endswith("CRS84"):
        return CRS.from_epsg(4326)
    if code := re.search(r"(EPSG|ESRI)\b.*?(\d+)$", name, re.IGNORECASE):
        return CRS.from_authority(code[1].upper(), code[2])
    raise ValueError(f"its crs, {content['crs']}, has no EPSG code")


def _crs_member(crs: Any) -> dict[str, Any]:
    code = crs.to_epsg(confidence_threshold=100)
    name = f"urn:ogc:def:crs:EPSG::{code}" if code else crs.to_wkt()
    return dict(
        type="name", properties=dict(name="urn:ogc:def:crs:OGC:1.3:CRS84" if code == 4326 else name)
    )


def _features(shapes: Iterator[tuple[dict, float]], names: dict[int, str]) -> str:
    features = (
        dict(type="Feature", properties={"class": names[int(value)]}, geometry=geometry)
        for geometry, value in shapes
        if int(value) in names
    )
    return ",\n".join(map(json.dumps, features))


def entry(prediction: Prediction, file: Path) -> str:
    """The content of `file`. GDAL traces the whole mask, row by row, so nothing has a seam."""
    import rasterio
    from rasterio.features import shapes

    scheme, head = prediction.scheme, dict[str, Any](type="FeatureCollection")
    names = {number: name for number, (name, _) in drawn_classes(scheme).items()}
    with opened_raster(prediction.mask) as raster:
        if not raster:
            features = _features(shapes(read_classes(prediction.mask, scheme)), names)
        elif raster.transform.is_identity:
            raise UserError(f"{prediction.image} has no map grid for GeoJSON. Run gdalwarp on it.")
        else:
            by_value = {scheme.source_numbers[number]: name for number, name in names.items()}
            features = _features(shapes(rasterio.band(raster, 1)), by_value)
            head |= dict(crs=_crs_member(raster.crs)) if raster.crs else {}
    opening = json.dumps(head | {CLASS_FIELD: "class"}).removesuffix("}")
    return f'{opening}, "features": [\n{features}\n]}}\n'


def common_files(scheme: Scheme, entries: list) -> dict[str, str]:
    """There are none."""
    return {}
