"""Softmax attention in cache-sized chunks, with an optional position bias and its log-sum-exp.

PyTorch's fused attention returns no log-sum-exp and wants the whole bias in memory. Here neither
the bias nor the attention weights outlive a chunk: backward makes them again.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.ops import definitions
from mmseg_volo.ops.backend import (
    at_least_float32,
    chunk_elements,
    eager_on_cpu,
    exporting,
    inspected,
    needs_grad,
    tuned_for_cpu,
)
from mmseg_volo.ops.linear import product, transposed_product
from mmseg_volo.ops.position_bias import PositionBias
from mmseg_volo.ops.recompute import cheap

_LOG2_E = 1 / math.log(2)  # logits are kept in base 2, since exp2 is twice as fast as exp


class _Chunks:
    """Splits (B, heads, queries, keys) logits into runs of heads and of whole map rows."""

    def __init__(self, query: Tensor, key: Tensor, bias: PositionBias | None) -> None:
        self.batch, self.heads, self.queries = query.shape[:3]
        self.bias = bias and bias._replace(strips=(bias.strips * _LOG2_E).to(query.dtype))
        self.places: dict[tuple[int, int], Tensor] = {}  # in the strips, alike for runs of heads
        self.width = bias.strips.shape[2] if bias else 1
        is_half, keys = query.itemsize == 2, key.shape[2]
        budget = chunk_elements(query, on_cpu=2**22 if is_half else 2**20)
        # In float32 oneDNN takes one head at a time, which pays once a head has enough logits.
        alone = query.is_cpu and not is_half and self.queries * keys >= 2**17
        # A CPU takes large images one at a time, and shares the bias between them.
        fits = self.batch * self.heads * self.queries * keys <= budget
        self.images = 1 if query.is_cpu and (alone or not fits) else self.batch
        rows = max(budget // self.images // keys, 256)
        self.rows = max(rows // self.width, 1) * self.width
        self.head_run = 1 if alone else max(rows // self.queries, 1)

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        for head in range(0, self.heads, self.head_run):
            for row in range(0, self.queries, self.rows):
                yield slice(head, head + self.head_run), slice(row, row + self.rows)

    def each_image(self) -> list[int | slice]:
        return [*range(self.batch)] if self.images == 1 else [slice(None)]

    def row_mixer(self, rows: slice) -> Tensor:
        """(map rows * key rows, entries): the taps of these queries as a dense matrix."""
        assert self.bias
        band = slice(rows.start // self.width, rows.stop // self.width)
        index, weight = self.bias.index[band].flatten(0, 1), self.bias.weight[band].flatten(0, 1)
        mixer = weight.new_zeros(len(index), self.bias.strips.shape[1])
        return mixer.scatter_add_(1, index, weight).to(self.bias.strips.dtype)

    def bias_of(self, heads: slice, rows: slice) -> Tensor | None:
        if not self.bias:
            return None
        strips = self.bias.strips[heads]
        index = self.bias.index[rows.start // self.width : rows.stop // self.width]
        count, entries, width, key_columns = strips.shape
        if index.shape[2] == 1:
            if (places := self.places.get((rows.start, count))) is None:
                columns = torch.arange(width, device=index.device)[:, None]
                firsts = torch.arange(count, device=index.device)[:, None] * entries * width
                places = (firsts + (index.mT * width + columns).flatten()).flatten()
                self.places[rows.start, count] = places
            bias = strips.flatten(0, 2).index_select(0, places)
        else:
            mixed = product(self.row_mixer(rows).expand(count, -1, entries), strips.flatten(2))
            bias = mixed.view(count, len(index), -1, width, key_columns).transpose(2, 3)
        return bias.reshape(count, len(index) * width, -1)

    def strips_grad(self, logits_grad: Tensor, rows: slice) -> Tensor:
        assert self.bias
        count = len(logits_grad)
        key_rows, key_columns = self.bias.index.shape[1], self.bias.strips.shape[3]
        by_row = logits_grad.view(count, -1, self.width, key_rows, key_columns).transpose(2, 3)
        mixer = self.row_mixer(rows).t().contiguous().expand(count, -1, -1)
        mixed = product(mixer, by_row.reshape(count, -1, self.width * key_columns))
        return mixed.unflatten(2, (self.width, key_columns))


def _product_type(value: Tensor) -> torch.dtype:
    """A CPU that has bfloat16 multiplies in it. All other half types are widened."""
    return value.dtype if tuned_for_cpu(value) else torch.promote_types(value.dtype, torch.float32)


def _by_head(x: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """(B, N, heads, D) to contiguous (B, heads, N, D), in this type."""
    x = x if scale == 1 else at_least_float32(x) * scale
    return x.transpose(1, 2).to(dtype, memory_format=torch.contiguous_format).contiguous()


def _exact_for_backward(*tensors: Tensor) -> tuple[Tensor, ...]:
    """On a CPU, training attends in float32.

    A row's logit gradients must sum to zero. With rounded logits or results they do not, and the
    error swamps the gradients of the temperatures and position biases.
    """
    if tensors[0].is_cpu and needs_grad(*tensors):
        return tuple(cheap(at_least_float32, x) for x in tensors)
    return tensors


def _bias(
    strips: Tensor | None, index: Tensor | None, weight: Tensor | None
) -> PositionBias | None:
    if strips is None or index is None or weight is None:
        return None
    return PositionBias(strips, index, weight)


@torch.library.custom_op("mmseg_volo::attend", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    strips: Tensor | None,
    index: Tensor | None,
    weight: Tensor | None,
) -> tuple[Tensor, Tensor]:
    with torch.autocast(query.device.type, enabled=False):
        dtype = _product_type(value)
        q, k = _by_head(query, dtype), _by_head(key, dtype, scale * _LOG2_E)
        v, out = _by_head(value, dtype), value.new_empty(query.shape)
        peaks, totals = q.new_zeros(2, *q.shape[:3], 1)
        sums = torch.empty_like(q, dtype=torch.promote_types(dtype, torch.float32))
        chunks = _Chunks(q, k, _bias(strips, index, weight))
        # Subtracting each row's peak only keeps exp2 in range, so a CPU first tries without it.
        careful = not q.is_cpu
        for heads, rows in chunks:
            bias = chunks.bias_of(heads, rows)
            for image in chunks.each_image():
                these = (image, heads, rows)
                if not careful:
                    weights = product(q[these], k[image, heads].mT, bias).exp2_()
                    least, most = torch.sum(weights, -1, True, out=totals[these]).aminmax()
                    careful = not 2.0**-90 < least.item() <= most.item() < 2.0**90
                if careful:
                    logits = product(q[these], k[image, heads].mT, bias)
                    weights = logits.sub_(torch.amax(logits, -1, True, out=peaks[these])).exp2_()
                    torch.sum(weights, -1, True, out=totals[these])
                sums[these] = product(weights, v[image, heads])
        peaks, totals = at_least_float32(peaks), at_least_float32(totals)
        out.copy_(sums.div_(totals).transpose(1, 2))
        lse = peaks / _LOG2_E + totals.log()
        return out, lse[..., 0].mT.contiguous()


@_attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return value.new_empty(query.shape), at_least_float32(query.new_empty(query.shape[:3]))


@torch.library.custom_op("mmseg_volo::attend_backward", mutates_args=())
def _attend_backward(
    grad: Tensor,
    shift: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    strips: Tensor | None,
    index: Tensor | None,
    weight: Tensor | None,
) -> list[Tensor]:
    """d logits = weights * (grad . value - shift)."""
    with torch.autocast(query.device.type, enabled=False):
        q, k = _by_head(query, lse.dtype), _by_head(key, lse.dtype, scale * _LOG2_E)
        g, v = _by_head(grad, lse.dtype), _by_head(value, lse.dtype)
        # One more channel on each side subtracts `lse` and `shift` inside the products.
        wide_q = torch.cat([q, lse.mT[..., None] * _LOG2_E], 3)
        wide_g = torch.cat([g, shift.mT[..., None]], 3)
        wide_k, wide_v = F.pad(k, (0, 1), value=-1.0), F.pad(v, (0, 1), value=-1.0)
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        dstrips = [] if strips is None else [strips.new_zeros(strips.shape)]
        chunks = _Chunks(q, k, _bias(strips, index, weight))
        for heads, rows in chunks:
            bias, dbias = chunks.bias_of(heads, rows), None
            for image in chunks.each_image():
                these = (image, heads, rows)
                weights = product(wide_q[these], wide_k[image, heads].mT, bias).exp2_()
                dv[image, heads] += transposed_product(weights, g[these])
                dlogits = weights.mul_(product(wide_g[these], wide_v[image, heads].mT))
                dq[these] = product(dlogits, k[image, heads])
                dk[image, heads] += transposed_product(dlogits, q[these])
                if dstrips:
                    dlogits = dlogits.sum(0) if dlogits.ndim == 4 else dlogits
                    dbias = dlogits if dbias is None else dbias.add_(dlogits)
            if dbias is not None:
                dstrips[0][heads] += chunks.strips_grad(dbias, rows)
        return [
            torch.mul(d.transpose(1, 2), factor, out=x.new_empty(x.shape))
            for d, factor, x in ((dq, 1 / _LOG2_E, query), (dk, scale, key), (dv, 1.0, value))
        ] + dstrips


@_attend_backward.register_fake
def _(grad: Tensor, shift: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*inputs[:3], inputs[4]) if x is not None]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.scale = inputs[3]
    ctx.save_for_backward(*output, *inputs[:3], *inputs[4:])


def _backward(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, query, key, value, *bias = ctx.saved_tensors
    shift = (at_least_float32(grad) * out).sum(-1) - lse_grad
    grads = _attend_backward(grad, shift, lse, query, key, value, ctx.scale, *bias)
    return *grads[:3], None, grads[3] if len(grads) > 3 else None, None, None


_attend.register_autograd(_backward, setup_context=_save)


def biased_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: PositionBias
) -> tuple[Tensor, Tensor]:
    """`softmax(query . key + bias) @ value`.

    Args:
        query: (B, N, heads, D), the pixels in row-major order.
        key, value: (B, P, heads, D).

    Returns:
        The result, (B, N, heads, D), and the log-sum-exp of the logits, (B, N, heads).
    """
    if not exporting():
        return _attend(*_exact_for_backward(query, key, value), 1.0, *bias)
    logits = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) + bias.dense()
    weights = logits.softmax(-1)
    lse = logits.amax(-1) - weights.amax(-1).log()
    return (weights @ value.transpose(1, 2)).transpose(1, 2), lse.mT


def global_attention(query: Tensor, key: Tensor, value: Tensor, bias: PositionBias) -> Tensor:
    """The first result of `biased_attention`."""
    if inspected():
        return definitions.global_attention(query, key, value, bias.dense())
    terms = query.shape[2] * query.shape[1] ** 2 * bias.index.shape[2]
    if query.is_cpu or terms > chunk_elements(query, on_cpu=0):
        return biased_attention(query, key, value, bias)[0]
    query, key = query.to(value.dtype), key.to(value.dtype)
    return stock_attention(query, key, value, bias.dense().to(value.dtype)[None], scale=1.0)


def stock_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """PyTorch's fused attention on (B, N, heads, D). A boolean `bias` marks the keys to read."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, bias, scale=scale).transpose(1, 2)


def self_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Scaled dot-product attention on (B, N, heads, D) tensors."""
    if not eager_on_cpu(query):
        return stock_attention(query, key, value)
    query, key, value = _exact_for_backward(query, key, value)
    # Chunks beat the stock operator in bfloat16, and once one head fills a chunk by itself.
    if query.shape[1] > 362 or query.dtype == torch.bfloat16:
        return _attend(query, key, value, query.shape[3] ** -0.5, None, None, None)[0]
    with torch.autocast("cpu", enabled=False):
        return stock_attention(query, key, value)
