"""The 3x3 window of TransNeXt's attention as ONNX operators.

The nine neighbours are taken one at a time, so that what is computed from each stays in cache.
"""

from itertools import product

import numpy as np
import torch

from mmseg_volo.backbones.transnext import HEAD_WIDTH
from mmseg_volo.deploy.graph.builder import Value, concatenate


class Neighbours:
    """Those of each pixel of a map. Queries, keys and values are (B, pixels, heads, D).

    Attributes:
        inside: (9, 1, pixels), 1 or 0 for whether a neighbour is on the map.
    """

    def __init__(self, height: Value, width: Value, heads: int) -> None:
        down, right = np.array(list(product((-1, 0, 1), repeat=2))).T[..., None, None]
        y, x = height.arange().unsqueeze(1) + down, width.arange() + right
        inside = ((y > -1) & (y < height)) & ((x > -1) & (x < width))
        self.inside = inside.reshape(9, 1, -1).to_float()
        self._numbers = inside.op("Where", y * width + x, 0).reshape(9, -1)
        self._pixels, self._heads = height * width, heads
        channels_of_head = torch.eye(heads).repeat_interleave(HEAD_WIDTH, 1)
        self._to_channels = height.graph.exact(channels_of_head)
        self._to_heads = height.graph.exact(channels_of_head.t())

    def _shifted(self, x: Value) -> list[Value]:
        """Nine times (B, pixels, C)."""
        return [x.reshape(0, 0, -1).take(self._numbers.take(index, 0), 1) for index in range(9)]

    def dot_products(self, query: Value, key: Value) -> Value:
        """(B, 9, heads, pixels)."""
        query = query.reshape(0, 0, -1)
        each = [(query * shifted) @ self._to_heads for shifted in self._shifted(key)]
        by_pixel = concatenate(each, 1).reshape(-1, self._pixels, self._heads)
        return by_pixel.permute(0, 2, 1).reshape(-1, 9, self._heads, self._pixels)

    def weighted_sum(self, weights: Value, value: Value) -> Value:
        """(B, pixels, heads, D), with (B, 9, heads, pixels) weights."""
        by_pixel = weights.reshape(-1, self._heads, self._pixels).permute(0, 2, 1)
        each = by_pixel.reshape(-1, self._pixels * 9, self._heads).split(1, *[self._pixels] * 9)
        first, *rest = (
            (weight @ self._to_channels) * shifted
            for weight, shifted in zip(each, self._shifted(value))
        )
        return sum(rest, first).reshape(0, 0, self._heads, HEAD_WIDTH)
