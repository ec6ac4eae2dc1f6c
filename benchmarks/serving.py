"""One window on a CPU, beside the fastest peer that we know: the stock network in OpenVINO.

Needs `pip install --no-deps openvino`.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.baseline import build
from benchmarks.models import PAIRS, job
from benchmarks.timing import Row, take_turns
from mmseg_volo.ops.backend import cpu_has_bfloat16

SIZE = (512, 512)


class _Masks(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        return F.interpolate(self.model(image), SIZE, mode="bilinear").argmax(1)


def _in_openvino(path: str, precision: str) -> Callable[[], Any]:
    sys.modules["openvino.tools.ovc"] = None  # importing this part sends telemetry
    import openvino

    threads = torch.get_num_threads()
    settings = dict(INFERENCE_PRECISION_HINT=precision, INFERENCE_NUM_THREADS=threads)
    network = openvino.Core().compile_model(path, "CPU", settings)
    return partial(network, torch.randn(1, 3, *SIZE).numpy())


def compare(name: str) -> Iterator[Row]:
    """From image to mask, in each type that this CPU multiplies in."""
    ours, stock = build(name), _Masks(build(name, stock=True)).eval().requires_grad_(False)
    rest = partial(time.sleep, 0.3)  # until the other side's threads stop spinning
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        example = (torch.zeros(1, 3, *SIZE),)
        torch.onnx.export(
            stock, example, file.name, optimize=False, verbose=False, external_data=False
        )
        for precision in ("f32", "bf16") if cpu_has_bfloat16() else ("f32",):
            peer = _in_openvino(file.name, precision)
            own = job(ours, SIZE, train=False, amp=precision == "bf16")
            times = take_turns(rest, peer, peer, rest, own, own, rounds=5)
            yield Row(f"OpenVINO {precision} 512x512 {name}", times[2], times[5])


def serving() -> Iterator[Row]:
    for name in PAIRS:
        yield from compare(name)
