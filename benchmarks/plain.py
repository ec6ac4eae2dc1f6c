"""The operators as the papers define them: `unfold`, whole bias matrices, full-size logits.

They judge the tests and are the benchmarks' baseline.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmseg_volo.ops.definitions import aggregated_attention, outlook_attention

__all__ = ["aggregated_attention", "outlook_attention", "position_bias", "upsampled_cross_entropy"]


def position_bias(
    mlp: nn.Module, size: tuple, grid: tuple, ratio: int, pretrain_grid: int, like: Tensor
) -> Tensor:
    """(heads, pixels, pooled): the MLP at each distinct offset, gathered and resized."""
    axes, entries = [], []
    for side in grid:
        queries = torch.arange(side, dtype=torch.float64, device=like.device)
        keys = F.adaptive_avg_pool1d(queries[None], side // ratio)[0]
        distinct, entry = ((queries[:, None] - keys) * 8 / (pretrain_grid - 1)).unique(
            return_inverse=True
        )
        axes.append(distinct.sign() * (1 + distinct.abs()).log2() / 3)
        entries.append(entry)
    table = mlp(torch.cartesian_prod(*axes).to(like.dtype)).t()
    bias = table[:, entries[0][:, None, :, None] * len(axes[1]) + entries[1][None, :, None]]
    if grid != size:
        pooled = [side // ratio for side in size]
        bias = F.interpolate(bias.flatten(1, 2), pooled, mode="bilinear").flatten(2)
        bias = F.interpolate(bias.mT.unflatten(2, grid), size, mode="bilinear").flatten(2).mT
    return bias.reshape(len(bias), size[0] * size[1], -1)


def upsampled_cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool = False
) -> tuple[Tensor, Tensor]:
    planes = logits.permute(0, 3, 1, 2)
    full = F.interpolate(planes, labels.shape[1:], mode="bilinear", align_corners=align_corners)
    losses = F.cross_entropy(full, labels, ignore_index=-1, reduction="none")
    return (losses * weights).sum(), (full.argmax(1) == labels).sum()
