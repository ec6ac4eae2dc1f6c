"""`predict --format`: masks as files for annotation tools, which never replace a correction."""

import hashlib
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import read_json, replacing, write_json
from mmseg_volo_lite.labels.formats.tracing import Prediction
from mmseg_volo_lite.labels.scheme import Scheme

FORMATS = ("labelme", "coco", "cvat", "yolo", "geojson")
_RECORD = ".written-by-mmseg-volo"


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class AnnotationWriter:
    """Writes under `out/<format>`.

    A tool would keep a mark of ours in a file that it saves, so checksums tell which are ours.

    Args:
        names: of the outputs of all images to come. Raises at once if one could not be written.
    """

    def __init__(self, format: str, out: Path, scheme: Scheme, names: Sequence[str]) -> None:
        if format not in FORMATS:
            raise UserError(f"format={format!r} must be one of {', '.join(FORMATS)}.")
        self._module = import_module(f"mmseg_volo_lite.labels.formats.{format}")
        self.folder, self._scheme = out / format, scheme
        self._entries: list = []
        record = self.folder / _RECORD
        self._record = read_json(record) if record.is_file() else dict(files={}, images=[])
        own = [self._file_of(name) for name in names] if self._module.SUFFIX else []
        for file in *own, *self._module.common_files(scheme, []):
            self._check_replaceable(file)
        lost = sorted(set(self._record["images"]) - set(names))
        if lost and any((self.folder / file).exists() for file in self._record["files"]):
            raise UserError(
                f"{self.folder} holds one file with the shapes of other images ({listing(lost)}). "
                "Choose another --out, or give all the images in one command."
            )
        self._record["images"] = []

    def _file_of(self, name: str) -> str:
        return f"{'labels/' * (self._module.SUFFIX == '.txt')}{name}{self._module.SUFFIX}"

    def _check_replaceable(self, file: str) -> None:
        path = self.folder / file
        if path.exists() and _checksum(path.read_bytes()) != self._record["files"].get(file):
            raise UserError(
                f"{path} has been edited, or is not ours, so it stays. Choose another --out."
            )

    def _write(self, file: str, text: str) -> None:
        self._check_replaceable(file)
        with replacing(self.folder / file, durable=False) as stream:
            stream.write(content := text.encode(errors="backslashreplace"))
        self._record["files"][file] = _checksum(content)

    def add(self, prediction: Prediction) -> None:
        """Trace one image's mask."""
        file = self._file_of(prediction.name)
        entry = self._module.entry(prediction, self.folder / file)
        if self._module.SUFFIX:
            self._write(file, entry)
        else:
            self._entries.append(entry)
            self._record["images"].append(prediction.name)

    def close(self) -> None:
        """Write what all images share."""
        try:
            for file, text in self._module.common_files(self._scheme, self._entries).items():
                self._write(file, text)
        finally:
            write_json(self.folder / _RECORD, self._record)
