"""Upsampling with argmax in Triton: the full-size logits are never written."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256


@triton.jit
def argmax_kernel(
    planes, index, weight, out, width, classes, full_width,
    TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A thread takes one full-size pixel through the (classes, width) plane of its row."""
    row, x = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    taps, live = x * TAPS, x < full_width
    peak, best = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for kind in range(classes):
        line, logit = planes + (row * classes + kind) * width, tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            value = tl.load(line + tl.load(index + taps + tap, live, 0))
            logit += tl.load(weight + taps + tap, live, 0.0) * value
        best, peak = tl.where(logit > peak, kind, best), tl.maximum(logit, peak)
    tl.store(out + row * full_width + x, best, live)


def _mask_like(logits: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[0], index.shape[0], dtype=torch.int64)


@torch.library.custom_op("mmseg_volo::argmax", mutates_args=())
def argmax(logits: Tensor, index: Tensor, weight: Tensor) -> Tensor:
    """(rows, w, classes) logits, widened, to the (rows, W) int64 best classes.

    `index` and `weight` are (W, taps): the small columns that each full-size one mixes.
    """
    out = _mask_like(logits, index, weight)
    with torch.cuda.device_of(logits):
        argmax_kernel[len(out), triton.cdiv(len(index), _BLOCK)](
            logits.mT.contiguous(), index, weight, out, *logits.shape[1:], *index.shape, _BLOCK
        )
    return out


argmax.register_fake(_mask_like)
