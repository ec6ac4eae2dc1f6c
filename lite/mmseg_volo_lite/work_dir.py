"""What a work dir holds, and which checkpoint it stands for."""

import re
from pathlib import Path

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import read_json
from mmseg_volo_lite.provenance import has_json_keys

CONFIG = "config.py"
HISTORY = "history.json"
LAST = "last_checkpoint"
METRICS = "metrics.json"
PER_IMAGE = "per_image.csv"
REPORT = "report.html"
# What marks each file as ours. Version 1 wrote no headers, so its own text is matched too.
_SIGNS = {
    CONFIG: rb"\A# Written by mmseg-volo|type='GuardedTrainLoop'(?s:.*)\nlauncher = 'none'\n",
    LAST: rb"iter_\d+\.pth\Z",
    PER_IMAGE: rb'\A\xef\xbb\xbf"image","disagreement",',
    REPORT: rb'content="mmseg_volo"|color: #1d2430; max-width: 1000px',
}
_JSON_KEYS = {HISTORY: ("loss", "mIoU", "best"), METRICS: ("mIoU", "mAcc", "aAcc", "IoU")}


def is_ours(path: Path) -> bool:
    """Whether one of a work dir's files was written by `train` or `test`."""
    if not path.is_file():
        return False
    if path.name in _JSON_KEYS:
        return has_json_keys(path, *_JSON_KEYS[path.name])
    return bool(re.search(_SIGNS[path.name], path.read_bytes()))


def check_writable(folder: Path, *names: str) -> None:
    """Raise if any of these files is there, and is somebody else's."""
    present = [name for name in names if (folder / name).exists()]
    if foreign := [name for name in present if not is_ours(folder / name)]:
        raise UserError(
            f"{folder} holds {listing(foreign)}, which mmseg-volo did not write and would replace. "
            "Choose another --work-dir, or move them away."
        )


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """A folder's `iter_N.pth` files by their iteration, oldest first."""
    matches = (re.fullmatch(r"iter_(\d+)\.pth", path.name) for path in folder.glob("iter_*.pth"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def best_checkpoint(folder: Path) -> Path | None:
    """The checkpoint that a work dir's `metrics.json` describes, if it is still there."""
    name = read_json(folder / METRICS).get("checkpoint") if is_ours(folder / METRICS) else None
    return next((path for path in checkpoints_in(folder).values() if path.name == name), None)


def find_checkpoint(source: str | Path) -> str:
    """A file or URL as it is; for a work dir, its best checkpoint or else its last."""
    if not (folder := Path(source)).is_dir():
        return str(source)
    if not (saved := checkpoints_in(folder)):
        raise UserError(f"{folder} holds no checkpoint (iter_N.pth). Name a work dir or a file.")
    return str(best_checkpoint(folder) or saved[max(saved)])


def folder_for_test_results(work_dir: Path, split: str = "val") -> Path:
    """Where `test` writes. Training's own results stay, and so does anything that is not ours."""
    name = "test_on_train" if split == "train" else "test"
    folder = work_dir / name if checkpoints_in(work_dir) else work_dir
    check_writable(folder, METRICS, PER_IMAGE, REPORT)
    return folder
