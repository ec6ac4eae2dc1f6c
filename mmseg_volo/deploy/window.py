"""A trained segmentor as a function of one window's pixel values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmseg_volo.models.segmentor import FusedEncoderDecoder


class WindowModel(nn.Module):
    """What both the PyTorch backend and an exported file run."""

    def __init__(self, segmentor: Any) -> None:
        super().__init__()
        self.segmentor = segmentor
        is_ours = isinstance(segmentor, FusedEncoderDecoder)
        self.has_queries = is_ours and segmentor.has_queries
        # The sides are padded to a multiple of the first, and at least to the second.
        self.padding = segmentor.window_padding if is_ours else (1, 0)

    def network_input(self, image: Tensor) -> Tensor:
        """(N, bands, H, W) values as the files hold them, normalised and padded below and right."""
        preprocessor = self.segmentor.data_preprocessor
        if image.shape[1] == 3 and not preprocessor.channel_conversion:
            image = image.flip(1)  # this model was fed BGR
        image = image.float()
        if hasattr(preprocessor, "mean"):
            image = (image - preprocessor.mean) / preprocessor.std
        is_ours = isinstance(self.segmentor, FusedEncoderDecoder)
        return self.segmentor.pad(image, multiple=self.padding[0]) if is_ours else image

    def forward(self, image: Tensor) -> Sequence[Tensor]:
        """(N, classes, h, w) scores that cover the padded window, or else the head's `queries`.

        A head with one sigmoid channel gets a channel of zeros before it: its softmax is then that
        sigmoid.
        """
        if self.has_queries:
            return self.segmentor.window_outputs(self.network_input(image))
        scores = self.segmentor(self.network_input(image))
        return [
            torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores
        ]
