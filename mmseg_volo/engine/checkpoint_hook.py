"""When a run is saved, and which checkpoint is its best."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import barrier, is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.registry import HOOKS

from mmseg_volo.engine.checkpoints import checkpoint_of, write_checkpoint
from mmseg_volo.engine.metric import ExactIoUMetric
from mmseg_volo.engine.progress import say, warn
from mmseg_volo.engine.records import Records
from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.work_dir import REPORT, checkpoints_in

_REFUSED = dict(
    out_dir="Checkpoints stay in the work dir: choose it with --work-dir.",
    backend_args="Checkpoints are local files.",
    file_client_args="Checkpoints are local files.",
    published_keys="`mmseg-volo export` makes a model to pass on.",
)
_OWN_NAME = re.compile(r"iter_(\d+)\.pth")
_CURVE_POINTS = 2000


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
        if by_epoch and _OWN_NAME.fullmatch(self.filename_tmpl.format(1)):
            raise UserError(
                f"default_hooks.checkpoint.filename_tmpl={self.filename_tmpl!r} would name epochs "
                "as iterations are named. Use 'epoch_{}.pth'."
            )
        self.records: Any = None  # outside training
        self.losses: list[float] = []

    def before_train(self, runner: Any) -> None:
        loop = runner.train_loop
        if self.by_epoch and not loop.by_epoch:
            raise UserError(
                "train_cfg counts iterations: set default_hooks.checkpoint.by_epoch=False."
            )
        metrics = runner.val_loop.evaluator.metrics if runner.val_loop else []
        if self.save_best and metrics and all(type(m) is ExactIoUMetric for m in metrics):
            known = [key for metric in metrics for key in metric.result_keys()]
            # A model's own `val_step` can add losses.
            self._check_save_best(known + [key for key in self.key_indicators if "loss" in key])
        self.records = Records(runner)
        barrier()  # all have read what rank 0 now rewrites
        if is_main_process():
            self.records.begin(runner.cfg, Path(runner.log_dir))
            if runner.iter:
                self.records.publish(runner.iter, self.max_keep_ckpts)
        scored = runner.iter in (iteration for iteration, _ in self.records.history.mIoU)
        if runner.iter and loop.validation_due(runner.iter) and not scored:
            runner.val_loop.run()  # the run ended between saving and validating

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        loop, done = runner.train_loop, runner.iter + 1
        if outputs and "loss" in outputs and math.isfinite(outputs["loss"]):
            self.losses.append(float(outputs["loss"]))
        if self.losses and done % math.ceil(runner.max_iters / _CURVE_POINTS) == 0:
            self.records.history.loss.append((done, round(float(np.mean(self.losses)), 5)))
            self.losses = []
        if not loop.by_epoch or done % loop.iteration_of(1):
            self._save_if_due(runner, done)

    def after_train_epoch(self, runner: Any) -> None:
        if runner.train_loop.by_epoch:  # now that its schedulers have stepped
            self._save_if_due(runner, runner.iter)

    def _count(self, runner: Any, done: int) -> float:
        """Iteration `done` in this hook's own unit."""
        return done / runner.train_loop.iteration_of(1) if self.by_epoch else done

    def _stock_name(self, runner: Any, done: int) -> str:
        return self.filename_tmpl.format(int(self._count(runner, done)))

    def _save_if_due(self, runner: Any, done: int) -> None:
        if done in self.records.history.kept:  # claimed before the schedulers had stepped
            self._save(runner, done)
        loop, since_begin = runner.train_loop, self._count(runner, done) - self.save_begin
        on_time = self.interval > 0 and since_begin >= 0 and since_begin % self.interval == 0
        is_last = self.save_last and loop.ends_after(done)
        needed = is_last or loop.validation_due(done)
        if not (on_time or needed or loop.stop_signal):
            return
        loop.settle()  # which can bring a stop signal to light
        # While steps fail, the weights may be the cause: do not rotate older ones away.
        if is_main_process() and (needed or loop.stop_signal or not loop.faults_in_a_row):
            self._save(runner, done)
            history = self.records.history
            history.passing = [number for number in history.passing if number != done]
            if on_time or is_last:
                self.records.add_name(self._stock_name(runner, done), done)
            else:
                history.passing.append(done)
            self.records.publish(done, self.max_keep_ckpts)

    def _save(self, runner: Any, done: int) -> None:
        wanted = dict(optimizer=self.save_optimizer, param_schedulers=self.save_param_scheduler)
        left_out = [part for part, is_wanted in wanted.items() if not is_wanted]
        write_checkpoint(checkpoint_of(runner, done), self.records.checkpoint(done), left_out)

    def claims(self, runner: Any, path: Path) -> bool:
        """Whether this hook has written `path`, which another hook asks the runner to save.

        An `iter_N.pth` in the work dir must be resumable. It is never rotated away.
        """
        if not self.records or path.parent.resolve() != self.records.folder.resolve():
            return False
        if not (match := _OWN_NAME.fullmatch(path.name)):
            self.records.remove_name(path.name)  # writing through a link would change its target
            return False
        done = int(match[1])
        if done not in (runner.iter, runner.iter + 1) or path.name != f"iter_{done}.pth":
            raise UserError(
                f"A hook saves {path} at iteration {runner.iter}, but such names stand for the "
                "run's own iterations. Give it another name."
            )
        self.records.history.kept.append(done)
        self.records.history.write(self.records.folder)
        if done > runner.iter or not path.is_file():
            self._save(runner, done)
        return True

    def _rules(self, metrics: dict, metric: Any) -> dict[str, Any]:
        """For each metric whose best is kept, whether one score beats another."""
        if not self.save_best:
            return {metric.key_of("mIoU"): lambda new, old: new >= old}
        if "auto" in self.key_indicators:
            self._init_rule(self.rules, [next(iter(metrics))])
        self._check_save_best(list(metrics))
        return self.is_better_than

    def _check_save_best(self, known: list[str]) -> None:
        if unknown := [key for key in self.key_indicators if key not in (*known, "auto")]:
            raise UserError(
                f"default_hooks.checkpoint.save_best names {listing(unknown)}, but validation "
                f"gives {listing(known, 20)}."
            )

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        if not self.records or runner.val_loop.metric.format_only:
            return
        metric, history, done = runner.val_loop.metric, self.records.history, runner.iter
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
        # Schedulers that watch the scores have just stepped. And a hook may validate at any time.
        watching = any(getattr(s, "need_val_args", False) for s in runner.param_schedulers or [])
        if watching or done not in checkpoints_in(self.records.folder):
            self._save(runner, done)
        earlier = {key: history.best_score(key) for key in rules}
        if earlier[next(iter(rules))] is None:
            history.start_scores_afresh()  # if `save_best` has changed, its old pick stays
        for place, (key, beats) in enumerate(rules.items()):
            if earlier[key] is None or beats(metrics[key], earlier[key]):
                self._note_best(runner, key, metrics, is_first=not place)
        self.records.publish(done, self.max_keep_ckpts)

    def _note_best(self, runner: Any, key: str, metrics: dict, is_first: bool) -> None:
        """This validation is the best by `key`. The report follows the first of `save_best`."""
        metric, history, done = runner.val_loop.metric, self.records.history, runner.iter
        leader: dict[str, Any] = dict(iteration=done, score=float(metrics[key]))
        if self.save_best:
            leader["name"] = f"best_{key}_{self._stock_name(runner, done)}".replace("/", "_")
            self.records.add_name(leader["name"], done)
        old_name = history.leaders.get(key, {}).get("name")
        if old_name and old_name != leader.get("name"):
            self.records.remove_name(old_name)
        history.leaders[key] = leader
        if is_first:
            history.best = dict(
                iteration=done,
                mIoU=metric.scores["mIoU"],
                summary=metric.summary(metrics),
                counts=metric.confusion.counts.tolist(),
                worst=metric.worst_pictures(),
            )

    def after_train(self, runner: Any) -> None:
        records, self.records = self.records, None
        if is_main_process() and (confusion := records.best_confusion()):
            best = records.checkpoint(records.history.best["iteration"])
            say(f"{confusion}\nBest checkpoint: {best}\nReport: {records.folder / REPORT}")
