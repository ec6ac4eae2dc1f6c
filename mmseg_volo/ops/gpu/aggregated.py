"""Aggregated attention as an operator over the kernels in `aggregated_kernels`.

Its inputs are those of `aggregated_attention` in one list: query, key, value, the unit pooled keys,
the pooled values, the five `HeadParameters`, and the three parts of the `PositionBias`.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from mmseg_volo.ops.gpu import aggregated_kernels as kernels


def _block(query: Tensor) -> int:
    """Pixels per program."""
    if triton.knobs.runtime.interpret and query.numel() > 2**14:
        return 512  # the interpreter pays per program; small tests still get the GPU's tiles
    # From 64 pixels or keys on, Triton multiplies with `wgmma` on sm_90, which it is reported to
    # miscompile, and Triton 3.7 cannot compile the backward pass for sm_100.
    return 32


def _launch(kernel: Any, query: Tensor, *arguments: Any) -> None:
    batch, height, width, heads, head_width = query.shape
    block, lanes = _block(query), max(triton.next_power_of_2(head_width), 16)
    # Keep to four warps: eight have given wrong gradients on an H100, with Triton 3.6.
    tile: dict = dict(WIDTH=head_width, LANES=lanes, BLOCK=block, num_warps=4, num_stages=1)
    if "KEYS" in kernel.arg_names:
        # Float32 products run without tensor cores, from registers, and so in smaller tiles.
        tile["KEYS"] = 16 if query.dtype == torch.float32 else 32
    with torch.cuda.device_of(query):
        kernel[(batch * heads * triton.cdiv(height * width, block),)](*arguments, **tile)


def _sizes(inputs: list[Tensor]) -> tuple[int, ...]:
    """The kernels' height, width, heads, entries, key_rows, key_columns and taps."""
    (_, entries, _, key_columns), (_, key_rows, taps) = inputs[10].shape, inputs[11].shape
    return *inputs[0].shape[1:4], entries, key_rows, key_columns, taps


def _outputs_like(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    value = inputs[2]
    return value.new_empty(value.shape), value.new_empty(value.shape[:4], dtype=torch.float32)


def _grads_like(grad: Tensor, out: Tensor, lse: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    """Room for the gradients. Those of pooled tokens and parameters are sums, in float32."""
    summed = [x.new_zeros(x.shape, dtype=torch.float32) for x in inputs[3:11]]
    return [x.new_empty(x.shape) for x in inputs[:3]] + summed


@torch.library.custom_op("mmseg_volo::aggregate", mutates_args=())
def aggregate(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The (B, H, W, heads, D) output, and its softmax's (B, H, W, heads) log-sum-exp."""
    inputs, outputs = [x.contiguous() for x in inputs], _outputs_like(inputs)
    _launch(kernels.forward_kernel, inputs[0], *inputs, *outputs, *_sizes(inputs))
    return outputs


@torch.library.custom_op("mmseg_volo::aggregate_backward", mutates_args=())
def _aggregate_backward(
    grad: Tensor, out: Tensor, lse: Tensor, inputs: list[Tensor]
) -> list[Tensor]:
    """The gradients of all inputs but the last two, which are the bias's fixed tables."""
    grad, inputs = grad.contiguous(), [x.contiguous() for x in inputs]
    query_grad, key_grad, value_grad, *summed = grads = _grads_like(grad, out, lse, inputs)
    query, key, sizes = inputs[0], inputs[1], _sizes(inputs)
    # From the first kernel to the second: scaled queries, local weights and logit grads.
    handed_on = [lse.new_empty(*lse.shape, last) for last in (query.shape[4], 9, 9)]
    first = (*inputs, out, lse, grad, query_grad, *summed, *handed_on, *sizes)
    _launch(kernels.query_grad_kernel, query, *first)
    second = (key, grad, *handed_on, key_grad, value_grad, *sizes[:3])
    _launch(kernels.key_value_grad_kernel, query, *second)
    return grads


def _save(ctx: Any, inputs: tuple[list[Tensor]], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[0])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> list[Tensor | None]:
    out, lse, *inputs = ctx.saved_tensors
    return [*_aggregate_backward(grad, out, lse, inputs), None, None]


aggregate.register_fake(_outputs_like)
_aggregate_backward.register_fake(_grads_like)
aggregate.register_autograd(_backward, setup_context=_save)
