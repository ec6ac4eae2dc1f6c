import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.losses import CrossEntropyLoss
from mmseg.utils import SampleList
from torch import Tensor, nn

from mmseg_volo.errors import UserError
from mmseg_volo.ops.conv import to_pixels
from mmseg_volo.ops.cross_entropy import upsampled_cross_entropy


def _is_plain_cross_entropy(loss: nn.Module) -> bool:
    return (
        type(loss) is CrossEntropyLoss
        and not (loss.use_sigmoid or loss.use_mask)
        and loss.reduction in ("mean", "sum")
    )


class FusedLossHead(BaseDecodeHead):
    """A head whose cross-entropy never forms full-size logits. Other losses take the stock path."""

    def loss_by_feat(self, seg_logits: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        several = isinstance(self.loss_decode, nn.ModuleList)
        criteria = list(self.loss_decode) if several else [self.loss_decode]
        if self.sampler is not None or not all(map(_is_plain_cross_entropy, criteria)):
            return super().loss_by_feat(seg_logits, batch_data_samples)
        labels = self._stack_batch_gt(batch_data_samples).squeeze(1).long()
        counted = labels != self.ignore_index
        labels = labels.where(counted, -1)
        losses: dict[str, Tensor] = {}
        for criterion in criteria:
            weights, pixels = self._pixel_weights(criterion, labels, counted)
            total, hits = upsampled_cross_entropy(
                to_pixels(seg_logits), labels, weights, self.align_corners
            )
            if criterion.reduction == "mean":
                total = total / (pixels + torch.finfo(torch.float32).eps)
            name = criterion.loss_name
            losses[name] = losses.get(name, 0) + criterion.loss_weight * total
        losses["acc_seg"] = (100 * hits / counted.sum().clamp_min(1)).view(1)
        return losses

    def _pixel_weights(
        self, criterion: CrossEntropyLoss, labels: Tensor, counted: Tensor
    ) -> tuple[Tensor, Tensor | int]:
        """Each pixel's weight, and what the mean divides by."""
        if criterion.class_weight is None:
            return counted.float(), counted.sum() if criterion.avg_non_ignore else labels.numel()
        if len(criterion.class_weight) != self.out_channels:
            raise UserError(
                f"class_weight has {len(criterion.class_weight)} values, but the head has "
                f"{self.out_channels} classes. Give one weight for each."
            )
        by_class = torch.tensor([*criterion.class_weight, 0.0], dtype=torch.float32)
        weights = by_class.to(labels.device, non_blocking=True)[labels]
        return weights, weights.sum()
