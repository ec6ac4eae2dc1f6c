"""From a path or a URL to a checkpoint's content."""

import logging
import tarfile
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from mmengine.logging import print_log

from mmseg_volo.weights import unpickling
from mmseg_volo.weights.download import DownloadError, download, is_url
from mmseg_volo.weights.finding import check_weights_were_read, needs_code
from mmseg_volo.weights.stored_config import drop_config_code
from mmseg_volo_lite.errors import UserError


class _Damaged(UserError):
    """The file cannot be read as a checkpoint."""


def _check_sums(path: Path) -> None:
    """PyTorch skips the archive's checksums, and so would load flipped bits as weights."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and (bad := archive.testzip()):
            raise zipfile.BadZipFile(bad)


def _parse(path: Path, file: BinaryIO, map_location: Any) -> object:
    start = file.read(9)
    file.seek(0)
    if start[8:] == b"{":  # safetensors: eight bytes of length, then a JSON header
        with safetensors.safe_open(path, "pt") as stored:
            return {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    # Not through `torch.load`, which hands a TorchScript archive to a loader that runs it.
    if start.startswith(b"PK\x03\x04"):
        _check_sums(path)
        with torch.serialization._open_zipfile_reader(file) as archive:
            return torch.serialization._load(archive, map_location, unpickling, encoding="utf-8")
    if tarfile.is_tarfile(path):
        raise tarfile.ReadError("PyTorch would unpack it")
    return torch.serialization._legacy_load(file, map_location, unpickling, encoding="utf-8")


def _read_file(path: Path, source: str, map_location: Any) -> object:
    if not path.is_file():
        raise UserError(f"The checkpoint {source} does not exist.")
    try:
        with path.open("rb") as file:
            return _parse(path, file, map_location)
    except unpickling.NeedsCode as error:
        raise needs_code(source, str(error)) from error
    except PermissionError as error:
        raise UserError(f"Cannot read {source}: {error.strerror}.") from error
    except Exception as error:  # damaged files fail in many ways
        advice = f"Delete {path} to download it again." if is_url(source) else "Use another copy."
        raise _Damaged(
            f"{source} is damaged or is no checkpoint ({type(error).__name__}). {advice}"
        ) from error


def _read_url(url: str, map_location: Any) -> object:
    """A damaged copy is downloaded once more."""
    try:
        return _read_file(download(url), url, map_location)
    except _Damaged as damage:
        print_log(
            f"The copy of {url} is damaged. Downloading it again.", "current", logging.WARNING
        )
        try:
            path = download(url, afresh=True)
        except DownloadError as error:
            raise DownloadError(f"{damage} {error}") from error
    return _read_file(path, url, map_location)


def read_checkpoint(source: str | Path, map_location: Any = "cpu") -> dict:
    """The content of a PyTorch or safetensors file, given by path or URL.

    No code that the file names is run. Objects of other programs' classes become placeholders,
    and config text that is more than plain data is left out.
    """
    source, map_location = str(source), map_location or "cpu"
    if is_url(source):
        checkpoint = _read_url(source, map_location)
    else:
        checkpoint = _read_file(Path(source).expanduser(), source, map_location)
    if not isinstance(checkpoint, dict):
        raise UserError(f"{source} holds a {type(checkpoint).__name__}, not named tensors.")
    check_weights_were_read(checkpoint, source)
    drop_config_code(checkpoint, source)
    return checkpoint
