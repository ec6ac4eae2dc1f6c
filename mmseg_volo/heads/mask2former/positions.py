"""Where a cell lies in its map, as sines and cosines."""

import math

import torch
from torch import Tensor, nn


class SinePositions(nn.Module):
    """MMDetection's `SinePositionalEncoding`, with its arguments, for maps without padding."""

    def __init__(
        self,
        num_feats: int,
        temperature: float = 10000,
        normalize: bool = False,
        scale: float = 2 * math.pi,
        eps: float = 1e-6,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_feats, self.temperature, self.normalize = num_feats, temperature, normalize
        self.scale, self.eps, self.offset = scale, eps, offset

    def _waves(self, length: int, device: torch.device) -> Tensor:
        """(length, num_feats): a sine and a cosine for each period."""
        places = torch.arange(length, device=device, dtype=torch.float32) + 1
        if self.normalize:
            places = (places + self.offset) / (places[-1] + self.eps) * self.scale
        pairs = torch.arange(0, self.num_feats, 2, device=device, dtype=torch.float32)
        angles = places[:, None] / self.temperature ** (pairs / self.num_feats)
        return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    def forward(self, height: int, width: int, like: Tensor) -> Tensor:
        """(height * width, 2 * num_feats): the row's waves, then the column's, in `like`'s type."""
        rows = self._waves(height, like.device)[:, None].expand(-1, width, -1)
        columns = self._waves(width, like.device).expand(height, -1, -1)
        return torch.cat([rows, columns], 2).flatten(0, 1).to(like.dtype)
