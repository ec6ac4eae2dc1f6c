"""The operators as the papers define them: `unfold`, whole bias matrices, full-size logits.

They judge the tests and are the benchmarks' baseline.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def outlook_attention(value: Tensor, logits: Tensor) -> Tensor:
    batch, height, width, heads, depth = value.shape
    planes = value.flatten(3).permute(0, 3, 1, 2)
    windows = F.unfold(planes, 3, padding=1, stride=2).view(batch, heads, depth, 9, -1)
    weights = (logits.flatten(1, 2) * depth**-0.5).softmax(-1).transpose(1, 2)
    mixed = (weights @ windows.permute(0, 1, 4, 3, 2)).permute(0, 1, 4, 3, 2)
    folded = F.fold(mixed.flatten(1, 3), (height, width), 3, padding=1, stride=2)
    return folded.permute(0, 2, 3, 1).unflatten(3, (heads, depth))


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


def aggregated_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pooled_key: Tensor,
    pooled_value: Tensor,
    parameters: tuple,
    bias: Tensor,
) -> Tensor:
    batch, height, width, heads, depth = query.shape
    embedding, sharpness, local_bias, tokens, token_bias = parameters

    def neighbours(x: Tensor) -> Tensor:
        """(B, heads, pixels, D, 9)."""
        unfolded = F.unfold(x.flatten(3).permute(0, 3, 1, 2), 3, padding=1)
        return unfolded.view(len(x), *x.shape[3:], 9, -1).permute(0, 1, 4, 2, 3)

    inside = neighbours(embedding.new_ones(1, height, width, 1, 1))[0, 0, :, 0]
    unit = F.normalize(query, dim=-1).flatten(1, 2).transpose(1, 2)
    count = inside.sum(1, keepdim=True) + pooled_key.shape[1]
    scaled = (unit + embedding[:, None]) * sharpness[:, None, None] * count.log()
    local = (scaled[..., None, :] @ neighbours(F.normalize(key, dim=-1)))[..., 0, :]
    local = (local + local_bias[:, None]).masked_fill(inside == 0, -torch.inf)
    pooled = scaled @ F.normalize(pooled_key, dim=-1).permute(0, 2, 3, 1) + bias
    weights = torch.cat([local, pooled], -1).softmax(-1)
    near = weights[..., :9] + unit @ tokens + token_bias[:, None]
    mixed = (near[..., None, :] @ neighbours(value).mT)[..., 0, :]
    mixed = mixed + weights[..., 9:] @ pooled_value.transpose(1, 2)
    return mixed.transpose(1, 2).reshape(batch, height, width, heads, depth)


def upsampled_cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool = False
) -> tuple[Tensor, Tensor]:
    planes = logits.permute(0, 3, 1, 2)
    full = F.interpolate(planes, labels.shape[1:], mode="bilinear", align_corners=align_corners)
    losses = F.cross_entropy(full, labels, ignore_index=-1, reduction="none")
    return (losses * weights).sum(), (full.argmax(1) == labels).sum()
