"""Which samples each rank takes at each step: a function of the seed and the position alone."""

import random
import signal
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS
from mmseg.datasets import BaseSegDataset
from torch.utils.data import DataLoader, Dataset

from mmseg_volo.data.datasets import SegFolders, check_not_binary, use_our_steps
from mmseg_volo.data.scheme import Scheme
from mmseg_volo.errors import UserError, blaming_config, listing
from mmseg_volo.parallel import cores

_LOADER_KEYS = {
    "dataset",
    "batch_size",
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
    "sampler",
    "drop_last",
}


@dataclass(frozen=True)
class BatchPlan:
    """One step's `total` samples, dealt over `ranks` devices that take `most` at a time."""

    total: int
    ranks: int
    most: int

    @property
    def passes(self) -> int:
        return -(-self.total // (self.ranks * self.most))

    def shares(self, rank: int) -> list[range]:
        """For each pass, this rank's places in the batch. They can be uneven, or empty."""
        slots = self.passes * self.ranks
        edges = [-(-slot * self.total // slots) for slot in range(slots + 1)]
        return [range(edges[slot], edges[slot + 1]) for slot in range(rank, slots, self.ranks)]

    def weights(self, rank: int) -> list[float]:
        """Each pass's factor, such that averaging over ranks gives the whole batch's mean."""
        return [len(share) * self.ranks / self.total for share in self.shares(rank)]


def seed_everything(*key: int, gpus: bool = False) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(np.random.SeedSequence(key).generate_state(4))
    torch.default_generator.manual_seed(seed)
    if gpus:
        torch.cuda.manual_seed(seed)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(length)


class Batches(Dataset):
    """Item `(seed, positions)` is those samples of the run's endless shuffled stream.

    Faults are returned, not raised, or the loader would wrap them in a worker's traceback.
    """

    def __init__(self, source: Any) -> None:
        self.source = source

    @property
    def metainfo(self) -> dict:
        return self.source.metainfo

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, key: tuple[int, Sequence[int]]) -> dict | UserError:
        seed, positions = key
        samples = []
        for position in positions:
            epoch, place = divmod(position, len(self))
            seed_everything(seed, 1, position)
            try:
                samples.append(self.source[int(_order(seed, epoch, len(self))[place])])
            except UserError as fault:
                return UserError(str(fault))
        return {name: [sample[name] for sample in samples] for name in samples[0]}


class Images(Batches):
    """Item `i` is image `i`."""

    def __getitem__(self, index: Any) -> dict | UserError:
        try:
            return self.source[index]
        except UserError as fault:
            return UserError(str(fault))


def batch_keys(plan: BatchPlan, rank: int, seed: int, steps: range) -> Iterator[tuple[int, list]]:
    for step in steps:
        for share in plan.shares(rank):
            # A rank with nothing to do still joins the others' collectives, at weight zero.
            yield seed, [step * plan.total + place for place in share or [0]]


def _check_loader(cfg: Mapping) -> None:
    """Our loops order the samples themselves, so they must not seem to obey other settings."""
    if unknown := cfg.keys() - _LOADER_KEYS:
        raise UserError(
            f"A dataloader has {listing(sorted(unknown))}, but takes only "
            f"{', '.join(sorted(_LOADER_KEYS))}."
        )
    if (sampler := (cfg.get("sampler") or {}).get("type")) not in (
        None,
        "InfiniteSampler",
        "DefaultSampler",
    ):
        raise UserError(f"The sampler {sampler} is not supported: each epoch is one shuffle.")


def build_dataset(loader_cfg: Mapping) -> Any:
    """Stock data sets get our readers too, where their labels are plain class numbers."""
    _check_loader(loader_cfg)
    cfg = loader_cfg["dataset"]
    with blaming_config("the config's data set"):
        dataset = inner = DATASETS.build(cfg)
    if not len(dataset):
        raise UserError(
            f"The data set in {cfg.get('data_root')} is empty. Check its folders and suffixes."
        )
    while isinstance(getattr(inner, "dataset", None), BaseDataset):
        inner = inner.dataset
    if isinstance(inner, BaseSegDataset) and not inner.label_map and inner.ignore_index == 255:
        scheme = Scheme.from_meta(inner.metainfo)
        if not isinstance(inner, SegFolders):
            use_our_steps(inner.pipeline, scheme)
        check_not_binary(inner, scheme)
    return dataset


def _leave_signals_to_the_parent(worker: int) -> None:
    """Terminals and schedulers signal every process, but the parent needs its last batch."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)


def _as_it_is(item: object) -> object:
    return item


def load(
    dataset: Batches, keys: Any, cfg: Mapping, device: torch.device
) -> Generator[dict, None, None]:
    """The items for these keys, read ahead by the workers that the loader's `cfg` asks for."""
    workers = min(cfg.get("num_workers", 0), cores())
    items: Any = iter(
        DataLoader(
            dataset,
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            collate_fn=_as_it_is,
            worker_init_fn=_leave_signals_to_the_parent,
            prefetch_factor=cfg.get("prefetch_factor") if workers else None,
            pin_memory=device.type == "cuda",
        )
    )
    try:
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item
    finally:
        if workers:
            items._shutdown_workers()  # they ignore the SIGTERM that would end them at exit
