"""Comparing two forms of a function: the output and every gradient."""

import torch

from benchmarks.baseline import build


def distance(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm().clamp_min(1e-3)).item()


def results(function, inputs):
    out = function(*inputs)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [
        out,
        *torch.autograd.grad(
            out, [x for x in inputs if getattr(x, "requires_grad", False)], upstream
        ),
    ]


def assert_same(ours, judge, inputs, tolerance=2e-5):
    """The judge runs in float64."""
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in inputs
    ]
    want = results(judge, exact)
    for index, (a, b) in enumerate(zip(results(ours, inputs), want, strict=True)):
        assert a.shape == b.shape
        assert distance(a, b) < tolerance, f"result {index} is off by {distance(a, b):.1e}"
    with torch.no_grad():
        assert distance(ours(*inputs), want[0]) < tolerance


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def small_model(kind):
    """TransNeXt with SegFormer's head, or VOLO with a UperNet head wide enough for Winograd."""
    if kind == "transnext":
        return build("demo")
    widths = [64, 128, 128, 128]
    options = {"backbone.arch": "pico", "neck.in_channels": widths, "auxiliary_head": None}
    options |= {"decode_head.in_channels": widths, "decode_head.channels": 256}
    return build("volo_upernet_ade20k", options={f"model.{k}": x for k, x in options.items()})
