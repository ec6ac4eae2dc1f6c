"""Continuing a run from its newest whole checkpoint."""

import difflib
from pathlib import Path
from typing import Any

from mmseg_volo.engine.checkpoints import FORMAT_VERSION
from mmseg_volo.engine.optim import WarmupPolyLR
from mmseg_volo.engine.progress import say, warn
from mmseg_volo.engine.step import unwrapped
from mmseg_volo.errors import UserError, listing
from mmseg_volo.weights import load_weights, read_checkpoint, tensors_of
from mmseg_volo.work_dir import checkpoints_in


def newest_whole(folder: Path) -> tuple[str, dict] | None:
    saved = checkpoints_in(folder)
    for path in reversed(saved.values()):
        try:
            return str(path), read_checkpoint(path)
        except UserError as fault:
            if path == saved[min(saved)]:
                raise UserError(f"No checkpoint in {folder} can be resumed. {fault}") from fault
            warn(f"{fault} Resuming from the checkpoint before it.")
    return None


def _check_same_run(runner: Any, source: str, checkpoint: dict) -> None:
    meta = checkpoint.get("meta", {})
    if "loop" not in checkpoint:
        raise UserError(
            f"{source} was not saved by `mmseg-volo train`, so it cannot be resumed. To start from "
            "its weights, use load_from in a new work dir."
        )
    if meta["format_version"] > FORMAT_VERSION:
        raise UserError(f"{source} was saved by a newer mmseg_volo. Upgrade to resume it.")
    stored, own = meta["dataset_meta"], runner.train_dataloader.dataset.metainfo
    for name, then, now in (
        ("classes", list(stored["classes"]), list(own["classes"])),
        ("image scaling", stored.get("image_format"), own.get("image_format")),
        ("randomness.seed", meta["seed"], runner.cfg.get("randomness", {}).get("seed")),
    ):
        if now is not None and then != now:
            raise UserError(
                f"{source} has {name} {then}, but this run has {now}. Resume with the same "
                "settings, or start another run with --cfg-options load_from=CHECKPOINT."
            )
    if meta["iter"] > runner.max_iters:
        raise UserError(
            f"{source} is past this run's {runner.max_iters} iterations. Repeat the first --iters."
        )
    lines = difflib.ndiff(meta.get("cfg", "").splitlines(), runner.cfg.pretty_text.splitlines())
    harmless = ("num_workers", "work_dir", "randomness")
    changed = [
        " ".join(x.split()) for x in lines if x[0] in "+-" and not any(w in x for w in harmless)
    ]
    if changed and "cfg" in meta:
        warn("The config has changed since the checkpoint:\n  " + listing(changed, 12, "\n  "))


def resume_from(runner: Any, source: str, checkpoint: dict) -> None:
    _check_same_run(runner, source, checkpoint)
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)
    try:
        load_weights(unwrapped(runner.model), tensors_of(checkpoint, source), source)
    except UserError as misfit:
        advice = "To resume, repeat the first command's flags, such as --from-scratch."
        raise UserError(f"{misfit}\n  {advice}") from misfit
    schedulers = runner.param_schedulers or []
    configured = [dict(group) for group in runner.optim_wrapper.param_groups]
    try:
        runner.optim_wrapper.load_state_dict(checkpoint["optimizer"])
        states = list(zip(schedulers, checkpoint["param_schedulers"], strict=True))
    except ValueError as error:
        raise UserError(
            f"{source} was trained with another optimiser or schedule: {error}."
        ) from error
    # Stock schedulers work from the last rate. Ours needs none, so the config's settings hold.
    if all(isinstance(scheduler, WarmupPolyLR) for scheduler in schedulers):
        for group, settings in zip(runner.optim_wrapper.param_groups, configured):
            group.update(settings)
    for scheduler, state in states:
        scheduler.load_state_dict(state)
    runner.set_randomness(
        **{**runner.cfg.get("randomness", {}), "seed": checkpoint["meta"]["seed"]}
    )
    runner.train_loop._iter = checkpoint["meta"]["iter"]
    runner.train_loop.resumed = checkpoint["loop"]
    say(f"Resuming from {source}.")
