"""What the loss compares: an image's classes as masks, and the queries' masks, read at points."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo_lite.errors import UserError


class Predictions(NamedTuple):
    """Those of the first queries, and those after each layer of the decoder."""

    classes: Tensor  # (B, layers, queries, classes + 1) logits; the last is "no object"
    # From an image's number and M values of `layer * queries + query`, (h, w, M) logits.
    masks_of: Callable[[int, Tensor], Tensor]


def random_places(*shape: int, like: Tensor) -> Tensor:
    """(*shape, 2): x and y, from -1 to 1 across the image."""
    return torch.rand(*shape, 2, device=like.device, dtype=like.dtype).mul_(2).sub_(1)


def classes_in(labels: Tensor, ignore_index: int, count: int) -> list[int]:
    """The classes that an image's labels hold, in order."""
    classes = [number for number in labels.unique().tolist() if number != ignore_index]
    if classes and not 0 <= classes[0] <= classes[-1] < count:
        raise UserError(
            f"The labels hold {classes[0] if classes[0] < 0 else classes[-1]}, but the classes run "
            f"from 0 to {count - 1}. Raise num_classes, or set those pixels to {ignore_index}."
        )
    return classes


class Targets:
    """One mask for each class of an image.

    Args:
        labels: (1, H, W).
        left_out: the label of the pixels that say nothing. Without it, all pixels count.
    """

    def __init__(self, labels: Tensor, classes: list[int], left_out: int | None) -> None:
        self.labels, self.left_out = labels, left_out
        self.classes = torch.tensor(classes, dtype=torch.int64, device=labels.device)

    def masks(self, dtype: torch.dtype) -> Tensor:
        """(targets, 1, H, W) of 0 and 1."""
        return (self.labels == self.classes.view(-1, 1, 1, 1)).to(dtype)

    def counted_at(self, places: Tensor) -> Tensor | None:
        """How much each of (N, rows, P, 2) places counts, from 0 to 1. None if all do in full."""
        if self.left_out is None:
            return None
        known = (self.labels != self.left_out).to(places.dtype).expand(len(places), -1, -1, -1)
        return F.grid_sample(known, places, padding_mode="border", align_corners=False)[:, 0]
