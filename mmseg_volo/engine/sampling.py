"""The training loader, and the samples that it gives at each step."""

import math
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader

from mmseg_volo.data.building import build_dataset
from mmseg_volo.engine.batches import BatchPlan, ShuffledStream, seed_everything
from mmseg_volo.engine.loading import Draw, loader_settings
from mmseg_volo.engine.scoring_loop import ignored_labels
from mmseg_volo.engine.step import unwrapped
from mmseg_volo_lite.errors import UserError


def build_train_loader(
    runner: Any, cfg: dict, batch_size: int, seed: int, by_epoch: bool
) -> DataLoader:
    """A stock loader, for hooks to look at, and for its sampler and settings.

    Args:
        cfg: the config's `train_dataloader`.
        batch_size: samples per iteration, over all ranks.
    """
    head = getattr(unwrapped(runner.model), "decode_head", None)
    ignore_index = getattr(head, "ignore_index", 255)
    dataset = build_dataset(cfg["dataset"], ignored_labels(runner), ignore_index)
    settings = loader_settings(cfg) | dict(dataset=dataset)
    settings["batch_size"] = math.ceil(batch_size / runner.world_size)
    has_own_order = any(map(cfg.get, ("sampler", "batch_sampler", "num_batch_per_epoch")))
    if not (has_own_order or by_epoch):
        settings["sampler"] = ShuffledStream(dataset, seed)
    elif batch_size % runner.world_size:
        raise UserError(
            f"train_cfg.batch_size={batch_size} must be a multiple of the {runner.world_size} "
            "ranks, since a sampler gives each as many samples."
        )
    settings["sampler"] = settings.get("sampler") or dict(type="DefaultSampler", shuffle=True)
    if by_epoch and "InfiniteSampler" in str(cfg.get("sampler")):
        raise UserError(
            "An epoch of train_dataloader's InfiniteSampler never ends. Use DefaultSampler."
        )
    loader = runner.build_dataloader(settings, seed=seed)
    if not len(loader) and has_own_order:
        raise UserError("train_dataloader has fewer samples than a batch, and drop_last=True.")
    return loader


def _one_epoch(loop: Any, epoch: int) -> Iterator[list[int]]:
    # A sampler that shuffles with the global generators must repeat its order after a resume.
    seed_everything(loop.runner.seed, 4, epoch)
    yield from loop.dataloader.batch_sampler


def _all_epochs(loop: Any) -> Iterator[list[int]]:
    loader = loop.dataloader
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    for epoch in count():
        if hasattr(sampler, "set_epoch"):  # in a run by epochs, a stock hook calls it
            sampler.set_epoch(epoch)
        yield from _one_epoch(loop, epoch)


def draws_of(loop: Any, plan: BatchPlan, steps: range) -> Iterator[list[Draw]]:
    """This rank's samples for each step. Their randomness depends on seed and position alone."""
    rank, sampler = loop.runner.rank, loop.dataloader.sampler
    if isinstance(sampler, ShuffledStream):
        for step in steps:
            positions = [step * plan.total + place for place in plan.places(rank)]
            yield [Draw(sampler[position], (loop.seed, 1, position)) for position in positions]
        return
    if loop.by_epoch:
        epoch, taken = divmod(steps.start, len(loop.dataloader))
        batches = islice(_one_epoch(loop, epoch), taken, None)
    else:
        batches = islice(_all_epochs(loop), steps.start, None)
    for step, numbers in zip(steps, batches):
        yield [Draw(n, (loop.seed, 3, step, rank, place)) for place, n in enumerate(numbers)]
