"""What a work dir holds, and which checkpoint it stands for."""

import errno
import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmseg_volo.errors import UserError
from mmseg_volo.files import read_json

METRICS = "metrics.json"
REPORT = "report.html"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """By iteration, oldest first."""
    matches = (re.fullmatch(r"iter_(\d+)\.pth", path.name) for path in folder.glob("iter_*.pth"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def best_checkpoint(folder: Path) -> Path | None:
    """The one that `metrics.json` describes."""
    name = read_json(folder / METRICS).get("checkpoint") if (folder / METRICS).is_file() else None
    return next((path for path in checkpoints_in(folder).values() if path.name == name), None)


def find_checkpoint(source: str | Path) -> str:
    """A file or URL as it is; for a work dir, its best checkpoint or else its last."""
    if not (folder := Path(source)).is_dir():
        return str(source)
    if not (saved := checkpoints_in(folder)):
        raise UserError(f"{folder} holds no checkpoint (iter_N.pth). Name a work dir or a file.")
    return str(best_checkpoint(folder) or saved[max(saved)])


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A POSIX lock: it ends with its process, and loader workers do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Other errors mean a file system without locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"Another process is training in {folder}. Stop it, or change --work-dir."
                ) from error
        yield
