"""Mask2Former's loss: for each layer, the classes of all queries and the masks of the matched."""

import reprlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmseg_volo.heads.mask2former.divisors import Divisors
from mmseg_volo.heads.mask2former.matching import UNMATCHED, Matcher
from mmseg_volo.heads.mask2former.settings import Settings, check_count, values_of, without
from mmseg_volo.heads.mask2former.targets import Predictions, Targets, random_places
from mmseg_volo.ops.backend import at_least_float32, chunk_elements
from mmseg_volo.ops.points import read_at, smallest
from mmseg_volo_lite.errors import UserError

_NAMES = ("loss_cls", "loss_mask", "loss_dice")


def _class_weights(given: Any, classes: int) -> list[float]:
    """One for each class, then that of "no object". The stock pattern serves any number of them."""
    given = [1.0] * classes + [0.1] if given is None else given
    is_list = isinstance(given, list | tuple) and len(given) > 1
    if is_list and all(isinstance(x, int | float) and 0 <= x < torch.inf for x in given):
        if len(given) == classes + 1:
            return list(given)
        may_lack_no_object = len(given) == classes or given[-1] >= given[0]
        if len(set(given[:-1])) == 1 and not may_lack_no_object:
            return [given[0]] * classes + [given[-1]]
    raise UserError(
        f"The Mask2Former head's loss_cls.class_weight must be {classes + 1} numbers from 0 up: "
        f'one for each class, then one for "no object", such as 0.1. It is {reprlib.repr(given)}.'
    )


class MatchedLoss:
    """From the stock head's settings of these names."""

    def __init__(
        self,
        classes: int,
        loss_cls: Settings,
        loss_mask: Settings,
        loss_dice: Settings,
        train_cfg: Settings,
    ) -> None:
        entropy = dict(type="CrossEntropyLoss", reduction="mean", use_mask=False)
        rest = without("loss_cls", loss_cls, use_sigmoid=False, **entropy)
        of_class, weights = values_of("loss_cls", rest, loss_weight=1.0, class_weight=None)
        self.class_weight = _class_weights(weights, classes)

        # The stock defaults that are put first would be other losses.
        rest = without(
            "loss_mask", {"use_sigmoid": False, **loss_mask}, use_sigmoid=True, **entropy
        )
        (of_mask,) = values_of("loss_mask", rest, loss_weight=1.0)
        dice = dict(type="DiceLoss", reduction="mean", use_sigmoid=True, activate=True)
        rest = without("loss_dice", {"naive_dice": False, **loss_dice}, naive_dice=True, **dice)
        of_dice, self.dice_eps = values_of("loss_dice", rest, loss_weight=1.0, eps=1e-3)
        self.weights = of_class, of_mask, of_dice

        points = dict(num_points=12544, oversample_ratio=3.0, importance_sample_ratio=0.75)
        self.points, more, share, assigner, sampler = values_of(
            "train_cfg", train_cfg, **points, assigner={}, sampler={}
        )
        check_count("train_cfg.num_points", self.points)
        if more < 1 or share > 1:
            raise UserError(
                f"oversample_ratio={more} must be 1 or more, and importance_sample_ratio={share} "
                "from 0 to 1."
            )
        self.candidates, self.doubtful = int(self.points * more), int(self.points * share)
        values_of("sampler", without("sampler", sampler, type="MaskPseudoSampler"))
        self.match = Matcher(assigner, self.points)

    def divisors(self, classes: Sequence[int], queries: int) -> Divisors:
        """Of an image with these classes, taken by itself. One without any counts one mask."""
        matched = min(len(classes), queries)
        of_matched = sum(self.class_weight[c] for c in classes) * matched / max(len(classes), 1)
        return Divisors(max(matched, 1), of_matched + (queries - matched) * self.class_weight[-1])

    def _class_losses(self, logits: Tensor, targets: Targets, matches: Tensor) -> Tensor:
        """(layers,) sums over the queries, from (layers, queries, classes + 1)."""
        layers, queries, outcomes = logits.shape
        # One more column takes the targets that are unmatched.
        labels = matches.new_full((layers, queries + 1), outcomes - 1)
        columns = matches.T.where(matches.T != UNMATCHED, queries)
        labels.scatter_(1, columns, targets.classes.expand(layers, -1))
        weights = logits.new_tensor(self.class_weight)
        each = F.cross_entropy(
            logits.flatten(0, 1), labels[:, :-1].flatten(), weights, reduction="none"
        )
        says_nothing = targets.left_out is not None and not len(targets.classes)
        return each.view(layers, queries).sum(1) * (not says_nothing)

    @torch.no_grad()
    def _places_for(self, masks: Tensor, targets: Targets) -> Tensor:
        """(M, 1, P, 2) for (M, 1, h, w) logits: mostly those nearest zero, among random ones."""
        places = random_places(len(masks), 1, self.candidates, like=masks)
        certainty = read_at(masks, places)[:, 0].abs_()
        if (counted := targets.counted_at(places)) is not None:
            certainty.masked_fill_(counted < 0.5, torch.inf)
        chosen = smallest(certainty, self.doubtful)
        doubtful = places.gather(2, chosen[..., None].expand(-1, -1, -1, 2))
        fresh = random_places(len(masks), 1, self.points - self.doubtful, like=masks)
        return torch.cat([doubtful, fresh], 2)

    def _mask_losses(self, masks: Tensor, targets: Targets, matches: Tensor) -> Tensor:
        """(2, layers): cross-entropy and Dice, summed over (targets * layers, 1, h, w) logits."""
        at_once = max(chunk_elements(masks, on_cpu=2**20) // self.candidates // 2 * 2, 1)
        places = torch.cat([self._places_for(part, targets) for part in masks.split(at_once)])
        logits = read_at(masks, places).view(*matches.shape, -1)
        places = places.view(*matches.shape, -1, 2)
        truth = read_at(targets.masks(masks.dtype), places)[:, 0]
        if_empty, shares, count = (
            F.softplus(logits),
            logits.sigmoid(),
            logits.new_tensor(self.points),
        )
        overlaps = (shares * truth).sum(2)
        if (counted := targets.counted_at(places)) is not None:
            if_empty, shares, count = if_empty * counted, shares * counted, counted.sum(2)
        entropy = (if_empty - logits * truth).sum(2) / count.clamp_min(1)
        dice = 1 - (2 * overlaps + self.dice_eps) / (shares.sum(2) + truth.sum(2) + self.dice_eps)
        return (torch.stack([entropy, dice]) * (matches != UNMATCHED)).sum(1)

    def _of_image(
        self, predictions: Predictions, image: int, targets: Targets, matches: Tensor
    ) -> Tensor:
        """(3, layers), in the order of `_NAMES`."""
        logits = at_least_float32(predictions.classes[image])
        layers, queries, _ = logits.shape
        picks = matches.clamp_min(0) + queries * torch.arange(layers, device=matches.device)
        if len(matches):
            masks = predictions.masks_of(image, picks.flatten()).to(logits.dtype)
            of_masks = self._mask_losses(
                masks.movedim(2, 0)[:, None].contiguous(), targets, matches
            )
        else:  # with several ranks, each weight needs a gradient
            any_mask = predictions.masks_of(image, picks.new_zeros(1))
            of_masks = (0 * any_mask.to(logits.dtype)).sum().expand(2, layers)
        return torch.cat([self._class_losses(logits, targets, matches)[None], of_masks])

    def __call__(
        self, predictions: Predictions, targets: Sequence[Targets], divisors: Sequence[Divisors]
    ) -> dict[str, Tensor]:
        """The last layer's three losses by name, and the others' as `d0.loss_cls` and so on."""
        with torch.autocast(predictions.classes.device.type, enabled=False):
            matches = self.match(predictions, targets)
            numbered = enumerate(zip(targets, matches))
            sums = torch.stack([self._of_image(predictions, i, *own) for i, own in numbered])
        by = sums.new_tensor([(own.classes, own.masks, own.masks) for own in divisors])
        factors = sums.new_tensor(self.weights) / (by + torch.finfo(torch.float32).eps)
        *earlier, last = (sums * factors[..., None]).mean(0).unbind(1)
        losses = dict(zip(_NAMES, last))
        for layer, values in enumerate(earlier):
            losses |= {f"d{layer}.{name}": value for name, value in zip(_NAMES, values)}
        return losses
