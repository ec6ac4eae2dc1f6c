"""Reading batches ahead in workers, with the settings of a stock DataLoader."""

import signal
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from mmseg_volo.engine.batches import seed_everything
from mmseg_volo.engine.parcels import sendable
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.parallel import cores


class Draw(NamedTuple):
    """One sample to read."""

    number: int  # in the data set
    seed: tuple[int, ...] = ()  # of its augmentation


class Batches(Dataset):
    """The item for some draws is their batch.

    Faults are returned, not raised, or the loader would wrap them in a worker's traceback.
    """

    def __init__(self, loader: DataLoader) -> None:
        self.source, self.collate = loader.dataset, loader.collate_fn

    def __getitem__(self, draws: Sequence[Draw]) -> Any:
        samples = []
        for number, seed in draws:
            if seed:
                seed_everything(*seed)
            try:
                samples.append(self.source[number])
            except UserError as fault:
                return UserError(str(fault))
        return sendable(self.collate(samples))


def _start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    # Terminals and schedulers signal every process, but the parent needs its last batch.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    if own_start:
        own_start(worker)


def _as_it_is(item: object) -> object:
    return item


def loader_settings(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """A dataloader's config, as `Runner.build_dataloader` is to take it."""
    settings = dict(cfg, num_workers=min(cfg.get("num_workers", 0), cores()))
    settings.setdefault("pin_memory", torch.cuda.is_available())
    if not settings["num_workers"]:
        for key in "persistent_workers", "prefetch_factor":  # PyTorch would refuse them
            settings.pop(key, None)
    if settings.get("in_order") is False:
        raise UserError("A dataloader's in_order=False would make the run depend on its timing.")
    return settings


def read_ahead(loader: DataLoader, draws: Iterable[Sequence[Draw]]) -> Generator[Any, None, None]:
    """The batch of each list of draws, read and collated as `loader` would do it."""
    batches: Any = iter(
        DataLoader(
            Batches(loader),
            batch_size=None,
            sampler=draws,
            collate_fn=_as_it_is,
            num_workers=loader.num_workers,
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory and torch.cuda.is_available(),
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
        )
    )
    try:
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch
    finally:
        if loader.num_workers:
            batches._shutdown_workers()  # they ignore the SIGTERM that would end them at exit
