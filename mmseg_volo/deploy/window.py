"""A trained segmentor as a function of one window's pixel values."""

from typing import Any

import torch
from torch import Tensor, nn

from mmseg_volo.models.segmentor import FusedEncoderDecoder


class WindowModel(nn.Module):
    """What both the PyTorch backend and an exported file run."""

    def __init__(self, segmentor: Any) -> None:
        super().__init__()
        self.segmentor = segmentor

    def network_input(self, image: Tensor) -> Tensor:
        """(N, bands, H, W) values as the files hold them, normalised and padded below and right."""
        preprocessor = self.segmentor.data_preprocessor
        if image.shape[1] == 3 and not preprocessor.channel_conversion:
            image = image.flip(1)  # this model was fed BGR
        image = image.float()
        if hasattr(preprocessor, "mean"):
            image = (image - preprocessor.mean) / preprocessor.std
        is_ours = isinstance(self.segmentor, FusedEncoderDecoder)
        return self.segmentor.pad(image) if is_ours else image

    def forward(self, image: Tensor) -> Tensor:
        """(N, classes, h, w) scores, at the head's own stride, that cover the padded window.

        A head with one sigmoid channel gets a channel of zeros before it: its softmax is then that
        sigmoid.
        """
        scores = self.segmentor(self.network_input(image))
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores
