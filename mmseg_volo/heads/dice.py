"""The quickstart's loss, as a module that any head takes."""

from collections.abc import Sequence

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmseg_volo.heads.stock_losses import for_softmax
from mmseg_volo.ops.dice import cross_entropy_and_dice
from mmseg_volo_lite.errors import UserError


@MODELS.register_module()
class CrossEntropyDiceLoss(nn.Module):
    """Finds rare classes without making them too large: see `ops/dice.py`."""

    def __init__(
        self,
        dice_weight: float = 0.5,
        class_weight: Sequence[float] | None = None,
        loss_weight: float = 1.0,
        loss_name: str = "loss_ce_dice",
    ) -> None:
        super().__init__()
        self.dice_weight, self.class_weight = dice_weight, class_weight
        self.loss_weight, self.loss_name = loss_weight, loss_name

    def with_hits(self, logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
        """`forward`'s result, and how many pixels are right."""
        logits = for_softmax(logits)
        weights = torch.as_tensor(self.class_weight or [1.0] * logits.shape[1])
        labels = labels.long().where(labels != ignore_index, -1)
        loss, hits = cross_entropy_and_dice(logits, labels, weights, self.dice_weight)
        return self.loss_weight * loss, hits

    def forward(
        self, logits: Tensor, labels: Tensor, weight: Tensor | None = None, ignore_index: int = 255
    ) -> Tensor:
        """The mean loss of (B, classes, H, W) logits for (B, H, W) labels."""
        if weight is not None:
            raise UserError("CrossEntropyDiceLoss cannot weigh pixels. Remove the head's sampler.")
        return self.with_hits(logits, labels, ignore_index)[0]
