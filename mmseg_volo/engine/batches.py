"""Which samples each rank takes at each step, and with which random numbers."""

import random
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np
import torch
from torch.utils.data import Sampler


@dataclass(frozen=True)
class BatchPlan:
    """One step's `total` samples, dealt over `ranks` devices that take `most` at a time."""

    total: int
    ranks: int
    most: int

    @property
    def passes(self) -> int:
        """How many forward and backward passes one step takes."""
        return -(-self.total // (self.ranks * self.most))

    @property
    def is_even(self) -> bool:
        """Whether every rank has a sample in every pass."""
        return self.total >= self.passes * self.ranks

    def shares(self, rank: int) -> list[range]:
        """For each of this rank's passes, its places in the batch. They can be uneven."""
        slots = self.passes * self.ranks
        edges = [-(-slot * self.total // slots) for slot in range(slots + 1)]
        shares = (range(edges[slot], edges[slot + 1]) for slot in range(rank, slots, self.ranks))
        return [share for share in shares if share]

    def counted_places(self, rank: int) -> list[int]:
        """The places in the batch of all this rank's passes."""
        return [place for share in self.shares(rank) for place in share]

    def places(self, rank: int) -> list[int]:
        """A rank with nothing to do still joins the others' collectives, at weight zero."""
        return self.counted_places(rank) or [0]

    def parts(self, rank: int, size: int) -> list[tuple[slice, float]]:
        """For each pass, its part of the rank's `size` samples and the factor of its loss.

        With these factors, averaging over the ranks gives the whole batch's mean. An epoch's last
        batch can be smaller than the others.
        """
        if not (shares := self.shares(rank)):
            return [(slice(size), 0.0)]
        ends = np.cumsum([0, *map(len, shares)]).tolist()
        weight = ends[-1] * self.ranks / self.total
        ends = [*(end for end in ends[:-1] if end < size), size]
        return [(slice(a, b), (b - a) * weight / size) for a, b in zip(ends, ends[1:])]  # noqa: RUF007


def seed_everything(*key: int, gpus: bool = False) -> None:
    """Seed Python, NumPy and PyTorch. Keys that differ anywhere give unrelated streams."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(np.random.SeedSequence(key).generate_state(4))
    torch.default_generator.manual_seed(seed)
    if gpus:
        torch.cuda.manual_seed(seed)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(length)


class ShuffledStream(Sampler):
    """The order of a run whose config names no sampler: one shuffle after another, for ever.

    Any position can be looked up, so the batches do not depend on the number of ranks, and a
    resumed run skips ahead at no cost.
    """

    def __init__(self, dataset: Sized, seed: int) -> None:
        self.length, self.seed = len(dataset), seed

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: int) -> int:
        epoch, place = divmod(position, self.length)
        return int(_order(self.seed, epoch, self.length)[place])

    def __iter__(self) -> Iterator[int]:
        return map(self.__getitem__, count())
