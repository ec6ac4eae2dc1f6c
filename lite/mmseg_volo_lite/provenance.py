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


def _fingerprints(image: Path) -> tuple[str, str]:
    """Of where an image lies, and of what it holds. Neither gives its path away."""
    with image.open("rb") as file:
        content = zlib.crc32(file.read(2**24), image.stat().st_size % 2**32)
    return f"{zlib.crc32(os.fsencode(image.resolve())):08x}", f"{content:08x}"


def prediction_note(image: Path) -> str:
    """The comment for a file that was predicted from `image`."""
    return " ".join([PREDICTED, "from", *_fingerprints(image)])


def check_replaceable(path: Path, image: Path) -> None:
    """A prediction replaces only an earlier one of the same image, edited or moved as it may be."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        head = file.read(_REACH)
        file.seek(max(path.stat().st_size - _REACH, 0))
        note = _NOTE.search((head + file.read()).lower())  # rasterio puts a PNG's in capitals
    if not note:
        raise UserError(f"{path} exists and is no prediction of ours. Write elsewhere.")
    if note[1] and not any(
        old.decode() == new for old, new in zip(note.groups(), _fingerprints(image))
    ):
        raise UserError(
            f"{path} is the prediction for another image than {image}. Choose another --out, or "
            "give both images' folders in one command, which keeps them apart."
        )


def has_json_keys(path: Path, *keys: str) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(content, dict) and content.keys() >= set(keys)
