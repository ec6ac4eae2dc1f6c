"""Saving a run so that nothing can lose it, and picking it up again."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import barrier, is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from mmseg_volo.engine.progress import say, warn
from mmseg_volo.engine.step import unwrapped
from mmseg_volo.errors import UserError
from mmseg_volo.evaluation.confusion import Confusion
from mmseg_volo.evaluation.report import write_report
from mmseg_volo.files import read_json, replacing, write_json, write_text
from mmseg_volo.work_dir import METRICS, REPORT, best_checkpoint, checkpoints_in

FORMAT_VERSION = 1
HISTORY = "history.json"


def _on_host(content: Any) -> Any:
    """Only tensors and built-in containers, so that a plain `torch.load` reads the file."""
    if isinstance(content, dict):
        return {key: _on_host(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return (list if isinstance(content, list) else tuple)(map(_on_host, content))
    return content.detach().cpu() if isinstance(content, torch.Tensor) else content


def checkpoint_of(runner: Any, done: int) -> dict:
    """In MMEngine's layout, plus the loop's own state."""
    meta = dict(
        format_version=FORMAT_VERSION,
        iter=done,
        epoch=0,
        seed=runner.seed,
        experiment_name=runner.experiment_name,
        cfg=runner.cfg.pretty_text,
        dataset_meta=runner.train_dataloader.dataset.metainfo,
    )
    checkpoint = dict(
        meta=meta,
        state_dict=unwrapped(runner.model).state_dict(),
        optimizer=runner.optim_wrapper.state_dict(),
        param_schedulers=[scheduler.state_dict() for scheduler in runner.param_schedulers or []],
        message_hub=dict(log_scalars={}, runtime_info=dict(cfg=meta["cfg"]), resumed_keys={}),
        loop=runner.train_loop.state_dict(),
    )
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    return _on_host(checkpoint)


@HOOKS.register_module()
class SafeCheckpointHook(Hook):
    """Saves every `interval` steps, before each validation and on a stop signal.

    It keeps the last `max_keep_ckpts` checkpoints (all, if below 1) and the best one, and keeps
    `metrics.json` and the report on the best one.
    """

    priority = "VERY_LOW"  # after the schedulers have stepped

    def __init__(
        self, interval: int = 2000, max_keep_ckpts: int = 3, by_epoch: bool = False
    ) -> None:
        if by_epoch:
            raise UserError("default_hooks.checkpoint counts iterations: set by_epoch=False.")
        self.interval, self.max_keep_ckpts = interval, max_keep_ckpts

    def before_train(self, runner: Any) -> None:
        self.folder = Path(runner.work_dir)
        self.history: dict[str, Any] = dict(loss=[], mIoU=[], best=None)
        self.losses: list[float] = []
        if runner.iter and (self.folder / HISTORY).is_file():
            self.history = read_json(self.folder / HISTORY)
            for key in "loss", "mIoU":
                self.history[key] = [p for p in self.history[key] if p[0] <= runner.iter]
            best = (self.history["best"] or {}).get("iteration")
            if best and (best > runner.iter or best not in checkpoints_in(self.folder)):
                self.history["best"] = None  # its checkpoint is damaged or gone
        barrier()  # all have read what rank 0 now rewrites
        if is_main_process():
            for partial in self.folder.glob(".*.partial"):
                partial.unlink()
            write_text(self.folder / "config.py", runner.cfg.pretty_text)
            if runner.iter:
                self._publish(runner, runner.iter)
        scored = runner.iter in (iteration for iteration, _ in self.history["mIoU"])
        if runner.iter and runner.train_loop.validation_due(runner.iter) and not scored:
            runner.val_loop.run()  # the run ended between saving and validating

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: dict | None = None
    ) -> None:
        loop, done = runner.train_loop, runner.iter + 1
        self.losses += [outputs["loss"]] if outputs else []
        if self.losses and done % -(-runner.max_iters // 2000) == 0:
            self.history["loss"].append((done, round(float(np.mean(self.losses)), 5)))
            self.losses = []
        needed = loop.stop_signal or loop.validation_due(done) or done == runner.max_iters
        if needed or (self.interval > 0 and done % self.interval == 0):
            loop.settle()  # which can bring a stop signal to light
            # While steps fail, the weights may be the cause: do not rotate older ones away.
            if is_main_process() and (needed or loop.stop_signal or not loop.faults_in_a_row):
                self._save(runner, done)

    def _save(self, runner: Any, done: int) -> None:
        checkpoint = checkpoint_of(runner, done)
        moments = checkpoint["optimizer"]["state"].values()
        tensors = [*checkpoint["state_dict"].values(), *(t for m in moments for t in m.values())]
        if not all(t.isfinite().all() for t in tensors if isinstance(t, torch.Tensor)):
            raise UserError(
                f"The weights overflowed by iteration {done}, so they are not saved and the run "
                "stops. Earlier checkpoints are intact. Lower the learning rate."
            )
        with replacing(self.folder / f"iter_{done}.pth") as file:
            torch.save(checkpoint, file)
        self._publish(runner, done)

    def after_val_epoch(self, runner: Any, metrics: dict | None = None) -> None:
        metric = runner.val_loop.metric
        if not metric.confusion:
            raise UserError("The validation masks have no labelled pixel. Run `mmseg-volo check`.")
        score, best = metric.confusion.metrics()["mIoU"], self.history["best"]
        if best and not np.array_equal(np.sum(best["counts"], 1), metric.confusion.counts.sum(1)):
            warn("The validation labels have changed, so earlier scores do not count.")
            best = None
        self.history["mIoU"].append((runner.iter, score))
        say(f"Iteration {runner.iter}: validation mIoU {score:.2f}")
        if is_main_process():
            if not best or score >= best["mIoU"]:
                counts, worst = metric.confusion.counts.tolist(), metric.worst_pictures()
                self.history["best"] = dict(
                    iteration=runner.iter, mIoU=score, counts=counts, worst=worst
                )
            self._publish(runner, runner.iter)

    def _best_confusion(self, runner: Any) -> Confusion:
        classes = runner.train_dataloader.dataset.metainfo["classes"]
        return Confusion(classes, np.array(self.history["best"]["counts"]))

    def _publish(self, runner: Any, done: int) -> None:
        """Each file is replaced whole, and checkpoints go last, so a kill anywhere is harmless."""
        write_text(self.folder / "last_checkpoint", str(self.folder / f"iter_{done}.pth"))
        write_json(self.folder / HISTORY, self.history, indent=None)
        if best := self.history["best"]:
            confusion, name = self._best_confusion(runner), f"iter_{best['iteration']}.pth"
            write_json(self.folder / METRICS, confusion.metrics() | dict(checkpoint=name))
            title, palette = f"{self.folder.name}: {name}", runner.val_loop.scheme.palette
            write_report(
                self.folder / REPORT, title, confusion, palette, best["worst"], self.history
            )
        else:
            (self.folder / METRICS).unlink(missing_ok=True)
        saved = [path for number, path in checkpoints_in(self.folder).items() if number <= done]
        old = saved[: -self.max_keep_ckpts] if self.max_keep_ckpts > 0 else []
        for path in set(old) - {best_checkpoint(self.folder)}:
            path.unlink()

    def after_train(self, runner: Any) -> None:
        if is_main_process() and self.history["best"]:
            say(str(self._best_confusion(runner)))
            say(f"Best checkpoint: {best_checkpoint(self.folder)}\nReport: {self.folder / REPORT}")
