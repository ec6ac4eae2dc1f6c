"""The files that training keeps beside its checkpoints, and which checkpoints stay."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from mmseg_volo.engine.history import History
from mmseg_volo.recipes.text import PlainConfig
from mmseg_volo_lite.files import replacing, write_json, write_text
from mmseg_volo_lite.scoring.confusion import Confusion
from mmseg_volo_lite.scoring.report import write_report
from mmseg_volo_lite.work_dir import CONFIG, LAST, METRICS, REPORT, checkpoints_in


def _link(target: Path, name: Path) -> None:
    try:
        os.link(target, name)
    except OSError:  # some file systems have no links
        with target.open("rb") as source, replacing(name) as copy:
            shutil.copyfileobj(source, copy)


class Records:
    """A run's work dir. All ranks read it, and rank 0 alone calls the methods that write."""

    def __init__(self, runner: Any) -> None:
        self.folder = Path(runner.work_dir)
        self.history = History.resumed(self.folder, runner.iter) if runner.iter else History()
        self._data = runner.train_dataloader.dataset.metainfo
        self._ignore_index = runner.val_loop and runner.val_loop.metric.ignore_index

    def checkpoint(self, done: int) -> Path:
        """The file for iteration `done`."""
        return self.folder / f"iter_{done}.pth"

    def begin(self, cfg: Config, log_dir: Path) -> None:
        """Remove what a killed run left half written, and write `config.py`."""
        for partial in self.folder.glob(".*.partial"):
            if re.fullmatch(r"\.[0-9a-f]{12}\.partial", partial.name):
                partial.unlink()
        path, text = self.folder / CONFIG, PlainConfig(cfg.to_dict()).file_text
        if path.is_file() and path.read_bytes() != text.encode():
            shutil.copyfile(path, log_dir / "earlier_config.py")  # it may have been edited
        write_text(path, text)

    def add_name(self, name: str, done: int) -> None:
        """Give a checkpoint a second name, unless somebody else's file has it."""
        path, target = self.folder / name, self.checkpoint(done)
        if name in self.history.links:
            path.unlink(missing_ok=True)
        if path != target and not path.exists():
            self.history.links[name] = done
            self.history.write(self.folder)
            _link(target, path)

    def remove_name(self, name: str) -> None:
        """Undo `add_name`. Any other file stays."""
        if self.history.links.pop(name, None):
            (self.folder / name).unlink(missing_ok=True)

    def best_confusion(self) -> Confusion | None:
        """The counts of the best validation so far."""
        counts = (self.history.best or {}).get("counts")
        if not counts:
            return None
        return Confusion(self._data["classes"], np.array(counts), self._ignore_index)

    def _describe_best(self) -> None:
        history, best = self.history, self.history.best
        if not best:
            (self.folder / METRICS).unlink(missing_ok=True)
        elif confusion := self.best_confusion():
            name = self.checkpoint(best["iteration"]).name
            summary = best.get("summary") or confusion.metrics()
            write_json(self.folder / METRICS, summary | dict(checkpoint=name))
            title, palette = f"{self.folder.name}: {name}", self._data["palette"]
            curves = dict(loss=history.loss, mIoU=history.mIoU)
            write_report(self.folder / REPORT, title, confusion, palette, best["worst"], curves)

    def publish(self, done: int, most_kept: int) -> None:
        """Bring all files up to iteration `done`.

        Each is replaced whole, and checkpoints are deleted last, so a kill anywhere is harmless.
        """
        if self.checkpoint(done).is_file():  # not so if the run came from another work dir
            write_text(self.folder / LAST, str(self.checkpoint(done)))
        self.history.write(self.folder)
        self._describe_best()
        saved = {n: path for n, path in checkpoints_in(self.folder).items() if n <= done}
        for number in self.history.spare(list(saved), most_kept):
            for name, target in list(self.history.links.items()):
                if target == number:
                    self.remove_name(name)
            saved[number].unlink()
