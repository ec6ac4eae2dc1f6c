"""One process for each work dir."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mmseg_volo_lite.errors import UserError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. The lock ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".mmseg-volo.lock")
    try:
        lock.acquire(timeout=6)  # the workers of a killed run take five seconds to notice
    except Timeout as error:
        raise UserError(
            f"Another process is training in {folder}. Stop it, or change --work-dir."
        ) from error
    try:
        yield
    finally:
        lock.release()
