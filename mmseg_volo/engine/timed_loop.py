"""A run whose length is a time. Its schedule follows the clock, so it ends complete."""

import math
import time
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.registry import LOOPS

from mmseg_volo.engine.optim import WarmupPolyLR
from mmseg_volo.engine.progress import warn
from mmseg_volo.engine.train_loop import GuardedTrainLoop
from mmseg_volo_lite.errors import UserError

_UNKNOWN = 2**31  # iterations
_FEWEST_STEPS = 10
_EXIT_SECONDS = 1.0
_SECONDS_BETWEEN_LOOKS = 1.0  # at the clock, for which the ranks wait for each other


@LOOPS.register_module()
class TimedTrainLoop(GuardedTrainLoop):
    """Trains for `minutes`, counted from the start of the command and over all resumes.

    `max_iters` is only the unit of the schedule: `val_interval` and the scheduler's steps are taken
    as shares of it. While the loop runs, its `max_iters` is the estimate of the real number.
    """

    _max_iters: int

    def __init__(self, runner: Any, dataloader: dict, minutes: float, **options: Any) -> None:
        super().__init__(runner, dataloader, **options)
        if not 0 < minutes < math.inf:
            raise UserError(f"train_cfg.minutes={minutes} must be above 0.")
        if options.get("dynamic_intervals"):
            raise UserError("A run of fixed minutes takes no train_cfg.dynamic_intervals.")
        self.seconds, self.schedule_steps = 60 * minutes, self._max_iters
        self._max_iters = _UNKNOWN
        self._started = getattr(runner, "started", None) or time.monotonic()
        self.progress = 0.0  # the share of the schedule that lies behind
        self._validated_after = 0  # the iteration of the latest validation, or of one that is due
        self._validation_seconds = 0.0
        self._step_seconds = self._step_ended = 0.0
        self._next_look, self._last_look = 0, (0, 0.0)

    def _spent(self) -> float:
        return time.monotonic() - self._started

    def state_dict(self) -> dict:
        clock = dict(
            seconds=self.seconds,
            spent=self._spent(),
            progress=self.progress,
            validated_after=self._validated_after,
            validation_seconds=self._validation_seconds,
        )
        return super().state_dict() | dict(clock=clock)

    def _resume_clock(self) -> None:
        if not (clock := self.resumed.get("clock")):
            raise UserError("This run was not started with --minutes. Resume it without.")
        self._started -= clock["spent"]
        # More minutes move the run back in its schedule.
        self.progress = clock["progress"] * min(clock["seconds"] / self.seconds, 1)
        self._validated_after = clock["validated_after"]
        self._validation_seconds = clock["validation_seconds"]
        self._step_ended = self._spent()  # a validation that the stop cut off comes next

    def _get_ready(self) -> None:
        if not all(isinstance(s, WarmupPolyLR) for s in self.runner.param_schedulers or []):
            raise UserError("A run of fixed minutes takes only WarmupPolyLR as param_scheduler.")
        super()._get_ready()
        if self.resumed:
            self._resume_clock()
        # Until their pace is known, steps hardly move the schedule.
        self._max_iters = self._iter + (0 if self.progress == 1 else max(self.schedule_steps, 1000))
        self._next_look = self._iter + 2  # the first steps are slow, and tell nothing

    def validation_due(self, done: int) -> bool:
        return self.runner.val_loop is not None and done in (self._validated_after, self.max_iters)

    def _look_at_clock(self) -> None:
        """Estimate how many steps are left. All ranks go by the first one's clock."""
        spent, (steps_then, spent_then) = self._spent(), self._last_look
        self._last_look = self._iter, spent
        if not steps_then:
            self._next_look = self._iter + 2
            return
        recent = (spent - spent_then) / (self._iter - steps_then)
        step = 0.7 * self._step_seconds + 0.3 * recent if self._step_seconds else recent
        validations = math.ceil((1 - self.progress) * self.schedule_steps / self.val_interval)
        left = self.seconds - spent - validations * self._validation_seconds - _EXIT_SECONDS
        if left < 0 and not self._step_seconds and not self.resumed:
            warn(f"Starting took {spent:.0f} s, which leaves no time to train. Give more minutes.")
        self._step_seconds, left = all_gather_object((step, left))[0]
        steps_left = max(int(left / self._step_seconds), 1)
        self._max_iters = max(self._iter + steps_left, _FEWEST_STEPS)
        pause = min(_SECONDS_BETWEEN_LOOKS / self._step_seconds, steps_left / 2)
        self._next_look = self._iter + max(int(pause), 1)

    def _leave_out_validation(self) -> None:
        """Note how long the validation before this step took. It is no part of the steps' pace."""
        seconds = self._spent() - self._step_ended
        self._validation_seconds = max(self._validation_seconds, seconds)
        self._last_look = self._last_look[0], self._last_look[1] + seconds

    def _take(self, batch: dict) -> None:
        if self._step_ended and self.validation_due(self._iter):
            self._leave_out_validation()
        if self._iter >= self._next_look:
            self._look_at_clock()
        position = self.progress * self.schedule_steps
        for scheduler in self.runner.param_schedulers or []:
            scheduler.move_to(position)
        steps_left = self.max_iters - self._iter
        self.progress = 1.0 if steps_left == 1 else self.progress + (1 - self.progress) / steps_left
        reached = self.progress * self.schedule_steps
        if (
            reached // self.val_interval > position // self.val_interval
            and reached >= self.val_begin
        ):
            self._validated_after = self._iter + 1
        self.run_iter(batch)
        self._step_ended = self._spent()
        self.stop_training = self.stop_training or self._iter == self.max_iters

    def _train_until(self, last: int) -> None:
        if self._iter < last:
            super()._train_until(_UNKNOWN)
