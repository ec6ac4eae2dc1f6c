"""Hooks that make things go wrong, for configs to import."""

import atexit
import os
import signal
import time
from pathlib import Path

import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS


@HOOKS.register_module()
class Poison(Hook):
    """Puts a NaN in the batches of these iterations."""

    def __init__(self, first, last):
        self.first, self.last = first, last

    def before_train_iter(self, runner, batch_idx, data_batch):
        if self.first <= runner.iter + 1 <= self.last:
            data_batch["inputs"][0] = data_batch["inputs"][0] * torch.nan


@HOOKS.register_module()
class Signal(Hook):
    """Signals the rank's process group at the start of an iteration, as a terminal does."""

    def __init__(self, name, iteration, rank=0):
        self.number, self.iteration, self.rank = signal.Signals[name], iteration, rank

    def before_train_iter(self, runner, batch_idx, data_batch):
        if (runner.iter + 1, runner.rank) == (self.iteration, self.rank):
            os.killpg(0, self.number)


@HOOKS.register_module()
class KillWhileSaving(Hook):
    """`kill -9` just before this iteration's save calls `os.fsync`, `os.replace` or `os.unlink`."""

    def __init__(self, iteration, call, skip=0):
        self.iteration, self.call, self.skip = iteration, call, skip

    def before_train_iter(self, runner, batch_idx, data_batch):
        if runner.iter + 1 == self.iteration:
            real = getattr(os, self.call)

            def deadly(*arguments, **options):
                if not self.skip:
                    os.kill(os.getpid(), signal.SIGKILL)
                self.skip -= 1
                return real(*arguments, **options)

            setattr(os, self.call, deadly)


@HOOKS.register_module()
class SignalThenSaveSlowly(Hook):
    """Each rank gets SIGTERM. Makes `marker` if rank 1 has left the loop while rank 0 saves."""

    def __init__(self, iteration, marker):
        self.iteration, self.marker = iteration, Path(marker)

    def before_train_iter(self, runner, batch_idx, data_batch):
        if runner.iter + 1 == self.iteration:
            os.kill(os.getpid(), signal.SIGTERM)
            if runner.rank:
                atexit.register(self.marker.with_suffix(".exit").touch)

    def before_save_checkpoint(self, runner, checkpoint):
        if runner.iter + 1 == self.iteration:
            time.sleep(3)
            if self.marker.with_suffix(".exit").exists():
                self.marker.touch()
