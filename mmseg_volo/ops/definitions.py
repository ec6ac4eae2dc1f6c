"""The attentions as their papers define them, in operators that every PyTorch tool knows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def outlook_attention(value: Tensor, logits: Tensor) -> Tensor:
    """The shapes are those of `ops.outlook.outlook_attention`."""
    batch, height, width, heads, depth = value.shape
    planes = value.flatten(3).permute(0, 3, 1, 2)
    windows = F.unfold(planes, 3, padding=1, stride=2).view(batch, heads, depth, 9, -1)
    weights = (logits.flatten(1, 2) * depth**-0.5).softmax(-1).transpose(1, 2)
    mixed = (weights @ windows.permute(0, 1, 4, 3, 2)).permute(0, 1, 4, 3, 2)
    folded = F.fold(mixed.flatten(1, 3), (height, width), 3, padding=1, stride=2)
    return folded.permute(0, 2, 3, 1).unflatten(3, (heads, depth))


def aggregated_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pooled_key: Tensor,
    pooled_value: Tensor,
    parameters: tuple,
    bias: Tensor,
) -> Tensor:
    """As `ops.aggregated.aggregated_attention`, with a whole (heads, pixels, pooled) bias."""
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
    mixed = (near[..., None, :] @ neighbours(value).transpose(3, 4))[..., 0, :]
    mixed = mixed + weights[..., 9:] @ pooled_value.transpose(1, 2)
    return mixed.transpose(1, 2).reshape(batch, height, width, heads, depth)


def global_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """`softmax(query . key + bias) @ value` on (B, N, heads, D), with a (heads, N, N) bias."""
    logits = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) + bias
    return (logits.softmax(-1).to(value.dtype) @ value.transpose(1, 2)).transpose(1, 2)


def deformable_attention(
    value: Tensor, offsets: Tensor, logits: Tensor, sizes: Sequence[tuple[int, int]]
) -> Tensor:
    """The shapes are those of `ops.deformable.deformable_attention`."""
    batch, _, heads, depth = value.shape
    exact = torch.promote_types(value.dtype, torch.float32)

    def centres(length: int) -> Tensor:
        return (torch.arange(length, device=value.device, dtype=exact) + 0.5) / length

    grids = (torch.meshgrid(centres(h), centres(w), indexing="ij") for h, w in sizes)
    own_y, own_x = (torch.cat([x.flatten() for x in axis])[:, None] for axis in zip(*grids))
    offsets = offsets.transpose(1, 2).flatten(0, 1).to(exact)
    weights = logits.softmax(3).transpose(1, 2).flatten(0, 1).unflatten(2, offsets.shape[2:4])
    planes = value.permute(0, 2, 3, 1).flatten(0, 1).to(exact)
    total: Any = 0
    for level, cells in enumerate(planes.split([h * w for h, w in sizes], 2)):
        (height, width), (x, y) = sizes[level], offsets[:, :, level].unbind(3)
        places = torch.stack([own_x + x / width, own_y + y / height], 3)
        samples = F.grid_sample(
            cells.unflatten(2, sizes[level]), 2 * places - 1, align_corners=False
        )
        total = total + (samples * weights[:, None, :, level]).sum(3)
    return total.view(batch, heads, depth, -1).permute(0, 3, 1, 2).to(value.dtype)
