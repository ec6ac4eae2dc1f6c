"""Maps, read at single points. Places are x and y, from -1 to 1 across a map. Outside is zero."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.ops.backend import eager_on_cpu, inspected


def read_at(planes: Tensor, places: Tensor) -> Tensor:
    """(N, C, h, w) at (N, rows, P, 2) places, bilinearly: (N, C, rows, P)."""
    return F.grid_sample(planes, places, align_corners=False)


def read_pixels_at(maps: Tensor, places: Tensor) -> Tensor:
    """`read_at` for many channels, without autograd: (N, h, w, C) at (N, P, 2) gives (N, P, C)."""
    if inspected() or not eager_on_cpu(maps):
        return read_at(maps.permute(0, 3, 1, 2), places[:, None])[:, :, 0].mT
    count, height, width, channels = maps.shape
    taps = []
    for along, length in zip(places.permute(2, 0, 1), (width, height)):
        exact = ((along + 1) * length - 1) / 2
        cells = torch.stack([exact.floor(), exact.floor() + 1])
        inside = cells.clamp(0, length - 1)
        taps.append((inside.int(), (1 - (cells - exact).abs()) * (cells == inside)))
    (columns, of_columns), (rows, of_rows) = taps
    rows += height * torch.arange(count, dtype=torch.int32)[:, None]
    index = (rows[:, None] * width + columns).view(4, -1).T.contiguous()
    weights = (of_rows[:, None] * of_columns).view(4, -1).T.contiguous()
    table = maps.reshape(-1, channels)
    sums = F.embedding_bag(index, table, mode="sum", per_sample_weights=weights)
    return sums.view(count, -1, channels)


def smallest(values: Tensor, count: int) -> Tensor:
    """Where the `count` smallest of each row are, in any order. On a CPU, NumPy is the faster."""
    if not values.is_cpu or inspected() or not count:
        return values.topk(count, largest=False, sorted=False).indices
    return torch.from_numpy(np.argpartition(values.numpy(), count - 1)[..., :count])
