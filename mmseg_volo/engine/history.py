"""`history.json`: a run's curves, its best scores, and why each checkpoint is kept."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from mmseg_volo_lite.files import read_json, write_json
from mmseg_volo_lite.work_dir import HISTORY, METRICS, best_checkpoint, checkpoints_in, is_ours


@dataclass
class History:
    """Checkpoints are known by their iteration."""

    loss: list = field(default_factory=list)  # of (iteration, value)
    mIoU: list = field(default_factory=list)
    # The best validation by the first of `save_best`, with all that the report shows of it.
    best: dict[str, Any] | None = None
    leaders: dict[str, dict] = field(default_factory=dict)  # iteration and score, by metric
    passing: list[int] = field(default_factory=list)  # saved only for a validation or a stop
    kept: list[int] = field(default_factory=list)  # they may have been the best
    links: dict[str, int] = field(default_factory=dict)  # the stock hook's names for checkpoints

    @classmethod
    def resumed(cls, folder: Path, done: int) -> Self:
        """As it stood after iteration `done`."""
        saved = [number for number in checkpoints_in(folder) if number <= done]
        if is_ours(folder / HISTORY):
            known = {entry.name for entry in fields(cls)}
            history = cls(**{k: v for k, v in read_json(folder / HISTORY).items() if k in known})
        else:
            history = cls(kept=saved)
        history.loss = [point for point in history.loss if point[0] <= done]
        history.mIoU = [point for point in history.mIoU if point[0] <= done]
        if not history.best and (path := best_checkpoint(folder)):
            summary = read_json(folder / METRICS)
            number = int(path.stem.removeprefix("iter_"))
            history.best = dict(iteration=number, mIoU=summary["mIoU"], summary=summary)
        if history.best and history.best["iteration"] not in saved:
            history.best = None  # its checkpoint is damaged or gone
        history.leaders = {k: v for k, v in history.leaders.items() if v["iteration"] in saved}
        return history

    def best_score(self, key: str) -> float | None:
        """The best value of this metric so far, if it has been followed."""
        if key in self.leaders:
            return self.leaders[key]["score"]
        best = self.best or {}
        return best.get("summary", best).get(key)

    def protected(self) -> set[int]:
        """The checkpoints that are never deleted."""
        bests = [*self.leaders.values(), *filter(None, [self.best])]
        return {*self.kept, *(best["iteration"] for best in bests)}

    def start_scores_afresh(self) -> None:
        """Forget the best scores, but keep their checkpoints."""
        self.kept, self.best, self.leaders = sorted(self.protected()), None, {}

    def spare(self, saved: list[int], most: int) -> list[int]:
        """Which of these checkpoints can go, if `most` are to be kept; all are if it is below 1."""
        scheduled = [number for number in saved if number not in self.passing]
        newest = saved[-1:] if most == 1 else saved[-2:]  # the last one may get damaged
        wanted = {*(scheduled[-most:] if most > 0 else scheduled), *newest, *self.protected()}
        return [number for number in saved if number not in wanted]

    def write(self, folder: Path) -> None:
        """Replace the folder's `history.json`."""
        write_json(folder / HISTORY, asdict(self), indent=None)
