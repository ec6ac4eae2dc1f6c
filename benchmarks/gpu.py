"""The four pairs on a GPU in bfloat16, with PyTorch's operators alone and by default."""

import gc
import os
import sys
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.baseline import build
from benchmarks.models import BATCH, PAIRS, job
from benchmarks.timing import Row, take_turns


class _Figures(NamedTuple):
    predict: float
    train: float
    needed: float  # GiB of tensors in a step that is not replayed
    held: float  # GiB taken from the card in the end, with any CUDA graph's own


def _measure(model: Any, backend: str) -> _Figures:
    gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    with patch.dict(os.environ, MMSEG_VOLO_BACKEND=backend):
        step = job(model := deepcopy(model), (512, 512), train=True, amp=True)
        step(), step()
        needed = torch.cuda.max_memory_allocated() / 2**30
        (train,) = take_turns(step, rounds=7)
        held = torch.cuda.max_memory_reserved() / 2**30
        (predict,) = take_turns(job(model, (512, 683), train=False, amp=True), rounds=15, warm_up=3)
    return _Figures(1000 * predict, 1000 * train, needed, held)


def gpu() -> Iterator[Row]:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    rows = (
        ("predict 512x683", "ms"),
        (f"train {BATCH}x512x512", "ms"),
        ("memory needed", "GiB"),
        ("memory held", "GiB"),
    )
    for name in PAIRS:
        ours = build(name)
        sides = (build(name, stock=True), "torch"), (ours, "torch"), (ours, "auto")
        for (what, unit), stock, plain, own in zip(rows, *(_measure(*side) for side in sides)):
            yield Row(f"{what} {name}", stock, own, unit, f"{plain:.3g} with torch")
