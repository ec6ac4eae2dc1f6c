"""Outlook attention in Triton. Every output is gathered by one program, so there are no atomics.

A window's nine places are padded to 16 lanes. `WIDTH` is the head's width, padded to `LANES`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4  # pixels or windows per program


@triton.jit
def _load_windows(x, image, row, column, head, live, height, width, heads, WIDTH, LANES):
    """(block, 16, LANES): the pixels of the windows at `row` and `column`, zero outside the map."""
    place, lane = tl.arange(0, 16)[None, :], tl.arange(0, LANES)[None, None, :]
    y, z = 2 * row[:, None] + place // 3 - 1, 2 * column[:, None] + place % 3 - 1
    inside = live[:, None] & (place < 9) & (y >= 0) & (y < height) & (z >= 0) & (z < width)
    start = (((image[:, None] * height + y) * width + z) * heads + head) * WIDTH
    mask = inside[:, :, None] & (lane < WIDTH)
    return tl.load(x + start[:, :, None] + lane, mask, 0.0).to(tl.float32)


@triton.jit
def _softmax_of_row(logits, start, live, scale):
    """(block, 16) weights and their log-sum-exp, from nine adjacent logits."""
    place = tl.arange(0, 16)[None, :]
    row = tl.load(logits + start[:, None] + place, live[:, None] & (place < 9), 0.0)
    row = tl.where(place < 9, row.to(tl.float32) * scale, float("-inf"))
    peak = tl.max(row, 1)
    weights = tl.exp(row - peak[:, None])
    total = tl.sum(weights, 1)
    return weights / total[:, None], peak + tl.log(total)


@triton.jit
def mix_kernel(
    x, logits, lse, out, images, height, width, heads, scale,
    WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, ADJOINT: tl.constexpr,
):  # fmt: skip
    """Each pixel sums what its one to four windows send it. `ADJOINT` transposes the weights."""
    program = tl.program_id(0).to(tl.int64)
    head, pixel = program % heads, program // heads * BLOCK + tl.arange(0, BLOCK)
    image, y, z = pixel // width // height, pixel // width % height, pixel % width
    rows, columns = (height + 1) // 2, (width + 1) // 2
    place, lane = tl.arange(0, 16)[None, :], tl.arange(0, LANES)[None, :]
    total = tl.zeros((BLOCK, LANES), tl.float32)
    for corner in range(4):
        row, column = y // 2 + corner // 2, z // 2 + corner % 2
        live = (image < images) & (corner // 2 <= y % 2) & (corner % 2 <= z % 2)
        live = live & (row < rows) & (column < columns)
        window = ((image * rows + row) * columns + column) * heads + head
        own = (y - 2 * row + 1) * 3 + z - 2 * column + 1
        if ADJOINT:
            mask, outputs = live[:, None] & (place < 9), window[:, None] * 9 + place
            column_logits = tl.load(logits + outputs * 9 + own[:, None], mask, 0.0)
            weights = tl.exp(
                column_logits.to(tl.float32) * scale - tl.load(lse + outputs, mask, 0.0)
            )
        else:
            weights, _ = _softmax_of_row(logits, (window * 9 + own) * 9, live, scale)
        pixels = _load_windows(
            x, image, row, column, head, live, height, width, heads, WIDTH, LANES
        )
        total += tl.sum(weights[:, :, None] * pixels, 1)
    target = out + (pixel[:, None] * heads + head) * WIDTH + lane
    tl.store(target, total, (image[:, None] < images) & (lane < WIDTH))


@triton.jit
def logits_grad_kernel(
    value, logits, grad, logits_grad, lse, images, height, width, heads, scale,
    WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    head, cell = program % heads, program // heads * BLOCK + tl.arange(0, BLOCK)
    rows, columns = (height + 1) // 2, (width + 1) // 2
    image, row, column = cell // columns // rows, cell // columns % rows, cell % columns
    live, place, lane = image < images, tl.arange(0, 16)[None, :], tl.arange(0, LANES)[None, :]
    values = _load_windows(
        value, image, row, column, head, live, height, width, heads, WIDTH, LANES
    )
    for output in range(9):
        y, z = 2 * row + output // 3 - 1, 2 * column + output % 3 - 1
        inside = live & (y >= 0) & (y < height) & (z >= 0) & (z < width)
        start = (((image * height + y) * width + z) * heads + head) * WIDTH
        upstream = tl.load(grad + start[:, None] + lane, inside[:, None] & (lane < WIDTH), 0.0)
        own = (cell * heads + head) * 9 + output
        weights, own_lse = _softmax_of_row(logits, own * 9, live, scale)
        dots = tl.sum(values * upstream.to(tl.float32)[:, None, :], 2)
        result = weights * (dots - tl.sum(weights * dots, 1)[:, None]) * scale
        tl.store(logits_grad + own[:, None] * 9 + place, result, live[:, None] & (place < 9))
        tl.store(lse + own, own_lse, live)


def _launch(kernel: Any, items: int, like: Tensor, *tensors: Tensor, **flags: bool) -> None:
    *sizes, width = like.shape
    lanes = triton.next_power_of_2(width)
    with torch.cuda.device_of(like):
        kernel[(triton.cdiv(items, _BLOCK) * sizes[3],)](
            *tensors, *sizes, width**-0.5, WIDTH=width, LANES=lanes, BLOCK=_BLOCK, **flags
        )


@torch.library.custom_op("mmseg_volo::outlook", mutates_args=())
def outlook(value: Tensor, logits: Tensor) -> Tensor:
    value, logits, out = value.contiguous(), logits.contiguous(), value.new_empty(value.shape)
    _launch(mix_kernel, value.shape[:3].numel(), value, value, logits, logits, out, ADJOINT=False)
    return out


@torch.library.custom_op("mmseg_volo::outlook_backward", mutates_args=())
def _outlook_backward(grad: Tensor, value: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    grad, value, logits = grad.contiguous(), value.contiguous(), logits.contiguous()
    value_grad, logits_grad = _grads_like(grad, value, logits)
    lse = logits.new_empty(logits.shape[:5], dtype=torch.float32)
    _launch(
        logits_grad_kernel, logits.shape[:3].numel(), value, value, logits, grad, logits_grad, lse
    )
    _launch(mix_kernel, value.shape[:3].numel(), value, grad, logits, lse, value_grad, ADJOINT=True)
    return value_grad, logits_grad


def _grads_like(grad: Tensor, value: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return value.new_empty(value.shape), logits.new_empty(logits.shape)


outlook.register_fake(lambda value, logits: value.new_empty(value.shape))
_outlook_backward.register_fake(_grads_like)
outlook.register_autograd(
    lambda ctx, grad: _outlook_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
