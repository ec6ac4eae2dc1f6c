"""A run's length and batch."""

from collections.abc import Callable

from mmseg_volo.recipes.draft import ABSENT, Draft, entries
from mmseg_volo_lite.errors import UserError

ITERS = "--iters"
_SCHEDULER_STEPS = ("begin", "end", "warmup", "T_max", "step_size", "total_steps")


def rescale(draft: Draft, iters: int, is_fixed: Callable[[str], bool] = lambda key: False) -> None:
    """Make the run `iters` steps long, with all unfixed counts of steps in proportion."""
    schedulers = entries(draft.cfg, "param_scheduler")
    by_epoch = any(draft.get(f"{key}.convert_to_iter_based") for key in schedulers)
    if iters < 1:
        raise UserError(f"--iters {iters} must be 1 or more.")
    if by_epoch or not draft.get("train_cfg.max_iters"):
        raise UserError(
            "--iters cannot rescale a schedule that counts epochs. Set train_cfg.max_epochs and "
            "param_scheduler with --cfg-options."
        )
    # Always from the schedule as first written: rounding loses the proportions of a short one.
    earlier = [entry for entry in draft.adjustments if entry["by"] == ITERS]
    lengths = [entry["was"] for entry in earlier if entry["key"] == "train_cfg.max_iters"]
    edited = draft.undo(ITERS)
    factor = iters / (lengths[0] if lengths else draft.cfg.train_cfg.max_iters)

    def scale(key: str, least: int = 1) -> None:
        if (steps := draft.get(key) or 0) > 0 and key not in edited and not is_fixed(key):
            draft.set(key, max(round(steps * factor), min(least, steps)), ITERS)

    draft.set("train_cfg.max_iters", iters, ITERS)
    scale("train_cfg.val_begin")
    # A trial run should not spend its time validating and saving.
    scale("train_cfg.val_interval", least=10)
    scale("default_hooks.checkpoint.interval", least=5)
    scale("default_hooks.checkpoint.save_begin")
    scale("default_hooks.logger.interval", least=max(iters // 20, 1))
    if changes := draft.get("train_cfg.dynamic_intervals"):
        scaled = [tuple(max(round(steps * factor), 1) for steps in pair) for pair in changes]
        draft.set("train_cfg.dynamic_intervals", scaled, ITERS)
    for hook in entries(draft.cfg, "custom_hooks"):
        scale(f"{hook}.begin_iter")  # as EMAHook calls it
    for scheduler in schedulers:
        for name in _SCHEDULER_STEPS:
            scale(f"{scheduler}.{name}")
        for key in f"{scheduler}.milestones", f"{scheduler}.periods":
            if draft.get(key):
                draft.set(key, [max(round(step * factor), 1) for step in draft.get(key)], ITERS)
        if draft.get(f"{scheduler}.end", iters) <= (begin := draft.get(f"{scheduler}.begin", 0)):
            draft.set(f"{scheduler}.end", begin + 1, ITERS)


def fit_schedule(draft: Draft) -> None:
    """Settle what the settings of a schedule imply for each other."""
    schedulers, iters = entries(draft.cfg, "param_scheduler"), draft.get("train_cfg.max_iters")
    if iters and len(schedulers) == 1 and draft.get(f"{schedulers[0]}.type") == "WarmupPolyLR":
        end = f"{schedulers[0]}.end"  # further steps would be at a rate of zero
        draft.set(end, max(draft.get(end, 0), iters), "train_cfg.max_iters")
    whole, per_rank = "train_cfg.batch_size", "train_dataloader.batch_size"
    if draft.get(whole) is not None and draft.get(per_rank) is not None:
        if draft.is_chosen(whole) and draft.is_chosen(per_rank):
            raise UserError(f"--cfg-options sets both {whole} and {per_rank}. Give one.")
        winner, loser = (whole, per_rank) if draft.is_chosen(whole) else (per_rank, whole)
        draft.set(loser, ABSENT, winner)
