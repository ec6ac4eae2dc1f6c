"""The last step from logits to a mask."""

import torch
from torch import Tensor

from mmseg_volo.ops.backend import uses_triton
from mmseg_volo.ops.resample import AxisMap


def best_class(scores: Tensor) -> Tensor:
    """The argmax over the last axis. NumPy's is several times faster than PyTorch's on a CPU."""
    return (
        torch.from_numpy(scores.numpy(force=True).argmax(-1))
        if scores.is_cpu
        else scores.argmax(-1)
    )


def upsampled_argmax(logits: Tensor, columns: AxisMap) -> Tensor:
    """(rows, w, classes) logits, widened by `columns`, to the (rows, W) best classes."""
    if uses_triton(logits):
        from mmseg_volo.ops.gpu.argmax import argmax

        return argmax(logits, *columns.taps(logits.device))
    return best_class(columns(logits, 1))
