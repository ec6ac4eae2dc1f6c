"""Continuing a run from its newest whole checkpoint."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmseg_volo.engine.checkpoints import FORMAT_VERSION
from mmseg_volo.engine.optim import WarmupPolyLR
from mmseg_volo.engine.progress import say, warn
from mmseg_volo.engine.step import unwrapped
from mmseg_volo.recipes.reading import as_draft
from mmseg_volo.weights import load_weights, read_checkpoint, tensors_of
from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.images.reading import ImageFormat
from mmseg_volo_lite.work_dir import checkpoints_in


def newest_whole(folder: Path) -> tuple[str, dict] | None:
    """The path and content of the last checkpoint that can be read; None if there are none."""
    saved = checkpoints_in(folder)
    for path in reversed(saved.values()):
        try:
            return str(path), read_checkpoint(path)
        except UserError as fault:
            if path == saved[min(saved)]:
                raise UserError(f"No checkpoint in {folder} can be resumed. {fault}") from fault
            warn(f"{fault} Resuming from the checkpoint before it.")
    return None


def check_resumable(source: str, checkpoint: dict, seed: int | None) -> None:
    """What can be told before the run is built. `seed` is the config's."""
    if "loop" not in checkpoint:
        raise UserError(
            f"{source} was not saved by `mmseg-volo train`, so it cannot be resumed. To start from "
            "its weights, use load_from without resume, in a new work dir."
        )
    if checkpoint["meta"]["format_version"] > FORMAT_VERSION:
        raise UserError(f"{source} was saved by a newer mmseg_volo. Upgrade to resume it.")
    if "optimizer" not in checkpoint:
        raise UserError(f"{source} was saved with save_optimizer=False, so it cannot be resumed.")
    _check_same(source, "randomness.seed", checkpoint["meta"]["seed"], seed)


def _check_same(source: str, name: str, then: object, now: object) -> None:
    if now is not None and then != now:
        raise UserError(
            f"{source} has {name} {then}, but this run has {now}. Resume with the same "
            "settings, or start another run with --cfg-options load_from=CHECKPOINT."
        )


def _check_same_run(runner: Any, source: str, meta: dict) -> None:
    stored, own = meta["dataset_meta"], runner.train_dataloader.dataset.metainfo
    _check_same(source, "classes", list(stored["classes"]), list(own["classes"]))
    formats = (ImageFormat.of(data.get("image_format")) for data in (stored, own))
    _check_same(source, "image scaling", *((str(x), x.mean, x.std) for x in formats))
    loop = runner.train_loop
    if loop.by_epoch and meta["iter"] // loop.iteration_of(1) != meta["epoch"]:
        raise UserError(
            f"{source} has finished {meta['epoch']} epochs in {meta['iter']} iterations, but an "
            f"epoch now has {loop.iteration_of(1)}. Resume with the same batch_size, ranks and "
            "data, or start another run with --cfg-options load_from=CHECKPOINT."
        )
    if meta["iter"] > runner.max_iters:
        raise UserError(
            f"{source} is past this run's {runner.max_iters} iterations. Repeat the first --iters."
        )


def _settings(value: Any, key: str = "") -> dict[str, Any]:
    """A config's values by their dotted keys."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {key: value}
    inner = (_settings(item, f"{key}.{name}".lstrip(".")) for name, item in value.items())
    return {name: item for settings in inner for name, item in settings.items()}


def _changes(runner: Any, meta: dict) -> list[str]:
    """How the config differs from the checkpoint's, where that bears on the result."""
    if "cfg" not in meta:
        return []
    texts = meta["cfg"], runner.cfg.pretty_text
    then, now = (_settings(as_draft(Config.fromstring(x, ".py")).cfg.to_dict()) for x in texts)
    harmless = ("workers", "cache_mb", "work_dir", "randomness")
    return [
        f"{key}: {then.get(key)!r} is now {now.get(key)!r}"
        for key in then | now
        if then.get(key) != now.get(key) and not any(word in key for word in harmless)
    ]


def _resume_schedulers(
    runner: Any, checkpoint: dict, configured: list[dict], changed: bool
) -> None:
    """`configured` are the optimiser's groups as this run's config starts them."""
    schedulers, states = runner.param_schedulers or [], checkpoint.get("param_schedulers", [])
    # Stock schedulers work from the last rate, and their state holds their old settings too.
    needs_no_rate = all(isinstance(scheduler, WarmupPolyLR) for scheduler in schedulers)
    is_replayed = len(states) != len(schedulers) or (changed and not needs_no_rate)
    if is_replayed and any(getattr(s, "need_val_args", False) for s in schedulers):
        raise UserError("A param_scheduler that follows the scores cannot change on a resume.")
    if needs_no_rate or is_replayed:
        for group, settings in zip(runner.optim_wrapper.param_groups, configured):
            group.update(settings)
    if not is_replayed:
        for scheduler, state in zip(schedulers, states):
            scheduler.load_state_dict(state)
        return
    loop = runner.train_loop
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimiser has not stepped in between
        for done in range(1, loop.iter + 1):
            ends_epoch = loop.by_epoch and done % loop.iteration_of(1) == 0
            for scheduler in sorted(schedulers, key=lambda s: s.by_epoch):
                if ends_epoch or not scheduler.by_epoch:
                    scheduler.step()


def resume_from(runner: Any, source: str, checkpoint: dict) -> None:
    """Restore the weights, optimiser, schedule and loop from the content of the file `source`."""
    meta, loop = checkpoint["meta"], runner.train_loop
    _check_same_run(runner, source, meta)
    if changes := _changes(runner, meta):
        warn("The config has changed since the checkpoint:\n  " + listing(changes, 12, "\n  "))
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)
    try:
        load_weights(unwrapped(runner.model), tensors_of(checkpoint, source), source)
    except UserError as misfit:
        advice = "To resume, repeat the first command's flags, such as --from-scratch."
        raise UserError(f"{misfit}\n  {advice}") from misfit
    configured = [dict(group) for group in runner.optim_wrapper.param_groups]
    try:
        if any(change.startswith("optim_wrapper.optimizer.type") for change in changes):
            raise ValueError("optim_wrapper.optimizer.type differs")
        runner.optim_wrapper.load_state_dict(checkpoint["optimizer"])
    except ValueError as error:
        raise UserError(f"{source} was trained with another optimiser: {error}.") from error
    loop._iter, loop.resumed = meta["iter"], checkpoint["loop"]
    loop._epoch = loop.iter // loop.iteration_of(1) if loop.by_epoch else 0
    of_schedule = ("param_scheduler", "optim_wrapper", "train_cfg.max_", "auto_scale_lr")
    changed = any(change.startswith(of_schedule) for change in changes)
    _resume_schedulers(runner, checkpoint, configured, changed)
    notes = checkpoint["message_hub"]["runtime_info"]
    runner.message_hub.update_info_dict(notes | runner.message_hub.runtime_info)
    say(f"Resuming from {source}.")
