"""VOLO's outlook attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.ops import definitions
from mmseg_volo.ops.backend import inspected, uses_triton
from mmseg_volo.ops.recompute import cheap


def _window_pixels(padded: Tensor, rows: int, columns: int) -> list[Tensor]:
    """Nine views of a padded map: pixel i of every window."""
    return [
        padded[:, y : y + 2 * rows : 2, x : x + 2 * columns : 2] for y in range(3) for x in range(3)
    ]


def _gather(x: Tensor) -> Tensor:
    """(B, H, W, heads, D) to its windows, (B, rows, columns, heads, 9, D)."""
    rows, columns = (x.shape[1] + 1) // 2, (x.shape[2] + 1) // 2
    return torch.stack(_window_pixels(F.pad(x, (0, 0, 0, 0, 1, 2, 1, 2)), rows, columns), 4)


def _overlap(centre: Tensor, before: Tensor, after: Tensor, dim: int) -> Tensor:
    """Along one axis: even pixels are window centres, odd ones lie in two windows."""
    next_before = F.pad(before, (0, 0) * (before.ndim - dim - 1) + (-1, 1))
    return torch.stack([centre, after + next_before], dim + 1).flatten(dim, dim + 1)


def _fold(windows: Tensor, height: int, width: int) -> Tensor:
    """The adjoint of `_gather`: sum what lands on the same pixel."""
    above, centre, below = windows.unflatten(4, (3, 3)).unbind(4)
    left, centre, right = _overlap(centre, above, below, 1).unbind(4)
    return _overlap(centre, left, right, 2)[:, :height, :width]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.size = x.shape[1:3]
        return _gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _fold(grad, *ctx.size)


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, windows: Tensor, height: int, width: int) -> Tensor:
        return _fold(windows, height, width)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _gather(grad), None, None


def outlook_attention(value: Tensor, logits: Tensor) -> Tensor:
    """Mix the nine values of each 3x3 window, and sum the outputs that land on one pixel.

    Args:
        value: (B, H, W, heads, D).
        logits: (B, ceil(H / 2), ceil(W / 2), heads, 9 outputs, 9 inputs), not yet scaled.

    Returns:
        (B, H, W, heads, D).
    """
    if inspected():
        return definitions.outlook_attention(value, logits)
    logits = logits * value.shape[4] ** -0.5
    if uses_triton(value):
        from mmseg_volo.ops.gpu.outlook import outlook

        return outlook(value, logits.softmax(5, torch.float32))
    # A softmax over a leading axis is vectorised; over a last axis of nine it is not.
    weights = logits.movedim(5, 0).softmax(0).movedim(0, 5)
    weights = cheap(lambda w: w.to(value.dtype).contiguous(), weights)
    return _Fold.apply(weights @ cheap(_Gather.apply, value), *value.shape[1:3])
