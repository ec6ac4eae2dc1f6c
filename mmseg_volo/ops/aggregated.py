"""TransNeXt's aggregated attention: nine neighbours and a pooled map under one softmax."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.ops import definitions
from mmseg_volo.ops.attention import biased_attention
from mmseg_volo.ops.backend import at_least_float32, eager_on_cpu, inspected, uses_triton
from mmseg_volo.ops.cpu.neighbours import neighbour_dots, neighbour_sums
from mmseg_volo.ops.cpu.prepared import prepared
from mmseg_volo.ops.linear import linear
from mmseg_volo.ops.position_bias import PositionBias
from mmseg_volo.ops.recompute import cheap


class HeadParameters(NamedTuple):
    embedding: Tensor  # (heads, D), added to the unit query
    sharpness: Tensor  # (heads,), softplus(temperature)
    local_bias: Tensor  # (heads, 9)
    tokens: Tensor  # (heads, D, 9)
    token_bias: Tensor  # (heads, 9)


def _neighbours(x: Tensor) -> list[Tensor]:
    """The nine shifts of (B, H, W, ...) in row-major order, zero outside the map."""
    height, width = x.shape[1:3]
    padded = F.pad(x, (0, 0) * (x.ndim - 3) + (1, 1, 1, 1))
    return [padded[:, y : y + height, z : z + width] for y in range(3) for z in range(3)]


def _dot(x: Tensor, others: Tensor) -> Tensor:
    """(9, B, H, W, heads): each pixel of `x` times its neighbours in `others`."""
    if eager_on_cpu(x):
        return neighbour_dots(x, others)
    return torch.stack([(x * shifted).sum(-1) for shifted in _neighbours(others)])


def _mix(weights: Tensor, x: Tensor) -> Tensor:
    """Each pixel's neighbours in `x`, summed with (9, B, H, W, heads) weights."""
    if eager_on_cpu(x):
        return neighbour_sums(weights, x)
    first, *rest = zip(weights[..., None].unbind(), _neighbours(x))
    total = first[0] * first[1]
    for weight, shifted in rest:
        total = total.addcmul_(weight, shifted)
    return total


def _spread(weights: Tensor, x: Tensor) -> Tensor:
    """The adjoint of `_mix`: each pixel collects what its neighbours' weights send to it."""
    shifts = _neighbours(weights.flatten(0, 1))
    received = [shifts[i].unflatten(0, (9, -1))[8 - i] for i in range(9)]
    return _mix(torch.stack(received), x)


class _Dot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, others: Tensor) -> Tensor:
        ctx.save_for_backward(x, others)
        return _dot(x, others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, others = ctx.saved_tensors
        return _mix(grad, others), _spread(grad, x)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(weights, x)
        return _mix(weights, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        weights, x = ctx.saved_tensors
        return _dot(grad, x), _spread(weights, grad)


def _lengths(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(1e-12)


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        lengths = _lengths(x)
        ctx.save_for_backward(result := x / lengths, lengths)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        result, lengths = ctx.saved_tensors
        along = (grad * result).sum(-1, keepdim=True)
        return torch.addcmul(grad, result, along, value=-1).div_(lengths)


def unit(x: Tensor) -> Tensor:
    """`F.normalize` over the last axis, in float32, keeping only its result for backward."""
    return _Unit.apply(at_least_float32(x))


def _block_diagonal(tokens: Tensor) -> Tensor:
    """All heads' tokens as one (9 * heads, heads * D) layer: a wide product beats narrow ones."""
    heads = torch.eye(len(tokens), dtype=tokens.dtype, device=tokens.device)
    return (tokens.permute(2, 0, 1)[:, :, None] * heads[..., None]).flatten(2).flatten(0, 1)


def aggregated_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pooled_key: Tensor,
    pooled_value: Tensor,
    parameters: HeadParameters,
    bias: PositionBias,
) -> Tensor:
    """Attend to each pixel's 3x3 neighbours and to all pooled tokens.

    Args:
        query, key, value: (B, H, W, heads, D), before normalisation.
        pooled_key, pooled_value: (B, P, heads, D).

    Returns:
        (B, H, W, heads, D).
    """
    if inspected():
        tokens_and_pooled = query, key, value, pooled_key, pooled_value
        whole = bias.dense().to(parameters.embedding.dtype)
        return definitions.aggregated_attention(*tokens_and_pooled, parameters, whole)
    if uses_triton(query):
        from mmseg_volo.ops.gpu.aggregated import aggregate

        return aggregate([query, key, value, unit(pooled_key), pooled_value, *parameters, *bias])[0]
    embedding, sharpness, local_bias, tokens, token_bias = parameters
    u = unit(query)
    inside = torch.stack(_neighbours(u.new_ones(1, *u.shape[1:3], 1)))
    gain = ((inside.sum(0) + pooled_key.shape[1]).log() * sharpness)[..., None]
    scaled = cheap(torch.mul, cheap(torch.add, u, embedding), gain)

    # The pooled part joins the local softmax as a tenth logit: its log-sum-exp.
    pooled, lse = biased_attention(scaled.flatten(1, 2), unit(pooled_key), pooled_value, bias)
    local = _Dot.apply(scaled, unit(key)) + local_bias.t()[:, None, None, None]
    logits = torch.cat([local.masked_fill(inside == 0, -torch.inf), lse.reshape_as(local[:1])])
    weights, pooled_weight = logits.softmax(0).split(9)

    blocks = prepared(_block_diagonal, tokens).to(u.dtype)
    learned = linear(u.flatten(3), blocks, token_bias.t().flatten().to(u.dtype))
    weights = weights + learned.unflatten(3, (9, -1)).movedim(3, 0)
    mixed = _Mix.apply(weights, value)
    return torch.addcmul(mixed, pooled.view_as(mixed), pooled_weight[0, ..., None]).to(value.dtype)
