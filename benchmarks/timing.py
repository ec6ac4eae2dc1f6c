import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch


class Row(NamedTuple):
    what: str
    baseline: float
    ours: float
    unit: str = "s"
    remark: str = ""


def take_turns(*jobs: Callable[[], object], rounds: int = 3, warm_up: int = 1) -> list[float]:
    """Each job's median seconds. They alternate, so that a slow spell hits all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(warm_up + rounds):
        for job, own in zip(jobs, times):
            start = time.perf_counter()
            job()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[warm_up:]) for own in times]
