"""Matrix products. On an x86 CPU they go through oneDNN, in float32 or bfloat16.

PyTorch's default for float32, MKL, runs at under half the speed on AMD processors, and oneDNN also
applies an activation or a residual while the result is still in registers.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.ops.backend import compute_dtype, eager_on_cpu, needs_grad, tuned_for_cpu
from mmseg_volo.ops.cpu.memory import PIECE
from mmseg_volo.ops.cpu.prepared import at_rest, prepared
from mmseg_volo.ops.recompute import cheap


def packed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """An (out, in) weight in this type and in oneDNN's own layout, which only `weighed` takes."""
    # From a copy: oneDNN asks to write to what it reads, which would outdate all that is
    # `prepared` from the other parts of the same tensor.
    own = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return torch.ops.mkldnn._reorder_linear_weight(own, 256)


def _dense(weight: Tensor) -> Tensor:
    """oneDNN is fast on its own layout, and on row-major and column-major weights only."""
    return weight if weight.is_mkldnn or weight.t().is_contiguous() else weight.contiguous()


def _ready(weight: Tensor, x: Tensor) -> Tensor:
    """A layer's weight in the type of `x`. Predictions cast and pack it once."""
    return prepared(packed, weight, x.dtype) if at_rest(weight) else weight.to(x.dtype)


def as_bias(bias: Tensor | None) -> Tensor | None:
    """oneDNN adds a float32 bias to a product of any type."""
    return bias if bias is None or bias.dtype == torch.float32 else bias.float()


def post_op(after: str) -> tuple[str, list, str]:
    """oneDNN's arguments for an activation: its name, its scalars and its approximation."""
    return after, [], "none" if after == "gelu" else ""


def weighed(x: Tensor, weight: Tensor, bias: Tensor | None = None, after: str = "none") -> Tensor:
    """`after(x @ weight.T + bias)` by oneDNN, for `tuned_for_cpu` tensors and without autograd.

    Args:
        after: "none", "gelu" or "relu", which is applied before rounding. This ReLU hides NaNs.
    """
    if torch.compiler.is_compiling():
        return _opaque_weighed(x, weight, bias, after)
    fused, weight = torch.ops.mkldnn._linear_pointwise.default, _dense(weight)
    return fused(x, weight, as_bias(bias), *post_op(after))


# The compiler accepts oneDNN's own operator only with frozen weights.
@torch.library.custom_op("mmseg_volo::linear", mutates_args=())
def _opaque_weighed(x: Tensor, weight: Tensor, bias: Tensor | None, after: str) -> Tensor:
    return weighed(x, weight, bias, after)


_opaque_weighed.register_fake(lambda x, weight, *rest: x.new_empty(*x.shape[:-1], weight.shape[0]))


def _is_one_for_onednn(a: Tensor) -> bool:
    return tuned_for_cpu(a) and a.shape[:-2].numel() == 1


def product(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    """`a @ b + plus` for matrices or batches of them, of one type. Not for use under autograd."""
    if not _is_one_for_onednn(a):
        return a @ b if plus is None else (a @ b).add_(plus)
    weight = b.reshape(b.shape[-2:]).t()
    if plus is None:
        return weighed(a, weight)
    return torch.ops.mkldnn._linear_pointwise.binary(a, plus, _dense(weight), None, "add")


def transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """`a.mT @ b`. oneDNN needs a copy of the left side or of the result: take the smaller."""
    # In bfloat16 PyTorch calls oneDNN itself, and needs no copy.
    if a.dtype != torch.float32 or not _is_one_for_onednn(a):
        return a.mT @ b
    (rows, left), right = a.shape[-2:], b.shape[-1]
    if rows * left <= right * (rows + left):
        return product(_transposed(a), b)
    return _transposed(product(_transposed(b), a))


def _transposed(x: Tensor) -> Tensor:
    # With a third axis, PyTorch copies on all threads.
    return x.mT[None].contiguous()[0]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return weighed(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1]).contiguous()
        return (
            product(rows, weight).view(x.shape) if wants_x else None,
            transposed_product(rows, x.reshape(len(rows), -1)) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


def as_operand(x: Tensor) -> Tensor:
    """`x` in the type of a matrix product. Autocast's own copy would be kept for backward."""
    dtype = compute_dtype(x)
    return x if x.dtype == dtype else cheap(lambda x: x.to(dtype), x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    x = as_operand(x)
    if tuned_for_cpu(x) and not needs_grad(x, weight, bias):
        return weighed(x, _ready(weight, x), bias)
    if tuned_for_cpu(x) and x.dtype == torch.float32:
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)  # in bfloat16, PyTorch calls oneDNN itself


def float32_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` in float32, of an `x` in any type, for a weight that is `at_rest`."""
    weight, rows = prepared(packed, weight, torch.float32), max(PIECE // x.shape[-1], 1)
    parts = [weighed(part.float(), weight, bias) for part in x.flatten(0, -2).split(rows)]
    return torch.cat(parts).view(*x.shape[:-1], -1)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`GELU(linear(x))`."""
    x = as_operand(x)
    if tuned_for_cpu(x) and not needs_grad(x, weight, bias):
        return weighed(x, _ready(weight, x), bias, "gelu")
    return cheap(F.gelu, linear(x, weight, bias))


def linear_relu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`ReLU(linear(x))`. It may hide a NaN, so `x` must also reach the output another way."""
    x = as_operand(x)
    if tuned_for_cpu(x) and not needs_grad(x, weight, bias):
        return weighed(x, _ready(weight, x), bias, "relu")
    return linear(x, weight, bias).relu()


def linear_plus(x: Tensor, weight: Tensor, bias: Tensor | None, term: Tensor) -> Tensor:
    """`linear(x) + term`, with `term` of the result's shape."""
    x = as_operand(x)
    if eager_on_cpu(x) and x.dtype == term.dtype and not needs_grad(x, weight, bias, term):
        return _combined(x, weight, bias, term.contiguous(), "add")
    return linear(x, weight, bias) + term


def _combined(x: Tensor, weight: Tensor, bias: Tensor | None, other: Tensor, how: str) -> Tensor:
    weight = _dense(_ready(weight, x))
    bias = None if bias is None else bias.to(x.dtype)
    return torch.ops.mkldnn._linear_pointwise.binary(x, other, weight, bias, how)


def linear_times(x: Tensor, weight: Tensor, bias: Tensor | None, factor: Tensor) -> Tensor:
    """`linear(x) * factor`, with `factor` of the result's shape and type."""
    x = as_operand(x)
    if eager_on_cpu(x) and not needs_grad(x, weight, bias, factor):
        return _combined(x, weight, bias, factor, "mul")
    return cheap(torch.mul, linear(x, weight, bias), factor)
