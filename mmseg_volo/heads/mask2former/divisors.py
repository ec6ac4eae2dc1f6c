"""What each image's losses are divided by. That depends on the other images of its step."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from mmengine.dist import all_gather_object


class Divisors(NamedTuple):
    """Of one image."""

    masks: float  # how many are matched
    classes: float  # the sum of its queries' class weights


def shared(own: Sequence[Divisors], groups: Sequence[Hashable]) -> list[Divisors]:
    """Average `masks` over all ranks' images, and `classes` over each group's. All ranks must call.

    A mean of images' losses with these divisors is the same however the images are dealt out.

    Args:
        groups: one for each of the first images. Any others only keep a rank busy.
    """
    everyone = [pair for of_rank in all_gather_object([*zip(own, groups)]) for pair in of_rank]
    masks = fmean(divisors.masks for divisors, _ in everyone)
    by_group = defaultdict(list)
    for divisors, group in everyone:
        by_group[group].append(divisors.classes)
    return [*(Divisors(masks, fmean(by_group[group])) for group in groups), *own[len(groups) :]]
