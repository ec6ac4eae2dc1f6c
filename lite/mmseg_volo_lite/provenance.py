"""A file is ours only if it says so, and nothing else is ever replaced."""

import json
import os
import re
import zlib
from pathlib import Path

from mmseg_volo_lite.errors import UserError

PREDICTED = "predicted by mmseg_volo"  # a comment in each mask and overlay
_NOTE = re.compile(rf"{PREDICTED}(?: from ([0-9a-f]{{8}}) ([0-9a-f]{{8}}))?".encode())
_REACH = 2**20  # from either end of a file: TIFF and MP4 files can have the note late
_START_BYTES, _SAMPLES, _SAMPLE_BYTES = 2**24, 128, 2**16


def _place_checksum(image: Path) -> str:
    """Of where an image lies, without giving its path away."""
    return f"{zlib.crc32(os.fsencode(image.resolve())):08x}"


def _content_checksum(image: Path) -> str:
    """Of a file's size, its start and samples of the rest: scenes can all start with no data."""
    size = image.stat().st_size
    with image.open("rb") as file:
        checksum = zlib.crc32(file.read(_START_BYTES), size % 2**32)
        for offset in range(_START_BYTES, size, max(size // _SAMPLES, 1)):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return f"{checksum:08x}"


def prediction_note(image: Path) -> str:
    """The comment for a file that was predicted from `image`."""
    return f"{PREDICTED} from {_place_checksum(image)} {_content_checksum(image)}"


def _note_in(path: Path) -> re.Match | None:
    with path.open("rb") as file:
        head = file.read(_REACH)
        file.seek(max(path.stat().st_size - _REACH, 0))
        return _NOTE.search((head + file.read()).lower())  # rasterio puts a PNG's in capitals


def is_prediction(path: Path) -> bool:
    """Whether `predict` or `test` wrote this mask or overlay."""
    return bool(_note_in(path))


def check_replaceable(path: Path, image: Path) -> None:
    """A prediction replaces only an earlier one of the same image, edited or moved as it may be."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Write elsewhere.")
    if not path.is_file():
        return
    if not (note := _note_in(path)):
        raise UserError(f"{path} exists and is no prediction of ours. Write elsewhere.")
    place, content = (checksum.decode() for checksum in note.groups(b""))
    if place and place != _place_checksum(image) and content != _content_checksum(image):
        raise UserError(
            f"{path} is the prediction for another image than {image}. Choose another --out, or "
            "give both images' folders in one command, which keeps them apart."
        )


def has_json_keys(path: Path, *keys: str) -> bool:
    """Whether a file is a JSON object with all these keys, as one of our reports is."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(content, dict) and content.keys() >= set(keys)
