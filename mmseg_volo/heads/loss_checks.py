"""Loss settings that cannot work under a segmentation head, refused when the head is built."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mmseg.models import losses
from mmseg.models.losses.kldiv_loss import KLDivLoss
from mmseg.models.losses.utils import get_class_weight

from mmseg_volo.heads.dice import CrossEntropyDiceLoss
from mmseg_volo.heads.stock_losses import is_lovasz_hinge, losses_of
from mmseg_volo_lite.errors import UserError

_NOT_FOR_LABELS = {
    losses.BoundaryLoss: "boundary maps, under PIDHead",
    losses.SiLogLoss: "depth maps",
    KLDivLoss: "another model's logits",
}
_FOR_LABELS = (
    CrossEntropyDiceLoss,
    losses.CrossEntropyLoss,
    losses.DiceLoss,
    losses.FocalLoss,
    losses.HuasdorffDisstanceLoss,
    losses.LovaszLoss,
    losses.OhemCrossEntropy,
    losses.TverskyLoss,
)


def _class_weight_faults(loss: Any, channels: int) -> Iterator[str]:
    given = get_class_weight(getattr(loss, "class_weight", None))
    if given is None:
        return
    weights, classes = np.asarray(given), max(channels, 2)
    is_sigmoid = getattr(loss, "use_sigmoid", False)  # then a single value serves all channels
    if weights.ndim != 1 or weights.dtype.kind not in "iuf":
        yield f"class_weight={given!r} must be a list of numbers, one for each class."
    elif not (np.isfinite(weights) & (weights >= 0)).all():
        yield f"class_weight={given!r} must be finite, and not below 0."
    elif len(weights) != classes and not (is_sigmoid and len(weights) == 1):
        yield (
            f"class_weight has {len(weights)} values, but the head has {classes} classes. "
            "Give one weight for each."
        )


def _faults(loss: Any, channels: int) -> Iterator[str]:
    for kind, purpose in _NOT_FOR_LABELS.items():
        if type(loss).forward is kind.forward:
            yield f"it is for {purpose}. Use a loss for class labels, such as CrossEntropyLoss."
    # A loss with a `forward` of its own gives its settings their meaning.
    if not any(type(loss).forward is kind.forward for kind in _FOR_LABELS):
        return
    if getattr(loss, "reduction", "mean") not in ("mean", "sum", "none"):
        yield f"reduction={loss.reduction!r} must be 'mean', 'sum' or 'none'."
    yield from _class_weight_faults(loss, channels)
    if isinstance(loss, losses.CrossEntropyLoss) and loss.use_mask:
        yield "use_mask=True is for the masks of detected objects. Remove it."
    alpha = loss.alpha if isinstance(loss, losses.FocalLoss) else None
    if isinstance(alpha, list) and len(alpha) not in (1, channels):
        yield f"alpha has {len(alpha)} values. Give one, or one for each of {channels} channels."
    if isinstance(loss, losses.LovaszLoss):
        if is_lovasz_hinge(loss) and channels > 1:
            yield "loss_type='binary' needs out_channels=1. Set that, or use 'multi_class'."
        if is_lovasz_hinge(loss) and loss.class_weight is not None:
            yield "loss_type='binary' takes no class_weight. Remove it, or use 'multi_class'."
        classes = range(max(channels, 2))
        if isinstance(loss.classes, list) and not all(c in classes for c in loss.classes):
            yield f"classes={loss.classes} must be from 0 to {classes[-1]}."


def check_losses(head: Any) -> None:
    """Raise for the first setting in the head's `loss_decode` that could not be obeyed."""
    for loss in losses_of(head):
        if fault := next(_faults(loss, head.out_channels), None):
            raise UserError(f"{type(head).__name__} cannot use {type(loss).__name__}: {fault}")
