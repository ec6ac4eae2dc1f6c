import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mmseg_volo.models import acceleration
from mmseg_volo.ops.attention import biased_attention, self_attention
from mmseg_volo.ops.backend import cpu_has_bfloat16
from mmseg_volo.ops.conv import conv3x3_of_pyramid, to_pixels, to_planes
from mmseg_volo.ops.cpu.winograd import winograd_conv
from mmseg_volo.ops.linear import linear
from mmseg_volo.ops.position_bias import PositionBias
from mmseg_volo.ops.recompute import cheap, keep_less
from mmseg_volo.ops.resample import average_pool, resize, sum_of_resized
from tests.judging import assert_same, distance, leaves, small_model

needs_bfloat16 = pytest.mark.skipif(not cpu_has_bfloat16(), reason="needs a CPU with bfloat16")
sizes = st.tuples(st.integers(1, 23), st.integers(1, 23))


def interpolate(x, size, corners):
    return to_pixels(F.interpolate(to_planes(x), size, mode="bilinear", align_corners=corners))


def convolve(x, weight, bias=None):
    return to_pixels(F.conv2d(to_planes(x), weight, bias, padding=1))


def attend(*qkv):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


@given(sizes, sizes, st.booleans())
def test_resize(old, new, corners):
    inputs = leaves((2, *old, 3), (2, *old[::-1], 3))
    assert_same(
        lambda x: resize(x, new, corners), lambda x: interpolate(x, new, corners), inputs[:1]
    )
    assert_same(
        lambda *maps: sum_of_resized(maps, new, corners),
        lambda *maps: sum(interpolate(x, new, corners) for x in maps),
        inputs,
    )


@given(sizes, sizes)
def test_average_pool(old, new):
    assert_same(
        lambda x: average_pool(x, new),
        lambda x: to_pixels(F.adaptive_avg_pool2d(to_planes(x), new)),
        leaves((2, *old, 3)),
    )


@given(sizes | st.just((90, 101)), st.integers(1, 3), st.sampled_from([4, 6]))
def test_winograd(size, batch, outputs):
    assert_same(winograd_conv, convolve, leaves((batch, *size, 4), (outputs, 4, 3, 3), (outputs,)))


@needs_bfloat16
@given(sizes | st.just((90, 101)), st.integers(1, 3))
def test_winograd_in_bfloat16(size, batch):
    inputs = leaves((batch, *size, 32), dtype=torch.bfloat16) + leaves((48, 32, 3, 3), (48,))
    assert_same(winograd_conv, convolve, inputs, 0.025)


@needs_bfloat16
@pytest.mark.parametrize("tokens", [9, 1100])
def test_self_attention_in_bfloat16(tokens):
    inputs = leaves(*[(2, tokens, 5, 32)] * 3, dtype=torch.bfloat16)
    assert_same(self_attention, attend, inputs, 0.015)


@needs_bfloat16
@pytest.mark.parametrize("name", ["transnext", "volo"])
def test_gradients_in_bfloat16_are_as_close_as_the_plain_forms(name, monkeypatch):
    model, images = small_model(name), torch.randn(4, 3, 96, 128)

    def gradients(amp):
        with torch.autocast("cpu", torch.bfloat16, amp):
            loss = model(images).float().square().mean()
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*model.parameters()])])

    exact, fused = gradients(False), gradients(True)
    monkeypatch.setenv("MMSEG_VOLO_BACKEND", "plain")
    assert distance(fused, exact) < 1.3 * distance(gradients(True), exact)


def test_a_rows_logit_gradients_sum_to_zero_in_bfloat16():
    query, key, value = leaves((2, 24, 3, 24), (2, 6, 3, 24), (2, 6, 3, 24), dtype=torch.bfloat16)
    (strips,) = leaves((3, 8, 6, 3))
    bias = PositionBias(strips, torch.arange(8).view(4, 2, 1), torch.ones(4, 2, 1))
    biased_attention(query, key, value + 3, bias)[0].square().sum().backward()
    assert strips.grad.sum((1, 2, 3)).abs().max() < 1e-3 * strips.grad.norm()


def test_amp_is_float32_on_a_cpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr(acceleration, "cpu_has_bfloat16", lambda: False)
    with acceleration.autocast(True, torch.device("cpu")):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


@given(sizes | st.just((130, 131)), sizes, sizes, st.booleans())
def test_conv3x3_of_pyramid(fine, middle, coarse, corners):
    def judge(weight, *maps):
        return convolve(torch.cat([interpolate(x, fine, corners) for x in maps], 3), weight)

    inputs = leaves((70, 9, 3, 3), (2, *fine, 2), (2, *middle, 3), (2, *coarse, 4))
    assert_same(lambda weight, *maps: conv3x3_of_pyramid(maps, weight, corners), judge, inputs)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(7, 5, 300), (900, 40, 3), (70_000, 128, 130)]
)
def test_linear(rows, inputs, outputs):
    assert_same(linear, F.linear, leaves((1, rows, inputs), (outputs, inputs), (outputs,)))


@pytest.mark.parametrize(
    ("gain", "offset"), [(1, 0), (30, 0), (1, -60)], ids=["tame", "huge", "tiny"]
)
def test_self_attention_whatever_the_size_of_its_logits(gain, offset):
    def prepared(form):
        return lambda q, k, v: form(gain * q + offset, k + bool(offset), v)

    assert_same(prepared(self_attention), prepared(attend), leaves(*[(2, 1100, 2, 8)] * 3), 2e-4)


def test_cheap_tensors_are_made_again_instead_of_kept():
    calls = []

    def exponential(x):
        calls.append(1)
        return x + x.square()

    x, weight = leaves((4, 4), (4, 4))
    out = keep_less(lambda: cheap(exponential, x) @ weight)
    assert len(calls) == 1
    (grad,) = torch.autograd.grad(out.sum(), weight)
    assert len(calls) == 2
    torch.testing.assert_close(grad, (x + x.square()).t() @ torch.ones(4, 4))
