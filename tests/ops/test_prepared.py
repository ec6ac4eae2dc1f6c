"""What is kept from weights must follow every change to them."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from mmseg_volo.ops.backend import tuned_for_cpu
from mmseg_volo.ops.cpu.prepared import prepared
from mmseg_volo.ops.linear import linear, packed
from tests.judging import distance, small_model

pytestmark = pytest.mark.skipif(not tuned_for_cpu(torch.zeros(1)), reason="needs an x86 CPU")


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=1, fused=True).step()


CHANGES = {
    "in place": lambda weight: weight.add_(1),
    "through data": lambda weight: weight.data.copy_(torch.randn_like(weight)),
    "new data": lambda weight: setattr(weight, "data", torch.randn_like(weight)),
    "transposed data": lambda weight: setattr(weight, "data", weight.data.t()),
    "a view": lambda weight: weight.detach()[3].zero_(),
    "numpy": lambda weight: weight.detach().numpy().fill(2),
    "foreach": lambda weight: torch._foreach_mul_([weight], 2),
    "fused optimiser": fused_step,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_changed_weight_is_used_at_once(change):
    x, weight = torch.randn(5, 300), torch.nn.Parameter(torch.randn(300, 300))
    for _ in range(3):
        for part in weight, weight[:100]:
            assert distance(linear(x, part), F.linear(x.double(), part.double())) < 1e-5
        CHANGES[change](weight)


@torch.no_grad()
def test_the_parts_of_one_weight_are_each_packed_once(monkeypatch):
    x, weight, calls = torch.randn(5, 300), torch.nn.Parameter(torch.randn(600, 300)), []
    monkeypatch.setattr("mmseg_volo.ops.linear.packed", lambda *a: calls.append(1) or packed(*a))
    for _ in range(3):
        for half in weight.chunk(2):
            linear(x, half)
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["numpy", "shared"])
@torch.no_grad()
def test_memory_that_others_can_write_to_is_never_trusted(kind):
    weight, calls = torch.ones(4), []
    weight.numpy() if kind == "numpy" else weight.share_memory_()

    def make(weight):
        calls.append(1)

    prepared(make, weight), prepared(make, weight)
    assert len(calls) == 2


@torch.no_grad()
def test_a_result_is_kept_until_any_argument_changes_or_the_weight_dies():
    weight, scale = torch.ones(4), torch.ones(4)
    first = prepared(torch.mul, weight, scale)
    assert prepared(torch.mul, weight, scale) is first
    scale.data.fill_(3)
    prepared(torch.neg, scale)  # marks it again
    assert prepared(torch.mul, weight, scale).tolist() == [3] * 4
    kept = weakref.ref(prepared(torch.mul, weight, scale))
    del weight
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("name", ["transnext", "volo"])
def test_predictions_follow_training_and_swapped_weights(name, monkeypatch):
    model, images = small_model(name), torch.randn(2, 3, 64, 96)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)

    def train():
        model.train()(images).square().mean().backward()
        optimizer.step()

    def swap():
        for tensor in model.state_dict().values():
            tensor.data.copy_(tensor * 1.1)

    for change in train, swap, train, lambda: None:
        with torch.inference_mode(), monkeypatch.context() as patch:
            fused = model.eval()(images)
            patch.setenv("MMSEG_VOLO_BACKEND", "plain")
            assert distance(fused, model(images)) < 1e-4
        change()


def test_threads_may_share_a_model():
    model, images = small_model("transnext").eval(), torch.randn(1, 3, 64, 64)
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(torch.no_grad()(model), [images] * 8)
    assert all(distance(other, first) < 1e-5 for other in others)
    assert warnings.filters == filters


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("name", ["transnext", "volo"])
def test_a_nan_reaches_the_scores(name, amp):
    images = torch.randn(1, 3, 64, 64)
    images[0, 0, 3, 3] = torch.nan
    with torch.no_grad(), torch.autocast("cpu", enabled=amp):
        assert small_model(name).eval()(images).isnan().any()


@torch.no_grad()
def test_float16_weights_run_under_bfloat16_autocast():
    model, images = small_model("volo").eval(), torch.randn(1, 3, 64, 64)
    exact = model(images)
    with torch.autocast("cpu"):
        assert distance(model.half()(images), exact) < 0.05
