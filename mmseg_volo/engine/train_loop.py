"""The training loops: the recipe's batch on any hardware, guards, and a clean stop."""

import signal
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop
from torch import nn
from torch.utils.data import DataLoader

from mmseg_volo.engine.batches import BatchPlan, seed_everything
from mmseg_volo.engine.guard import guarded
from mmseg_volo.engine.loading import Batches, Draw, read_ahead
from mmseg_volo.engine.progress import say, warn
from mmseg_volo.engine.sampling import build_train_loader, draws_of
from mmseg_volo.engine.signals import StopSignal
from mmseg_volo.engine.step import Outcome, TrainStep, samples_in, unwrapped
from mmseg_volo.heads import FusedMask2FormerHead
from mmseg_volo_lite.errors import Stopped, UserError, listing

_PATIENCE = 10  # non-finite steps in a row


def _check_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise UserError(f"train_cfg.{name}={value} must be a whole number from 1 up.")


def _reads_each_step(hook: Any) -> bool:
    """Whether this is a user's hook that must get each step's own losses, as it does in stock."""
    package = hook.after_train_iter.__module__.partition(".")[0]
    return package not in ("mmengine", "mmseg", "mmseg_volo")


class Guarded(BaseLoop):
    """What the two loops share. A run by iterations is one long epoch, as it is in MMEngine.

    Args:
        batch_size: samples per iteration, over all ranks. A `batch_size` in the loader's config
            wins: it is per rank, and taken at once unless `micro_batch_size` is given.
        micro_batch_size: the most that one device takes at once; by default, what fits.
    """

    by_epoch: bool
    # The stock loops have these.
    dataloader: Any
    max_iters: Any
    val_begin: int
    val_interval: int
    dynamic_milestones: list[int]
    dynamic_intervals: list[int]
    stop_training: bool
    _decide_current_val_interval: Any
    _epoch: int
    _iter: int

    def _build_loader(
        self, runner: Any, cfg: dict, batch_size: int | None, micro_batch_size: int | None
    ) -> DataLoader:
        """Also sets the loop's own state, as the stock constructors take a finished loader."""
        if (per_rank := cfg.get("batch_size")) is not None:
            batch_size = per_rank * runner.world_size
            micro_batch_size = micro_batch_size or per_rank
        _check_counts(batch_size=batch_size, micro_batch_size=micro_batch_size or 1)
        self.batch_size: int = batch_size or 0
        self.micro_batch_size = micro_batch_size
        self.seed = all_gather_object(runner.seed)[0]  # `diff_rank_seed` must not split the order
        self.resumed: dict = {}
        self.faults_in_a_row = 0
        self.stop_signal = 0  # agreed on by all ranks
        self._signal = StopSignal()
        self._unread: list[tuple[int, list[str], Outcome]] = []

        return build_train_loader(runner, cfg, self.batch_size, self.seed, self.by_epoch)

    def iteration_of(self, count: int) -> int:
        """The iteration at which this many of the loop's own units end."""
        return count * len(self.dataloader) if self.by_epoch else count

    def validation_due(self, done: int) -> bool:
        """Whether validation follows iteration `done`."""
        units, within = divmod(done, self.iteration_of(1))
        starts = zip(self.dynamic_milestones, self.dynamic_intervals)
        interval = [interval for start, interval in starts if start <= units + 1][-1]
        on_time = not within and (units % interval == 0 or done == self.max_iters)
        return self.runner.val_loop is not None and units >= self.val_begin and on_time

    def ends_after(self, done: int) -> bool:
        """Whether iteration `done` is the last. A hook's `stop_training` lets an epoch finish."""
        return done == self.max_iters or (self.stop_training and done % self.iteration_of(1) == 0)

    def state_dict(self) -> dict:
        """What a resume needs besides the iteration."""
        return dict(self.wrapper.scale_state(), faults_in_a_row=self.faults_in_a_row)

    def _trial_batch(self, size: int) -> dict:
        numbers = (place % len(self.dataloader.dataset) for place in range(size))
        batch = Batches(self.dataloader)[[Draw(number, (0, number)) for number in numbers]]
        if isinstance(batch, UserError):
            raise batch
        return batch

    def _plan_batch(self) -> BatchPlan:
        ranks, model = self.runner.world_size, unwrapped(self.runner.model)
        most = self.micro_batch_size or self.step.fitting_batch(
            self._trial_batch, -(-self.batch_size // ranks)
        )
        plan = BatchPlan(self.batch_size, ranks, most)
        synced = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        if synced and not plan.is_even:
            raise UserError(
                f"train_cfg.batch_size={plan.total}, at most {most} at once, leaves one of {ranks} "
                "ranks without an image in a pass, but SyncBN needs one from each. Use a multiple "
                f"of {ranks}, or fewer ranks."
            )
        at_once = len(plan.shares(0)[0])
        seen = -(-plan.total // plan.passes) if synced else at_once
        size = sum(p.numel() for p in model.parameters())
        say(f"Training {type(model.backbone).__name__}, {size / 1e6:.1f}M parameters in all.")
        say(
            f"Effective batch {plan.total} (devices: {plan.ranks} x {self.step.device.type}, "
            f"images at once on each: {at_once}, accumulated passes: {plan.passes}). "
            f"BatchNorm sees {seen}. Seed {self.seed}."
        )
        return plan

    def settle(self, keep: int = 0) -> dict[str, float] | None:
        """Read the outcomes of all but the last `keep` steps, and return the latest losses."""
        losses = None
        while len(self._unread) > keep:
            done, files, outcome = self._unread.pop(0)
            losses = outcome.read()
            if losses.pop("stop"):
                self.stop_signal = self._signal.number or signal.SIGTERM
            skipped = losses.pop("skipped")
            if skipped > 0:
                self.faults_in_a_row += 1
                self._report_fault(done, files)
                losses = losses if self._is_watched else None  # they would blot out the log's means
            elif skipped == 0:
                self.faults_in_a_row = 0
        return losses

    def _report_fault(self, done: int, own_files: list[str]) -> None:
        files = [file for of_rank in all_gather_object(own_files) for file in of_rank]
        fault = f"The loss or a gradient is not finite at iteration {done}, on these files:"
        fault += f" {listing(files, 16)}."
        # Float16 overflows as a matter of course while its loss scale settles.
        patience, at_the_end = (3 * _PATIENCE,) * 2 if self.wrapper.scales_loss else (_PATIENCE, 2)
        if self.faults_in_a_row >= (min(at_the_end, done) if done == self.max_iters else patience):
            raise UserError(
                f"{fault} That makes {self.faults_in_a_row} in a row, so the run stops; none "
                "of them reached the weights. Check those files, or lower the learning rate."
            )
        warn(f"{fault} The step is skipped.")

    def _train_on(self, index: int, batch: dict) -> None:
        runner, on_gpu = self.runner, self.step.device.type == "cuda"
        seed_everything(self.seed, 2, self._iter, runner.rank, gpus=on_gpu)
        runner.call_hook("before_train_iter", batch_idx=index, data_batch=batch)
        files = [sample.get("img_path", "?") for sample in samples_in(batch)]
        head = getattr(unwrapped(runner.model), "decode_head", None)
        if isinstance(head, FusedMask2FormerHead):
            head.begin_step(samples_in(batch), self.plan.counted_places(runner.rank))
        outcome = self.step(batch, self.plan.parts(runner.rank, len(files)), self._signal)
        self._unread.append((self._iter + 1, files, outcome))
        # A GPU's outcome is read a step late, so that its queue never runs dry.
        can_wait = on_gpu and not self._is_watched and not self.validation_due(self._iter + 1)
        losses = self.settle(keep=int(can_wait))
        outputs = {name: torch.tensor(x) for name, x in losses.items()} if losses else None
        runner.call_hook("after_train_iter", batch_idx=index, data_batch=batch, outputs=outputs)
        self._iter += 1

    def _train_until_validation(self, batches: Iterable[dict]) -> None:
        """Returns at the end of `batches` too. An epoch's end is part of what a stop waits for."""
        self.runner.model.train()
        with self._signal.deferred():
            for batch in batches:
                self._take(batch)
                if self.by_epoch and self._iter % len(self.dataloader) == 0:
                    self.runner.call_hook("after_train_epoch")
                    self._epoch += 1
                self._decide_current_val_interval()
                done = self._iter
                if self.stop_signal or self.ends_after(done) or self.validation_due(done):
                    break
            # No rank leaves while rank 0 is saving: a launcher would then kill it.
            number = max(all_gather_object(self.stop_signal or self._signal.number))
        if number and (self.stop_signal or self.validation_due(self._iter)):
            raise Stopped(number, f"Stopped at iteration {self._iter}. Continue with --resume.")

    def _take(self, batch: dict) -> None:
        raise NotImplementedError

    def _train_until(self, last: int) -> None:
        draws = draws_of(self, self.plan, range(self._iter, last))
        with closing(read_ahead(self.dataloader, draws)) as batches:
            while self._iter < last and not self.stop_training:
                before = self._iter
                self._train_until_validation(batches)
                if self._iter == before:
                    raise UserError(
                        "train_dataloader's sampler gave fewer batches than its length."
                    )
                if self.validation_due(self._iter):
                    self.runner.val_loop.run()

    def _get_ready(self) -> None:
        runner = self.runner
        _check_counts(val_interval=self.val_interval)
        self.wrapper = guarded(runner.optim_wrapper)
        self.wrapper.watch(runner.model, runner.cfg.get("amp"))
        self.step = TrainStep(runner.model, self.wrapper)
        if self.resumed:
            self.wrapper.load_scale_state(self.resumed)
            self.faults_in_a_row = self.resumed["faults_in_a_row"]
        self._is_watched = any(map(_reads_each_step, runner.hooks))
        runner.model.train()
        self.plan = self._plan_batch()


@LOOPS.register_module()
class GuardedTrainLoop(Guarded, IterBasedTrainLoop):
    """`IterBasedTrainLoop`, with the guards and arguments of `Guarded`."""

    by_epoch = False

    def __init__(
        self,
        runner: Any,
        dataloader: dict,
        batch_size: int | None = None,
        micro_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        loader = self._build_loader(runner, dataloader, batch_size, micro_batch_size)
        # The stock constructor starts the workers of the loader that it is given.
        IterBasedTrainLoop.__init__(self, runner, DataLoader(loader.dataset), **options)
        self.dataloader = loader
        _check_counts(max_iters=self.max_iters)

    def run_iter(self, data_batch: dict) -> None:  # type: ignore[override]
        self._train_on(self._iter, data_batch)

    def _take(self, batch: dict) -> None:
        self.run_iter(batch)

    def run(self) -> nn.Module:
        self._get_ready()
        self.runner.call_hook("before_train")
        self.runner.call_hook("before_train_epoch")
        self._train_until(self.max_iters)
        self.runner.call_hook("after_train_epoch")
        self.runner.call_hook("after_train")
        return unwrapped(self.runner.model)


@LOOPS.register_module()
class GuardedEpochLoop(Guarded, EpochBasedTrainLoop):
    """`EpochBasedTrainLoop`, with the guards and arguments of `Guarded`. It resumes mid-epoch."""

    by_epoch = True

    def __init__(
        self,
        runner: Any,
        dataloader: dict,
        batch_size: int | None = None,
        micro_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        loader = self._build_loader(runner, dataloader, batch_size, micro_batch_size)
        EpochBasedTrainLoop.__init__(self, runner, loader, **options)
        _check_counts(max_epochs=self.max_epochs)

    def run_iter(self, idx: int, data_batch: dict) -> None:  # type: ignore[override]
        self._train_on(idx, data_batch)

    def _take(self, batch: dict) -> None:
        self.run_iter(self._iter % len(self.dataloader), batch)

    def run(self) -> nn.Module:
        self._get_ready()
        self.runner.call_hook("before_train")
        while self._epoch < self.max_epochs and not self.stop_training:
            self.runner.call_hook("before_train_epoch")
            self._train_until(self.iteration_of(self._epoch + 1))
        self.runner.call_hook("after_train")
        return unwrapped(self.runner.model)
