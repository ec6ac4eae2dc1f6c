"""Which annotation files a folder holds, told by their content."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException, ElementTree

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import files_below, read_json
from mmseg_volo_lite.labels.formats import coco, cvat, geojson, label_studio, labelme, yolo

_SUFFIXES = (".json", ".geojson", ".xml", ".txt", ".gpkg", ".shp")
_DATABASE_STARTS = (b"SQLite format 3", b"\0\0\x27\x0a")  # a GeoPackage's and a shapefile's
MAX_BYTES = 2**31  # of a file that is parsed whole


def _is_candidate(name: str) -> bool:
    return name[0] != "." and name.lower().endswith(_SUFFIXES) and not name.endswith(".aux.xml")


def candidates(labels: Path) -> list[Path]:
    """The files that may be annotations. A YAML file stands for the YOLO labels beside it."""
    if labels.suffix.lower() in (".yaml", ".yml"):
        return [file for file in candidates(labels.parent) if file.suffix == ".txt"]
    return [labels] if labels.is_file() else files_below(labels, _is_candidate)


def _xml(file: Path) -> Any:
    try:
        return ElementTree.parse(file).getroot()
    except DefusedXmlException as error:
        raise UserError(
            f"{file} defines XML entities, which no annotation tool does. Export it again."
        ) from error
    except (ParseError, LookupError, ValueError) as error:
        raise UserError(f"{file} is not valid XML: {error}. Export it again.") from error


def _content(file: Path, start: bytes) -> Any:
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} is larger than 2 GiB. Export it in parts, or as a GeoPackage.")
    first = start.decode(json.detect_encoding(start), "ignore").lstrip()[:1]
    if file.suffix.lower() == ".txt" or first not in ("<", "{", "["):
        if file.suffix.lower() in _SUFFIXES and file.suffix.lower() != ".txt":
            raise UserError(f"{file} is empty or damaged. Export it again, or remove it.")
        content = file.read_bytes()
        return content.decode(json.detect_encoding(content), "replace")
    return _xml(file) if first == "<" else read_json(file)


def recognised(files: Sequence[Path]) -> Iterator[tuple[Path, ModuleType, Any]]:
    """Those in a known format, each with its reader and its parsed content, one at a time.

    A GeoPackage or a shapefile counts as GeoJSON without content.
    """
    for file in files:
        with file.open("rb") as stream:
            start = stream.read(256)
        if start.startswith(_DATABASE_STARTS):
            yield file, geojson, None
            continue
        content = _content(file, start)
        readers = (labelme, coco, geojson, label_studio, cvat, yolo)
        if reader := next((reader for reader in readers if reader.recognises(content)), None):
            yield file, reader, content
