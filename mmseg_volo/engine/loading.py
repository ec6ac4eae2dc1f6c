"""Reading batches ahead in workers, with the settings of a stock DataLoader."""

import os
import pickle
import shutil
import signal
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from mmengine.structures import BaseDataElement
from torch.utils.data import DataLoader, Dataset, get_worker_info

from mmseg_volo.engine.batches import seed_everything
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.parallel import cores

_SHARED_MEMORY = "/dev/shm"


class Draw(NamedTuple):
    """One sample to read."""

    number: int  # in the data set
    seed: tuple[int, ...] = ()  # of its augmentation


def _tensor_bytes(content: Any) -> int:
    if isinstance(content, Mapping | BaseDataElement):
        content = list(content.values())
    if isinstance(content, list | tuple):
        return sum(map(_tensor_bytes, content))
    return content.nbytes if isinstance(content, torch.Tensor) else 0


class _ByValue:
    """Arrives as its content, having gone through the worker's pipe and not shared memory."""

    def __init__(self, content: Any) -> None:
        self.pickled = pickle.dumps(content)

    def __reduce__(self) -> tuple:
        return pickle.loads, (self.pickled,)


def _sendable(batch: Any) -> Any:
    """A batch that does not fit in shared memory is dropped, and its reader waits for ever."""
    if not (worker := get_worker_info()) or not os.path.isdir(_SHARED_MEMORY):
        return batch
    # All workers on this machine may be asking at once. Docker gives 64 MB by default.
    senders = worker.num_workers * max(torch.cuda.device_count(), 2)
    fits = 2 * senders * _tensor_bytes(batch) < shutil.disk_usage(_SHARED_MEMORY).free
    return batch if fits else _ByValue(batch)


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
        return _sendable(self.collate(samples))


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
