"""Prediction, a training step and its memory, beside `baseline`."""

import math
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baseline import build
from benchmarks.timing import Row, take_turns
from mmseg_volo.layers import forms
from mmseg_volo.models.acceleration import autocast, compile_blocks
from mmseg_volo.ops import backend
from mmseg_volo.ops.linear import product

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAIRS = [f"{b}_{h}_ade20k" for b in ("volo", "transnext") for h in ("upernet", "segformer")]
# A GPU needs more work at once to be busy.
BATCH, CROP = (8, 512) if DEVICE.type == "cuda" else (2, 256)


def job(model: Any, size: tuple[int, int], *, train: bool, amp: bool = False) -> Callable[[], Any]:
    """One prediction or one whole training step. Both sides get the same fused AdamW."""
    torch.manual_seed(0)
    model.to(DEVICE).train(train)
    images = torch.randn(BATCH if train else 1, 3, *size, device=DEVICE)
    labels = torch.randint(model.num_classes, (len(images), 1, *size), device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def run() -> Any:
        meta = dict(ori_shape=size, img_shape=size)
        samples = [SegDataSample(gt_sem_seg=PixelData(data=x), metainfo=meta) for x in labels]
        with autocast(amp, DEVICE), torch.set_grad_enabled(train):
            result = model(images, samples, mode="loss" if train else "predict")
        if train:
            model.parse_losses(result)[0].backward()
            optimizer.step()
            optimizer.zero_grad()
        return result

    return run


@cache
def peak_rate() -> float:
    """Multiply-adds per second in a large float32 product, by the faster of PyTorch's libraries."""
    a, b = torch.randn(2, 2048, 2048, device=DEVICE)
    return 2048**3 / min(take_turns(lambda: a @ b, lambda: product(a, b), rounds=9))


def multiply_adds(run: Callable[[], Any]) -> int:
    def attention(products: int, query: int, keys_axis: int) -> Callable[..., int]:
        return lambda *x, **_: 2 * products * math.prod(x[query]) * x[query + 1][keys_axis]

    ops: Any = torch.ops
    formulas = {
        ops.mkldnn._linear_pointwise: lambda x, *_, out_shape: 2 * x[-1] * math.prod(out_shape),
        ops.mkldnn._convolution_pointwise: lambda x, w, *_, out_shape: (
            2 * math.prod(w[1:] + out_shape)
        ),
        ops.mmseg_volo.attend: attention(2, 0, 1),
        ops.mmseg_volo.attend_backward: attention(5, 3, 1),
        ops.aten._scaled_dot_product_flash_attention_for_cpu: attention(2, 0, 2),
        ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: attention(5, 1, 2),
        # PyTorch's own formula overlooks groups in the weight's gradient.
        ops.aten.convolution_backward: lambda grad, x, w, *rest, **_: (
            2 * sum(rest[-1][:2]) * math.prod(w[1:] + grad)
        ),
    }
    # A counter would otherwise be shown the plain forms.
    with (
        patch.object(backend, "_operators_are_intercepted", lambda: False),
        patch.object(forms, "everything_is_observed", lambda: False),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        run()
    return counter.get_total_flops() // 2


def _race(name: str, train: bool, amp: bool = False, compiled: bool = False) -> Row:
    size = (CROP, CROP) if train else (512, 683)
    stock, ours = build(name, stock=True), build(name)
    if compiled:
        torch._dynamo.reset()
        stock.backbone.compile()
        compile_blocks(ours)
    jobs = [job(model, size, train=train, amp=amp) for model in (stock, ours)]
    baseline, own = take_turns(*jobs, warm_up=3 if DEVICE.type == "cuda" else 1 + compiled)
    remark = ""
    if DEVICE.type == "cpu" and not (amp or compiled):
        work = multiply_adds(jobs[1])
        remark = f"{work / 1e9:.0f} GMAC, {work / own / peak_rate():.0%} of peak"
    mode = ("train" if train else "predict") + " bf16" * amp + " compiled" * compiled
    return Row(f"{mode} {size[0]}x{size[1]} {name}", baseline, own, remark=remark)


def predict() -> Iterator[Row]:
    return (_race(name, train=False) for name in PAIRS)


def train() -> Iterator[Row]:
    return (_race(name, train=True) for name in PAIRS)


def compiled() -> Iterator[Row]:
    return (_race(name, train=False, compiled=True) for name in PAIRS[1::2])


def bfloat16() -> Iterator[Row]:
    for name in PAIRS:
        images, errors = torch.randn(1, 3, 256, 256, device=DEVICE), []
        for stock in True, False:
            with torch.no_grad():
                exact = (model := build(name, stock=stock).to(DEVICE).eval())(images)
                with autocast("bfloat16", DEVICE):
                    errors.append(100 * ((model(images) - exact).norm() / exact.norm()).item())
        yield Row(f"bf16 logits' distance from fp32 {name}", errors[0], errors[1], "%")
    for name in PAIRS:
        yield _race(name, train=True, amp=True)


def _peak_gib(name: str, side: str) -> float:
    """The growth of the process's peak over two training steps."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    options = {"model.backbone.with_cp": side == "with_cp"}
    step = job(build(name, stock=side == "stock", options=options), (512, 512), train=True)
    step(), step()
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20


def memory() -> Iterator[Row]:
    # A process for each figure, whose allocator returns freed blocks at once.
    environment = os.environ | dict(MALLOC_MMAP_THRESHOLD_="1048576")
    for name in PAIRS:
        commands = (
            [sys.executable, "-m", __name__, name, side] for side in ("stock", "ours", "with_cp")
        )
        stock, ours, less = (
            float(subprocess.check_output(c, env=environment).split()[-1]) for c in commands
        )
        yield Row(f"training memory 512x512 {name}", stock, ours, "GiB", f"{less:.2f} with with_cp")


if __name__ == "__main__":
    print(_peak_gib(*sys.argv[1:3]))
