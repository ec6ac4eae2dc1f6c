"""Cross-entropy straight from a head's small logits."""

import torch
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.losses import CrossEntropyLoss
from mmseg.utils import SampleList
from torch import Tensor, nn

from mmseg_volo.heads.dice import CrossEntropyDiceLoss
from mmseg_volo.heads.stock_losses import losses_of, weigh_by_class
from mmseg_volo.layers.forms import everything_is_observed, is_observed
from mmseg_volo.ops.conv import to_pixels
from mmseg_volo.ops.cross_entropy import upsampled_cross_entropy


def _is_plain_cross_entropy(loss: nn.Module) -> bool:
    """Whether nobody could tell that the module is not called."""
    return (
        type(loss) is CrossEntropyLoss
        and not (loss.use_sigmoid or loss.use_mask)
        and loss.reduction in ("mean", "sum")
        and not (is_observed(loss) or everything_is_observed())
    )


class FusedLossHead(BaseDecodeHead):
    """A head whose cross-entropy never forms full-size logits. Other losses take the stock path."""

    def loss_by_feat(self, seg_logits: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        """From (B, classes, h, w) logits to each loss by its name, and `acc_seg` in percent."""
        criteria = losses_of(self)
        if [*map(type, criteria)] == [CrossEntropyDiceLoss] and self.sampler is None:
            labels = self._stack_batch_gt(batch_data_samples).squeeze(1)
            is_seen = is_observed(criteria[0]) or everything_is_observed()
            if seg_logits.shape[2:] == labels.shape[1:] and not is_seen:
                loss, hits = criteria[0].with_hits(seg_logits, labels, self.ignore_index)
                accuracy = 100 * hits / (labels != self.ignore_index).sum().clamp_min(1)
                return {criteria[0].loss_name: loss, "acc_seg": accuracy.view(1)}
        is_plain = criteria and all(map(_is_plain_cross_entropy, criteria))
        if not is_plain or self.sampler is not None or self.out_channels == 1:
            return super().loss_by_feat(seg_logits, batch_data_samples)
        labels = self._stack_batch_gt(batch_data_samples).squeeze(1).long()
        counted = labels != self.ignore_index
        targets = labels.where(counted, -1)
        losses: dict[str, Tensor] = {}
        for criterion in criteria:
            weights, pixels = self._pixel_weights(criterion, labels, counted)
            total, hits = upsampled_cross_entropy(
                to_pixels(seg_logits), targets, weights, self.align_corners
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
        """(B, H, W) weights for labels of that shape, and what the mean divides by."""
        if criterion.class_weight is None:
            return counted.float(), counted.sum() if criterion.avg_non_ignore else labels.numel()
        by_class = torch.as_tensor(criterion.class_weight, dtype=torch.float32)
        by_class = by_class.to(labels.device, non_blocking=True)
        return weigh_by_class(by_class, labels, self.ignore_index, criterion.avg_non_ignore)
