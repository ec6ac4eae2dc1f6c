"""What a run shows on the console. The log file gets everything."""

import logging
import sys
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import LoggerHook
from mmengine.logging import MMLogger
from mmengine.registry import HOOKS
from tqdm import tqdm

_SAID = "said"


def say(message: str) -> None:
    """Log a line and show it on the console, on rank 0 alone."""
    if is_main_process():
        MMLogger.get_current_instance().info(message, extra={_SAID: True})


def warn(message: str) -> None:
    """Like `say`, as a warning on stderr."""
    if is_main_process():
        MMLogger.get_current_instance().warning(message)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if hasattr(record, _SAID):
            tqdm.write(message)
            sys.stdout.flush()
        elif record.levelno >= logging.WARNING and "will be deprecated" not in message:
            tqdm.write(f"Warning: {message}", sys.stderr)


def quieten(logger: logging.Logger) -> None:
    """MMEngine prints a thousand lines before the first step. Keep those for the log file."""
    kept: list[logging.Handler] = [
        handler for handler in logger.handlers if isinstance(handler, logging.FileHandler)
    ]
    console = _Console(kept[0].level if kept else logging.INFO)  # `log_level`
    logger.handlers = [*kept, console] if is_main_process() else kept or [logging.NullHandler()]


@HOOKS.register_module()
class ProgressHook(LoggerHook):
    """`LoggerHook`, with a bar on a terminal and a line per interval elsewhere."""

    def __init__(self, log_metric_by_epoch: bool = False, **options: Any) -> None:
        super().__init__(log_metric_by_epoch=log_metric_by_epoch, **options)

    def before_train(self, runner: Any) -> None:
        hidden = None if is_main_process() else True
        self.bar = tqdm(
            None, "training", runner.max_iters, initial=runner.iter, disable=hidden, smoothing=0.02
        )

    def after_train_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: dict | None = None
    ) -> None:
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        self.bar.update()
        done, scalars = runner.iter + 1, runner.message_hub.log_scalars
        if "train/loss" in scalars and (done % self.interval == 0 or done == runner.max_iters):
            loss = f"loss {scalars['train/loss'].mean(self.interval):.4f}"
            if self.bar.disable:
                left = tqdm.format_interval(runner.message_hub.get_info("eta") or 0)
                say(f"Iteration {done}/{runner.max_iters}: {loss}, {left} left")
            else:
                self.bar.set_postfix_str(loss)

    def after_val_iter(self, *args: Any, **kwargs: Any) -> None:
        """The scoring loop has a bar of its own."""

    after_test_iter = after_val_iter

    def after_train(self, runner: Any) -> None:
        self.bar.close()
