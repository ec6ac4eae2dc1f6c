"""The training loop: the recipe's batch on any hardware, guards, and a clean stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import torch
from mmengine.dist import all_gather_object
from mmengine.registry import LOOPS
from mmengine.runner import IterBasedTrainLoop
from torch import nn
from torch.utils.data import DataLoader

from mmseg_volo.engine.batches import (
    Batches,
    BatchPlan,
    batch_keys,
    build_dataset,
    load,
    seed_everything,
)
from mmseg_volo.engine.progress import say, warn
from mmseg_volo.engine.step import GuardedStep, Outcome, unwrapped
from mmseg_volo.errors import Stopped, UserError, listing

_PATIENCE = 10  # non-finite steps in a row
_CPU_PIXELS_PER_PASS = 2**20


@LOOPS.register_module()
class GuardedTrainLoop(IterBasedTrainLoop):
    """Iterations are optimiser steps.

    Args:
        batch_size: samples per step, over all ranks. A `batch_size` in the loader's config wins:
            it is per rank, with no accumulation.
        micro_batch_size: the most that one device takes at once; by default, what fits.
    """

    def __init__(
        self,
        runner: Any,
        dataloader: dict,
        batch_size: int | None = None,
        micro_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        self.loader_cfg, self.batches = dataloader, Batches(build_dataset(dataloader))
        # Hooks ask the loop's loader for its length and data set. `run` makes the one that reads.
        super().__init__(runner, DataLoader(self.batches), **options)
        if (per_rank := dataloader.get("batch_size")) is not None:
            batch_size, micro_batch_size = per_rank * runner.world_size, per_rank
        sizes = dict(
            batch_size=batch_size, max_iters=self.max_iters, val_interval=self.val_interval
        )
        for name, size in (sizes | dict(micro_batch_size=micro_batch_size or 1)).items():
            if not isinstance(size, int) or size < 1:
                raise UserError(f"train_cfg.{name}={size} must be a whole number from 1 up.")
        self.batch_size: Any = batch_size
        self.micro_batch_size = micro_batch_size
        self.resumed: dict = {}
        self.faults_in_a_row = 0
        self.stop_signal = 0  # agreed on by all ranks
        self._signal_seen = 0
        self._unread: list[tuple[int, list[str], Outcome]] = []

    def validation_due(self, done: int) -> bool:
        on_time = done % self.val_interval == 0 or done == self.max_iters
        return self.runner.val_loop is not None and done >= self.val_begin and on_time

    def state_dict(self) -> dict:
        return dict(self.step.state_dict(), faults_in_a_row=self.faults_in_a_row)

    def _fitting_batch(self) -> int:
        """How many samples one device takes at once."""
        share = -(-self.batch_size // self.runner.world_size)
        if self.step.device.type != "cuda":
            height, width = getattr(self.step.module.data_preprocessor, "size", None) or (512, 512)
            return max(_CPU_PIXELS_PER_PASS // (height * width), 2)
        peaks = []
        for count in range(1, min(share, 2) + 1):
            if isinstance(batch := self.batches[0, range(count)], UserError):
                raise batch
            torch.cuda.reset_peak_memory_stats()
            self.step.trial(batch)
            peaks.append(torch.cuda.max_memory_allocated())
        # AdamW has yet to make its two moments, unless this run was resumed.
        moments = 0 if self.resumed else 2 * sum(p.nbytes for p in self.step.parameters)
        room = 0.8 * (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) - moments
        per_sample = max(peaks[-1] - peaks[0], (peaks[0] - torch.cuda.memory_allocated()) / 2)
        return min(all_gather_object(max(1 + int((room - peaks[0]) / per_sample), 1)))

    def _announce(self, plan: BatchPlan) -> None:
        synced = any(isinstance(module, nn.SyncBatchNorm) for module in self.step.module.modules())
        at_once = len(plan.shares(0)[0])
        seen = -(-plan.total // plan.passes) if synced else at_once
        module, size = self.step.module, sum(p.numel() for p in self.step.parameters)
        say(f"Training {type(module.backbone).__name__}, {size / 1e6:.1f}M parameters in all.")
        say(
            f"Effective batch {plan.total} (devices: {plan.ranks} x {self.step.device.type}, "
            f"images at once on each: {at_once}, accumulated passes: {plan.passes}). "
            f"BatchNorm sees {seen}. Seed {self.runner.seed}."
        )

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """The first SIGTERM or Ctrl-C waits for the step and its checkpoint. A second does not."""

        def note(number: int, frame: object) -> None:
            if self._signal_seen and number == signal.SIGINT:
                raise Stopped(number, "Stopped without saving.")
            self._signal_seen = number

        main = threading.current_thread() is threading.main_thread()
        old = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if main}
        try:
            yield
        finally:
            for number, handler in old.items():
                signal.signal(number, handler)

    def settle(self, keep: int = 0) -> dict[str, float] | None:
        """Read the outcomes of all but the last `keep` steps, and return the latest losses."""
        losses = None
        while len(self._unread) > keep:
            done, files, outcome = self._unread.pop(0)
            losses = outcome.read()
            if losses.pop("stop"):
                self.stop_signal = self._signal_seen or signal.SIGTERM
            self.faults_in_a_row = self.faults_in_a_row + 1 if losses.pop("skipped") else 0
            if not self.faults_in_a_row:
                continue
            losses, files = None, [f for own in all_gather_object(files) for f in own]
            fault = f"The loss or a gradient is not finite at iteration {done}, on these files:"
            fault += f" {listing(files, 16)}."
            # Float16 overflows as a matter of course while its loss scale settles.
            patience, at_the_end = (3 * _PATIENCE,) * 2 if self.step.scales_loss else (_PATIENCE, 2)
            if self.faults_in_a_row >= (
                min(at_the_end, done) if done == self.max_iters else patience
            ):
                raise UserError(
                    f"{fault} That makes {self.faults_in_a_row} in a row, so the run stops; none "
                    "of them reached the weights. Check those files, or lower the learning rate."
                )
            warn(f"{fault} The step is skipped.")
        return losses

    def run_iter(self, data_batch: list[dict]) -> None:
        runner, on_gpu = self.runner, self.step.device.type == "cuda"
        runner.call_hook("before_train_iter", batch_idx=self._iter, data_batch=data_batch[0])
        seed_everything(runner.seed, 2, self._iter, runner.rank, gpus=on_gpu)
        files = [s.get("img_path", "?") for batch in data_batch for s in batch["data_samples"]]
        outcome = self.step(data_batch, self.weights, lambda: self._signal_seen)
        self._unread.append((self._iter + 1, files, outcome))
        # A GPU's outcome is read a step late, so that its queue never runs dry.
        losses = self.settle(keep=int(on_gpu and not self.validation_due(self._iter + 1)))
        runner.call_hook(
            "after_train_iter", batch_idx=self._iter, data_batch=data_batch[0], outputs=losses
        )
        self._iter += 1

    def _run_until_validation(self, batches: Iterator[dict]) -> None:
        self.runner.model.train()
        with self._deferring_signals():
            while self._iter < self.max_iters and not (self.stop_training or self.stop_signal):
                self.run_iter(list(islice(batches, len(self.weights))))
                self._decide_current_val_interval()
                if self.validation_due(self._iter):
                    break
        # A signal during the last save needs no further step, if there is nobody to agree with.
        if number := self.stop_signal or (self.runner.world_size == 1 and self._signal_seen):
            raise Stopped(number, f"Stopped at iteration {self._iter}. Continue with --resume.")

    def run(self) -> nn.Module:
        runner = self.runner
        self.step = GuardedStep(runner.model, runner.optim_wrapper, runner.cfg.get("amp"))
        if self.resumed:
            self.step.load_state_dict(self.resumed)
            self.faults_in_a_row = self.resumed["faults_in_a_row"]
        runner.model.train()
        plan = BatchPlan(
            self.batch_size, runner.world_size, self.micro_batch_size or self._fitting_batch()
        )
        self.weights = plan.weights(runner.rank)
        self._announce(plan)
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        keys = batch_keys(plan, runner.rank, runner.seed, range(self._iter, self.max_iters))
        with closing(load(self.batches, keys, self.loader_cfg, self.step.device)) as batches:
            while self._iter < self.max_iters and not self.stop_training:
                self._run_until_validation(batches)
                if self.validation_due(self._iter):
                    runner.val_loop.run()
        runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return unwrapped(runner.model)
