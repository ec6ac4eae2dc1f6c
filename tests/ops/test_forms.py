"""Each op's PyTorch form and Triton form against its plain definition."""

import os
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import plain
from mmseg_volo import UserError
from mmseg_volo.ops.aggregated import HeadParameters, aggregated_attention
from mmseg_volo.ops.argmax import upsampled_argmax
from mmseg_volo.ops.cross_entropy import upsampled_cross_entropy
from mmseg_volo.ops.deformable import deformable_attention
from mmseg_volo.ops.outlook import outlook_attention
from mmseg_volo.ops.position_bias import bias_axis, position_biases
from mmseg_volo.ops.resample import bilinear_map
from tests.judging import assert_same, distance, leaves

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]
TOLERANCE = {torch.float32: 3e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def backend(request, monkeypatch):
    monkeypatch.setenv("MMSEG_VOLO_BACKEND", request.param)
    return request.param


def outlook_inputs(height, width, depth, **where):
    cells = (height + 1) // 2, (width + 1) // 2
    return leaves((2, height, width, 2, depth), (2, *cells, 2, 9, 9), **where)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(4, 4, 32), (5, 3, 12), (1, 2, 32)], ids=str)
def test_outlook_attention(shape, dtype, backend, device):
    inputs = outlook_inputs(*shape, device=device, dtype=dtype)
    assert_same(outlook_attention, plain.outlook_attention, inputs, TOLERANCE[dtype])


def aggregated_case(size, grid, ratio, device, dtype, batch=2):
    pixels, pooled = (batch, *size, 2, 24), (batch, (size[0] // ratio) * (size[1] // ratio), 2, 24)
    tokens = leaves(pixels, pixels, pixels, pooled, pooled, device=device, dtype=dtype)
    shapes = (2, 24), (2,), (2, 9), (2, 24, 9), (2, 9), (16, 2), (16,), (2, 16)
    rest = [(0.3 * x).detach().requires_grad_() for x in leaves(*shapes, device=device)]
    axes = [bias_axis(side, own, ratio, 7, rest[0]) for side, own in zip(size, grid)]

    def ours(*x):
        (bias,) = position_biases(*axes, [(*x[10:], x[6].detach())])
        return aggregated_attention(*x[:5], HeadParameters(*x[5:10]), bias)

    def judge(*x):
        def mlp(offsets):
            return F.linear(F.linear(offsets, x[10], x[11]).relu(), x[12], x[6].detach())

        bias = plain.position_bias(mlp, size, grid, ratio, 7, x[0])
        return plain.aggregated_attention(*x[:5], x[5:10], bias)

    return ours, judge, tokens + rest


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "grid", "ratio"),
    [((4, 16), (4, 16), 2), ((5, 37), (8, 8), 2), ((2, 3), (2, 3), 2), ((1, 5), (4, 4), 1)],
    ids=str,
)
def test_aggregated_attention(size, grid, ratio, dtype, backend, device):
    batch = 1 if size[1] > 32 else 2  # the interpreter is slow
    assert_same(*aggregated_case(size, grid, ratio, device, dtype, batch), TOLERANCE[dtype])


@pytest.mark.parametrize("grid", [(64, 72), (24, 24)], ids=str)
def test_aggregated_attention_over_several_chunks(grid):
    assert_same(*aggregated_case((64, 72), grid, 4, "cpu", torch.float32))


def deformable_case(sizes, depth, points=4, reach=2, **where):
    """The judge is MMCV's own definition, which takes places as fractions of the sides."""
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    cells = (2, sum(h * w for h, w in sizes), 2)
    shapes = (*cells, depth), (*cells, len(sizes), points, 2), (*cells, len(sizes) * points)

    def judge(value, offsets, logits):
        sides = value.new_tensor(sizes).flip(1)
        grids = [[(x, y) for y in range(h) for x in range(w)] for h, w in sizes]
        own = torch.cat([(value.new_tensor(grid) + 0.5) / wh for grid, wh in zip(grids, sides)])
        places = own[:, None, None, None] + reach * offsets / sides[:, None]
        mixed = multi_scale_deformable_attn_pytorch(value, sizes, places, logits.softmax(3))
        return mixed.view(value.shape)

    def ours(value, offsets, logits):
        return deformable_attention(value, reach * offsets, logits, sizes)

    return ours, judge, leaves(*shapes, **where)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sizes", "depth"), [(((1, 1), (2, 2), (4, 4)), 32), (((2, 3), (3, 5)), 12)], ids=str
)
def test_deformable_attention(sizes, depth, dtype, backend, device):
    assert_same(*deformable_case(sizes, depth, device=device, dtype=dtype), TOLERANCE[dtype])


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=4),
    st.integers(1, 4),
    st.sampled_from([0.25, 2, 16]),
    st.sampled_from(["torch", "plain"]),
)
def test_deformable_attention_on_any_pyramid(sizes, points, reach, form):
    with patch.dict(os.environ, MMSEG_VOLO_BACKEND=form):
        assert_same(*deformable_case(tuple(sizes), 5, points, reach, dtype=torch.float64), 1e-10)


@pytest.mark.parametrize("offset", [torch.nan, 1e30, -1e30])
def test_deformable_attention_survives_wild_offsets(offset, backend, device):
    ours, _, (value, offsets, logits) = deformable_case(((2, 3),), 4, device=device)
    out = ours(value, torch.full_like(offsets, offset), logits)
    out.sum().backward()
    assert out.isnan().all() if offset != offset else not out.any()


def loss_inputs(small, full, classes, device, dtype=torch.float32):
    labels = torch.randint(-1, classes, (2, *full), device=device)
    weights = torch.rand(labels.shape, device=device) * (labels >= 0)
    return [*leaves((2, *small, classes), device=device, dtype=dtype), labels, weights]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("small", "full", "classes", "corners"),
    [((4, 4), (16, 16), 32, False), ((3, 5), (7, 11), 37, True), ((1, 2), (3, 2), 2, False)],
    ids=str,
)
def test_upsampled_cross_entropy(small, full, classes, corners, dtype, backend, device):
    inputs = loss_inputs(small, full, classes, device, dtype)
    assert_same(
        lambda *x: upsampled_cross_entropy(*x, corners)[0],
        lambda *x: plain.upsampled_cross_entropy(*x, corners)[0],
        inputs,
        TOLERANCE[dtype],
    )
    hits = plain.upsampled_cross_entropy(inputs[0].float(), *inputs[1:], corners)[1]
    assert upsampled_cross_entropy(*inputs, corners)[1] == hits


def test_upsampled_cross_entropy_over_several_bands():
    inputs = loss_inputs((25, 33), (97, 131), 150, "cpu")
    assert_same(
        lambda *x: upsampled_cross_entropy(*x)[0],
        lambda *x: plain.upsampled_cross_entropy(*x)[0],
        inputs,
    )


@pytest.mark.parametrize(("width", "full", "classes"), [(16, 64, 32), (5, 19, 70), (1, 3, 2)])
def test_upsampled_argmax(width, full, classes, backend, device):
    logits = torch.randn(3, width, classes, device=device)
    want = F.interpolate(logits.mT, full, mode="linear").argmax(1)
    assert torch.equal(upsampled_argmax(logits, bilinear_map(width, full, False)), want)


@needs_triton
def test_compiler_traces_the_kernels_whole(device, monkeypatch):
    monkeypatch.setenv("MMSEG_VOLO_BACKEND", "triton")
    inputs = aggregated_case((2, 4), (2, 4), 2, device, torch.float32)[2]
    with torch.no_grad():
        axes = [bias_axis(side, side, 2, 7, inputs[0]) for side in (2, 4)]
        (bias,) = position_biases(*axes, [(*inputs[10:], inputs[6])])
    for op, arguments in (
        (outlook_attention, outlook_inputs(3, 4, 8, device=device)),
        (lambda *x: aggregated_attention(*x[:5], HeadParameters(*x[5:10]), bias), inputs),
        (lambda *x: upsampled_cross_entropy(*x)[0], loss_inputs((2, 2), (4, 4), 3, device)),
    ):
        want = op(*arguments)  # this also imports the kernels
        got = torch.compile(op, backend="aot_eager", fullgraph=True)(*arguments)
        grads = [torch.autograd.grad(out.square().sum(), arguments[0])[0] for out in (got, want)]
        assert distance(got, want) < 1e-5
        assert distance(*grads) < 1e-5


@needs_gpu
@needs_triton
def test_outlook_kernel_indexes_past_two_to_the_31(monkeypatch):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    monkeypatch.setenv("MMSEG_VOLO_BACKEND", "triton")
    value = torch.randn(2800, 64, 64, 6, 32, device="cuda", dtype=torch.float16)
    logits = torch.randn(2800, 32, 32, 6, 9, 9, device="cuda", dtype=torch.float16)
    want = plain.outlook_attention(value[-1:].float(), logits[-1:].float())
    assert distance(outlook_attention(value, logits)[-1:], want) < 2e-3


@pytest.mark.parametrize("choice", ["cuda", "triton"])
def test_a_backend_that_cannot_run_is_an_error(choice, monkeypatch):
    monkeypatch.setenv("MMSEG_VOLO_BACKEND", choice)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match=f"MMSEG_VOLO_BACKEND={choice}"):
        outlook_attention(*outlook_inputs(2, 2, 8))
