"""SIGTERM and Ctrl-C, held back until a run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mmseg_volo_lite.errors import Stopped


class StopSignal:
    """`number` is that of the signal that this process has had, or 0."""

    def __init__(self) -> None:
        self.number = 0

    def _note(self, number: int, frame: object) -> None:
        if self.number and number == signal.SIGINT:
            raise Stopped(number, "Stopped without saving.")
        self.number = number

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Inside, the first signal is only noted. A second Ctrl-C ends the run at once."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        handlers = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
