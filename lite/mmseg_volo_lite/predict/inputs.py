"""The files that the inputs of `predict` mean."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import (
    files_below,
    is_image_name,
    is_unread_image_name,
    is_video_name,
    passed_over,
)

_OUTPUT_FOLDERS = ("masks", "overlays", "confidence")


def _is_picture_name(name: str) -> bool:
    return is_image_name(name) or is_unread_image_name(name)


def _files_named_by(given: str) -> list[Path]:
    if os.path.isfile(given):
        return [Path(given)]
    found = []
    for name in [given] if os.path.exists(given) else sorted(glob.glob(given, recursive=True)):
        if (path := Path(name)).is_dir():
            found += files_below(path, _is_picture_name)
        elif _is_picture_name(path.name):
            found.append(path)
    return found


def _is_in_any(path: Path, folders: list[Path]) -> bool:
    real = Path(os.path.realpath(path))  # `resolve` raises on a loop of links
    return any(real.is_relative_to(folder) for folder in folders)


def expand(
    inputs: Iterable[str | Path], out: Path, any_format: bool
) -> tuple[list[Path], list[str]]:
    """The files that these files, folders and globs mean, and a message for all that mean none.

    Args:
        any_format: whether the model has a loader of its own, which may read what ours cannot.
    """
    files: dict[str, Path] = {}
    faults, unread = [], []
    ours = [out.resolve() / folder for folder in _OUTPUT_FOLDERS]
    for given in map(str, inputs):
        try:
            named = _files_named_by(given)
        except UserError as fault:  # a folder that cannot be read
            faults.append(str(fault))
            continue
        found = [path for path in named if not _is_in_any(path, ours)]
        if not found:
            faults.append(f"{given} names no image, or only ones in the output folders.")
        for path in found:
            if is_unread_image_name(path.name) and not (any_format or is_video_name(path.name)):
                unread.append(path)
            else:
                files[os.path.abspath(path)] = path
    if unread:
        faults.append(passed_over(unread))
    return list(files.values()), faults
