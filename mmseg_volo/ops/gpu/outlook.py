"""Outlook attention in Triton. Every output is gathered by one program, so there are no atomics.

A program takes `BLOCK` windows of one head, whose `WIDTH` is padded to `LANES`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 64


@triton.jit
def _place(program, images, height, width, heads, BLOCK):
    """This program's windows as images, rows and columns, then its head and the map's sizes."""
    rows, columns = (height + 1) // 2, (width + 1) // 2
    cell = program // heads * BLOCK + tl.arange(0, BLOCK)
    image, row, column = cell // columns // rows, cell // columns % rows, cell % columns
    return image.to(tl.int64), row, column, program % heads, images, height, width, heads


@triton.jit
def _pixels(x, at, down, across, WIDTH, LANES):
    """Pointers to the pixels this far from the windows' centres, and which are in the map."""
    image, row, column, head, images, height, width, heads = at
    y, z, lane = 2 * row + down, 2 * column + across, tl.arange(0, LANES)[None, :]
    inside = (image < images) & (y >= 0) & (y < height) & (z >= 0) & (z < width)
    start = (((image * height + y) * width + z) * heads + head) * WIDTH
    return x + start[:, None] + lane, inside[:, None] & (lane < WIDTH)


@triton.jit
def _load(x, at, down, across, WIDTH, LANES):
    pointers, mask = _pixels(x, at, down, across, WIDTH, LANES)
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _window(weights, at, down, across):
    """Pointers to the 81 weights of the windows this many further on, and which exist."""
    image, row, column, head, images, height, width, heads = at
    rows, columns = (height + 1) // 2, (width + 1) // 2
    start = (((image * rows + row + down) * columns + column + across) * heads + head) * 81
    return weights + start, (image < images) & (row + down < rows) & (column + across < columns)


@triton.jit
def mix_kernel(
    x, weights, out, images, height, width, heads,
    WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, ADJOINT: tl.constexpr,
):  # fmt: skip
    """Four programs share a run of windows, each taking one pixel of their 2x2 cells.

    It lies in one window on an even axis, in two on an odd one. `ADJOINT` transposes the weights.
    """
    program = tl.program_id(0)
    at = _place(program // 4, images, height, width, heads, BLOCK)
    odd_row, odd_column = program // 2 % 2, program % 2
    total = tl.zeros((BLOCK, LANES), tl.float32)
    for down in range(odd_row + 1):
        for across in range(odd_column + 1):
            window, live = _window(weights, at, down, across)
            own = (odd_row - 2 * down + 1) * 3 + odd_column - 2 * across + 1
            for j in tl.static_range(9):
                weight = tl.load(window + (9 * j + own if ADJOINT else 9 * own + j), live, 0.0)
                pixel = _load(x, at, 2 * down + j // 3 - 1, 2 * across + j % 3 - 1, WIDTH, LANES)
                total += weight[:, None] * pixel
    target, mask = _pixels(out, at, odd_row, odd_column, WIDTH, LANES)
    tl.store(target, total, mask)


@triton.jit
def weights_grad_kernel(
    value, grad, weights_grad, images, height, width, heads,
    WIDTH: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at = _place(tl.program_id(0), images, height, width, heads, BLOCK)
    window, live = _window(weights_grad, at, 0, 0)
    place = tl.arange(0, 16)[None, :]
    for output in range(9):
        upstream = _load(grad, at, output // 3 - 1, output % 3 - 1, WIDTH, LANES)
        dots = tl.zeros((BLOCK, 16), tl.float32)
        for j in tl.static_range(9):
            dot = tl.sum(upstream * _load(value, at, j // 3 - 1, j % 3 - 1, WIDTH, LANES), 1)
            dots = tl.where(place == j, dot[:, None], dots)
        tl.store(window[:, None] + 9 * output + place, dots, live[:, None] & (place < 9))


def _launch(kernel: Any, parts: int, weights: Tensor, *tensors: Tensor, **flags: bool) -> None:
    """Run `parts` programs for each head and each `_BLOCK` windows of `weights`."""
    *sizes, width = tensors[0].shape
    programs = triton.cdiv(weights.shape[:3].numel(), _BLOCK) * sizes[3] * parts
    with torch.cuda.device_of(weights):
        kernel[(programs,)](*tensors, *sizes, width, triton.next_power_of_2(width), _BLOCK, **flags)


@torch.library.custom_op("mmseg_volo::outlook", mutates_args=())
def outlook(value: Tensor, weights: Tensor) -> Tensor:
    """Mix each 3x3 window's values, and sum the outputs that land on one pixel.

    Args:
        value: (B, H, W, heads, D), as is the result.
        weights: (B, ceil(H / 2), ceil(W / 2), heads, 9 outputs, 9 inputs), after the softmax.
    """
    value, weights, out = value.contiguous(), weights.contiguous(), value.new_empty(value.shape)
    _launch(mix_kernel, 4, weights, value, weights, out, ADJOINT=False)
    return out


@torch.library.custom_op("mmseg_volo::outlook_backward", mutates_args=())
def _outlook_backward(grad: Tensor, value: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    grad, value, weights = grad.contiguous(), value.contiguous(), weights.contiguous()
    value_grad, weights_grad = _grads_like(grad, value, weights)
    _launch(weights_grad_kernel, 1, weights, value, grad, weights_grad)
    _launch(mix_kernel, 4, weights, grad, weights, value_grad, ADJOINT=True)
    return value_grad, weights_grad


def _grads_like(grad: Tensor, value: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return value.new_empty(value.shape), weights.new_empty(weights.shape)


outlook.register_fake(lambda value, weights: value.new_empty(value.shape))
_outlook_backward.register_fake(_grads_like)
outlook.register_autograd(
    lambda ctx, grad: _outlook_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
