"""Upsampling with argmax in Triton: the full-size logits are never written."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _CLASSES = 64, 32


@triton.jit
def argmax_kernel(
    logits, index, weight, out, rows, width, classes, full_width, taps,
    BLOCK: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    pixel = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, x = pixel // full_width, pixel % full_width
    peak, best = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, classes, CLASSES):
        kind = (first + tl.arange(0, CLASSES))[None, :]
        part, mask = (
            tl.zeros((BLOCK, CLASSES), tl.float32),
            (row < rows)[:, None] & (kind < classes),
        )
        for tap in range(taps):
            cell = row * width + tl.load(index + x * taps + tap)
            values = tl.load(logits + cell[:, None] * classes + kind, mask, 0.0).to(tl.float32)
            part += tl.load(weight + x * taps + tap)[:, None] * values
        top, where = tl.max(tl.where(mask, part, float("-inf")), 1, return_indices=True)
        best, peak = tl.where(top > peak, first + where, best), tl.maximum(top, peak)
    tl.store(out + pixel, best, row < rows)


def _mask_like(logits: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[0], index.shape[0], dtype=torch.int64)


@torch.library.custom_op("mmseg_volo::argmax", mutates_args=())
def argmax(logits: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    out = _mask_like(logits, index, weight)
    with torch.cuda.device_of(logits):
        argmax_kernel[(triton.cdiv(out.numel(), _BLOCK),)](
            logits.contiguous(),
            index,
            weight,
            out,
            *logits.shape,
            *index.shape,
            _BLOCK,
            _CLASSES,
            num_warps=8,
        )
    return out


argmax.register_fake(_mask_like)
