"""Saving a run so that nothing can lose it, and picking it up again."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import barrier, is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.registry import HOOKS

from mmseg_volo.engine.history import History
from mmseg_volo.engine.metric import ExactIoUMetric
from mmseg_volo.engine.progress import say, warn
from mmseg_volo.engine.step import unwrapped
from mmseg_volo.recipes.describing import describe_model
from mmseg_volo.recipes.text import PlainConfig
from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import replacing, write_json, write_text
from mmseg_volo_lite.labels.scheme import Scheme
from mmseg_volo_lite.scoring.confusion import Confusion
from mmseg_volo_lite.scoring.report import write_report
from mmseg_volo_lite.work_dir import CONFIG, LAST, METRICS, REPORT, checkpoints_in

FORMAT_VERSION = 1
_REFUSED = dict(
    out_dir="Checkpoints stay in the work dir: choose it with --work-dir.",
    backend_args="Checkpoints are local files.",
    file_client_args="Checkpoints are local files.",
    published_keys="`mmseg-volo export` makes a model to pass on.",
)


def _on_host(content: Any) -> Any:
    """Only tensors and built-in containers, so that a plain `torch.load` reads the file."""
    if isinstance(content, dict):
        return {key: _on_host(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return (list if isinstance(content, list) else tuple)(map(_on_host, content))
    if isinstance(content, np.generic):
        return content.item()
    return content.detach().cpu() if isinstance(content, torch.Tensor) else content


def checkpoint_of(runner: Any, done: int) -> dict:
    """In MMEngine's layout, plus the loop's own state."""
    loop, hub = runner.train_loop, runner.message_hub
    # What hooks have stored in the hub to find after a resume.
    resumed = {k: v for k, v in hub.runtime_info.items() if hub._resumed_keys.get(k, True)}
    notes = {k: v for k, v in resumed.items() if type(v) in (bool, int, float, str)}
    meta = dict(
        format_version=FORMAT_VERSION,
        iter=done,
        epoch=done // loop.iteration_of(1) if loop.by_epoch else 0,
        seed=loop.seed,
        experiment_name=runner.experiment_name,
        cfg=runner.cfg.pretty_text,
        dataset_meta=runner.train_dataloader.dataset.metainfo,
    )
    scheme, scale = Scheme.from_meta(meta["dataset_meta"]), getattr(runner, "trained_scale", None)
    meta["spec"] = describe_model(runner.cfg, unwrapped(runner.model), scheme, scale).to_dict()
    checkpoint = dict(
        meta=meta,
        state_dict=unwrapped(runner.model).state_dict(),
        optimizer=runner.optim_wrapper.state_dict(),
        param_schedulers=[scheduler.state_dict() for scheduler in runner.param_schedulers or []],
        message_hub=dict(
            log_scalars={}, runtime_info=notes | dict(cfg=meta["cfg"]), resumed_keys={}
        ),
        loop=loop.state_dict(),
    )
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    return _on_host(checkpoint)


def _link(target: Path, name: Path) -> None:
    try:
        os.link(target, name)
    except OSError:  # some file systems have no links
        with target.open("rb") as source, replacing(name) as copy:
            shutil.copyfileobj(source, copy)


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """`CheckpointHook`, which also saves before each validation and on a stop signal.

    Each checkpoint is written whole, as `iter_N.pth`; the stock hook's other names are links to it.
    The best one is always kept, by `save_best` or else by mIoU, and `metrics.json` and the report
    describe it.
    """

    def __init__(
        self,
        interval: int = 2000,
        max_keep_ckpts: int = 3,
        by_epoch: bool = False,
        meta: dict | None = None,
        **options: Any,
    ) -> None:
        for name, instead in _REFUSED.items():
            if options.get(name):
                raise UserError(f"default_hooks.checkpoint.{name} is not supported. {instead}")
        super().__init__(interval, by_epoch, max_keep_ckpts=max_keep_ckpts, **options)
        if self.args or meta:
            raise UserError(
                f"default_hooks.checkpoint takes no {listing(list(self.args) or ['meta'])}."
            )
        self.history: Any = None  # outside training
        self.losses: list[float] = []

    def before_train(self, runner: Any) -> None:
        loop, self.folder = runner.train_loop, Path(runner.work_dir)
        if self.by_epoch and not loop.by_epoch:
            raise UserError(
                "train_cfg counts iterations: set default_hooks.checkpoint.by_epoch=False."
            )
        metrics = runner.val_loop.evaluator.metrics if runner.val_loop else []
        if self.save_best and metrics and all(type(m) is ExactIoUMetric for m in metrics):
            self._check_save_best([key for metric in metrics for key in metric.result_keys()])
        self.history = History.resumed(self.folder, runner.iter) if runner.iter else History()
        barrier()  # all have read what rank 0 now rewrites
        if is_main_process():
            for partial in self.folder.glob(".*.partial"):
                if re.fullmatch(r"\.[0-9a-f]{12}\.partial", partial.name):
                    partial.unlink()
            self._write_config(runner)
            if runner.iter:
                self._publish(runner, runner.iter)
        scored = runner.iter in (iteration for iteration, _ in self.history.mIoU)
        if runner.iter and loop.validation_due(runner.iter) and not scored:
            runner.val_loop.run()  # the run ended between saving and validating

    def _write_config(self, runner: Any) -> None:
        path, text = self.folder / CONFIG, PlainConfig(runner.cfg.to_dict()).file_text
        if path.is_file() and path.read_bytes() != text.encode():
            shutil.copyfile(path, Path(runner.log_dir, "earlier_config.py"))  # it may be edited
        write_text(path, text)

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        loop, done = runner.train_loop, runner.iter + 1
        self.losses += [outputs["loss"]] if outputs and "loss" in outputs else []
        if self.losses and done % -(-runner.max_iters // 2000) == 0:
            self.history.loss.append((done, round(float(np.mean(self.losses)), 5)))
            self.losses = []
        if not loop.by_epoch or done % loop.iteration_of(1):
            self._save_if_due(runner, done)

    def after_train_epoch(self, runner: Any) -> None:
        if runner.train_loop.by_epoch:  # now that its schedulers have stepped
            self._save_if_due(runner, runner.iter)

    def _count(self, runner: Any, done: int) -> float:
        """Iteration `done` in this hook's own unit."""
        return done / runner.train_loop.iteration_of(1) if self.by_epoch else done

    def _save_if_due(self, runner: Any, done: int) -> None:
        loop, since_begin = runner.train_loop, self._count(runner, done) - self.save_begin
        on_time = self.interval > 0 and since_begin >= 0 and since_begin % self.interval == 0
        is_last = self.save_last and (done == runner.max_iters or loop.stop_training)
        needed = is_last or loop.validation_due(done)
        if not (on_time or needed or loop.stop_signal):
            return
        loop.settle()  # which can bring a stop signal to light
        # While steps fail, the weights may be the cause: do not rotate older ones away.
        if is_main_process() and (needed or loop.stop_signal or not loop.faults_in_a_row):
            self._save(runner, done)
            self.history.passing = [number for number in self.history.passing if number != done]
            if on_time or is_last:
                self._name(self.filename_tmpl.format(int(self._count(runner, done))), done)
            else:
                self.history.passing.append(done)
            self._publish(runner, done)

    def _save(self, runner: Any, done: int) -> None:
        checkpoint = checkpoint_of(runner, done)
        moments = checkpoint["optimizer"]["state"].values()
        tensors = [*checkpoint["state_dict"].values(), *(t for m in moments for t in m.values())]
        if not all(t.isfinite().all() for t in tensors if isinstance(t, torch.Tensor)):
            raise UserError(
                f"The weights overflowed by iteration {done}, so they are not saved and the run "
                "stops. Earlier checkpoints are intact. Lower the learning rate."
            )
        if not self.save_optimizer:
            del checkpoint["optimizer"]
        if not self.save_param_scheduler:
            del checkpoint["param_schedulers"]
        with replacing(self.folder / f"iter_{done}.pth") as file:
            torch.save(checkpoint, file)

    def _name(self, name: str, done: int) -> None:
        """Give a checkpoint a second name."""
        path, target = self.folder / name, self.folder / f"iter_{done}.pth"
        if name in self.history.links:
            path.unlink(missing_ok=True)
        if path != target and not path.exists():
            self.history.links[name] = done
            self.history.write(self.folder)
            _link(target, path)

    def _rules(self, metrics: dict, metric: Any) -> dict[str, Any]:
        """For each metric whose best is kept, whether one score beats another."""
        if not self.save_best:
            return {metric.key_of("mIoU"): lambda new, old: new >= old}
        if "auto" in self.key_indicators:
            self._init_rule(self.rules, [next(iter(metrics))])
        self._check_save_best(list(metrics))
        return self.is_better_than

    def _check_save_best(self, known: list[str]) -> None:
        # A model's own `val_step` can add losses.
        asked = [
            key
            for key in self.key_indicators
            if key != "auto" and (self.history or "loss" not in key)
        ]
        if unknown := [key for key in asked if key not in known]:
            raise UserError(
                f"default_hooks.checkpoint.save_best names {listing(unknown)}, but validation "
                f"gives {listing(known, 20)}."
            )

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        if not self.history or runner.val_loop.metric.format_only:
            return
        metric, history, done = runner.val_loop.metric, self.history, runner.iter
        if not metric.confusion:
            raise UserError("The validation masks have no labelled pixel. Run `mmseg-volo check`.")
        counts = (history.best or {}).get("counts")
        if counts and not np.array_equal(np.sum(counts, 1), metric.confusion.counts.sum(1)):
            warn("The validation labels have changed, so earlier scores do not count.")
            history.start_scores_afresh()
        history.mIoU.append((done, metric.scores["mIoU"]))
        say(f"Iteration {done}: validation mIoU {metric.scores['mIoU']:.2f}")
        rules = self._rules(metrics, metric)
        if not is_main_process() or not done:
            return
        # Those that watch the scores have just stepped. And a hook may validate at any time.
        watching = any(getattr(s, "need_val_args", False) for s in runner.param_schedulers or [])
        if watching or done not in checkpoints_in(self.folder):
            self._save(runner, done)
        earlier = {key: history.best_score(key) for key in rules}
        if earlier[next(iter(rules))] is None:
            history.start_scores_afresh()  # if `save_best` has changed, its old pick stays
        for place, (key, beats) in enumerate(rules.items()):
            if earlier[key] is None or beats(metrics[key], earlier[key]):
                self._crown(runner, key, metrics, is_first=not place)
        self._publish(runner, done)

    def _crown(self, runner: Any, key: str, metrics: dict, is_first: bool) -> None:
        metric, done = runner.val_loop.metric, runner.iter
        leader: dict[str, Any] = dict(iteration=done, score=float(metrics[key]))
        if self.save_best:
            name = self.filename_tmpl.format(int(self._count(runner, done)))
            leader["name"] = f"best_{key}_{name}".replace("/", "_")
            self._name(leader["name"], done)
        if old_name := self.history.leaders.get(key, {}).get("name"):
            self._unname([old_name] if old_name != leader.get("name") else [])
        self.history.leaders[key] = leader
        if is_first:
            self.history.best = dict(
                iteration=done,
                mIoU=metric.scores["mIoU"],
                summary=metric.summary(metrics),
                counts=metric.confusion.counts.tolist(),
                worst=metric.worst_pictures(),
            )

    def _unname(self, names: list[str]) -> None:
        for name in names:
            if self.history.links.pop(name, None):
                (self.folder / name).unlink(missing_ok=True)

    def _best_confusion(self, runner: Any) -> Confusion | None:
        counts = (self.history.best or {}).get("counts")
        classes = runner.train_dataloader.dataset.metainfo["classes"]
        left_out = runner.val_loop and runner.val_loop.metric.ignore_index
        return Confusion(classes, np.array(counts), left_out) if counts else None

    def _publish(self, runner: Any, done: int) -> None:
        """Each file is replaced whole, and checkpoints go last, so a kill anywhere is harmless."""
        history, best = self.history, self.history.best
        write_text(self.folder / LAST, str(self.folder / f"iter_{done}.pth"))
        history.write(self.folder)
        if not best:
            (self.folder / METRICS).unlink(missing_ok=True)
        elif confusion := self._best_confusion(runner):
            name, summary = (
                f"iter_{best['iteration']}.pth",
                best.get("summary") or confusion.metrics(),
            )
            write_json(self.folder / METRICS, summary | dict(checkpoint=name))
            palette = runner.train_dataloader.dataset.metainfo["palette"]
            title, curves = (
                f"{self.folder.name}: {name}",
                dict(loss=history.loss, mIoU=history.mIoU),
            )
            write_report(self.folder / REPORT, title, confusion, palette, best["worst"], curves)
        saved = {n: path for n, path in checkpoints_in(self.folder).items() if n <= done}
        for number in history.spare(list(saved), self.max_keep_ckpts):
            self._unname([name for name, target in history.links.items() if target == number])
            saved[number].unlink()

    def after_train(self, runner: Any) -> None:
        if is_main_process() and (confusion := self._best_confusion(runner)):
            best = self.folder / f"iter_{self.history.best['iteration']}.pth"
            say(f"{confusion}\nBest checkpoint: {best}\nReport: {self.folder / REPORT}")
        self.history = None
