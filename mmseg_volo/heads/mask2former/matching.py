"""Which query answers for which class, in each layer's prediction."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from mmseg_volo.heads.mask2former.settings import Settings, kind_of, values_of, without
from mmseg_volo.heads.mask2former.targets import Predictions, Targets, random_places
from mmseg_volo.ops.backend import at_least_float32, chunk_elements
from mmseg_volo.ops.points import read_at, read_pixels_at
from mmseg_volo_lite.errors import UserError

UNMATCHED = -1
_SURELY_OUTSIDE = -30.0  # a logit whose sigmoid is as good as zero, but has a logarithm


class Matcher:
    """MMDetection's `HungarianAssigner`, from its settings, comparing masks at random `points`."""

    def __init__(self, assigner: Settings, points: int) -> None:
        settings = without("assigner", assigner, type="HungarianAssigner")
        (costs,) = values_of("assigner", settings, match_costs=[])
        costs = [costs] if isinstance(costs, Mapping) else costs
        self.points = points
        self.class_weight = self.mask_weight = self.dice_weight = self.dice_eps = 0.0
        if len({*map(kind_of, costs)}) < max(len(costs), 1):
            raise UserError("The Mask2Former head's match_costs must be one or more, each once.")
        for cost in costs:
            self._add(kind_of(cost), cost)

    def _add(self, kind: str, cost: Settings) -> None:
        if kind == "ClassificationCost":
            (self.class_weight,) = values_of(kind, without(kind, cost, type=kind), weight=1.0)
        elif kind == "CrossEntropyLossCost":
            rest = without(kind, cost, type=kind, use_sigmoid=True)
            (self.mask_weight,) = values_of(kind, rest, weight=1.0)
        elif kind == "DiceCost":
            given = {"pred_act": False, **cost}  # the stock default
            rest = without(kind, given, type=kind, pred_act=True, naive_dice=True)
            self.dice_weight, self.dice_eps = values_of(kind, rest, weight=1.0, eps=1e-3)
        else:
            raise UserError(
                f"The Mask2Former head's match_costs take no {kind}. Use ClassificationCost, "
                "CrossEntropyLossCost and DiceCost."
            )

    def _mask_costs(self, logits: Tensor, truth: Tensor, counted: Tensor | None) -> Tensor:
        """(layers, P, queries) and (layers, targets, P) to (layers, targets, queries)."""
        counted = torch.ones_like(truth[:, :1]) if counted is None else counted
        both = torch.cat([counted, truth], 1)
        # Cross-entropy is softplus(x) - x * t, so no term has all three axes. And softplus(x) is
        # x - log(sigmoid(x)), which a CPU takes eight times as fast.
        entropy = -(truth @ logits)
        logits = logits.clamp_min_(_SURELY_OUTSIDE)
        entropy += counted @ logits
        shares = logits.sigmoid_()
        sums = both @ shares
        entropy -= counted @ shares.log_()
        entropy /= counted.sum(2, True).clamp_min(1)
        areas, overlaps = sums[:, :1] + truth.sum(2, True), sums[:, 1:]
        dice = 1 - (2 * overlaps + self.dice_eps) / (areas + self.dice_eps)
        return self.mask_weight * entropy + self.dice_weight * dice

    def _costs(self, predictions: Predictions, image: int, targets: Targets) -> Tensor:
        """(layers, targets, queries)."""
        classes = at_least_float32(predictions.classes[image])
        layers, queries, _ = classes.shape
        costs = -self.class_weight * classes.softmax(2).mT[:, targets.classes]
        if not len(targets.classes):
            return costs
        places = random_places(layers, 1, self.points, like=classes)
        all_places = places.view(1, layers, -1, 2).expand(len(targets.classes), -1, -1, -1)
        truth = read_at(targets.masks(classes.dtype), all_places)[:, 0].transpose(0, 1)
        counted = targets.counted_at(places)
        at_once = max(chunk_elements(classes, on_cpu=2**21) // (queries * self.points), 1)
        picks = torch.arange(layers * queries, device=classes.device).view(layers, queries)
        for first in range(0, layers, at_once):
            run = slice(first, first + at_once)
            masks = predictions.masks_of(image, picks[run].flatten()).to(classes.dtype)
            by_layer = masks.unflatten(2, (-1, queries)).movedim(2, 0)
            logits = read_pixels_at(by_layer, places[run, 0])
            costs[run] += self._mask_costs(
                logits, truth[run], None if counted is None else counted[run]
            )
        return costs

    @torch.no_grad()
    def __call__(self, predictions: Predictions, targets: Sequence[Targets]) -> Sequence[Tensor]:
        """For each image, its targets' queries: (targets, layers). A surplus is `UNMATCHED`."""
        counts = [len(own.classes) for own in targets]
        on_device = torch.cat([self._costs(predictions, *own) for own in enumerate(targets)], 1)
        # A NaN comes back in the loss, where the training loop deals with it.
        costs = on_device.nan_to_num(0, 0, 0).numpy(force=True)
        matches = np.full((sum(counts), len(costs)), UNMATCHED)
        for end, count in zip(np.cumsum(counts), counts):
            for layer, table in enumerate(costs[:, end - count : end]):
                own, queries = linear_sum_assignment(table)
                matches[end - count + own, layer] = queries
        return torch.from_numpy(matches).to(on_device.device).split(counts)
