"""Work on many files at once, with a progress bar and bounded memory."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

from mmseg_volo_lite.errors import UserError, listing

_SECONDS_BETWEEN_LINES = 5
Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    """How many CPU cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def progress(items: Iterable[Item], title: str, total: int, *, show: bool = True) -> Iterable[Item]:
    """The items, with a bar on a terminal and nothing in a log file."""
    return tqdm(items, title, total, leave=False, unit="image", disable=None if show else True)


def long_progress(
    parts: Iterable[Item], title: str, total: int, size_of: Callable[[Item], int]
) -> Iterator[Item]:
    """Progress within one file that takes a while: a bar, or a line now and then in a log."""
    with tqdm(None, title, total or None, leave=False, delay=2, disable=None) as bar:
        done, last_line = 0, time.monotonic()
        for part in parts:
            done += size_of(part)
            bar.update(size_of(part))
            if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                print(f"{title}: {done / max(total, done):.0%}", file=sys.stderr, flush=True)
                last_line = time.monotonic()
            yield part


def each(
    work: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[Result | UserError]:
    """Yield `work(item)` in the items' order, or the `UserError` that it raised.

    Threads are enough, since image decoders release the GIL.
    """

    def attempt(item: Item) -> Result | UserError:
        try:
            return work(item)
        except UserError as fault:
            return UserError(str(fault))  # without the traceback, which holds the pixels

    workers = min(cores(), 8)
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future] = deque()
        for item in progress(items, title, len(items)):
            pending.append(pool.submit(attempt, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def all_of(work: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
    """Like `each`, but the faults are raised together at the end."""
    faults = []
    for result in each(work, items, title):
        if isinstance(result, UserError):
            faults.append(result)
        else:
            yield result
    if faults:
        raise UserError(listing(faults, 5, "\n"))
