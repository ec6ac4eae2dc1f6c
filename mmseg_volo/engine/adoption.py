"""Swapping a stock config's loops, hooks and metric for ours, which take the same settings."""

from typing import Any

import torch
from mmengine.config import Config
from mmengine.hooks import CheckpointHook
from mmseg.registry import HOOKS, LOOPS, MODELS

from mmseg_volo.backbones.base import Backbone
from mmseg_volo.engine.checkpoint_hook import SafeCheckpointHook
from mmseg_volo.engine.scoring_loop import ScoringLoop
from mmseg_volo.engine.train_loop import Guarded
from mmseg_volo.recipes.draft import entries, value_at
from mmseg_volo_lite.errors import UserError


def _name_of(part: Any, default: str = "") -> str:
    """A part's type, which may be a class, or a name with a scope."""
    kind = part.get("type", default)
    return getattr(kind, "__name__", kind).rpartition(".")[2]


def _is_a(part: Any, registry: Any, base: type) -> bool:
    kind = part.get("type")
    kind = registry.get(kind) if isinstance(kind, str) else kind
    return isinstance(kind, type) and issubclass(kind, base)


def _check_is_ours(key: str, part: Any, registry: Any, base: type, ours: str) -> None:
    if not _is_a(part, registry, base):
        raise UserError(
            f"{key}.type={part['type']!r} is not supported: it must be the stock class, or {ours}, "
            "or a subclass of ours."
        )


def _adopt_train_loop(train: Any) -> bool:
    """Returns whether it counts epochs."""
    by_epoch = train.pop("by_epoch", "max_epochs" in train)
    name = _name_of(train, "EpochBasedTrainLoop" if by_epoch else "IterBasedTrainLoop")
    ours = dict(IterBasedTrainLoop="GuardedTrainLoop", EpochBasedTrainLoop="GuardedEpochLoop")
    if name == "GuardedTrainLoop" and by_epoch:
        raise UserError(
            "train_cfg counts iterations. For epochs, write train_cfg = dict(_delete_=True, "
            "by_epoch=True, max_epochs=..., batch_size=...), and a param_scheduler to match."
        )
    train.type = ours.get(name) or train.type
    _check_is_ours("train_cfg", train, LOOPS, Guarded, " or ".join(ours.values()))
    return "max_epochs" in train


def _adopt_optimiser(cfg: Config) -> None:
    wrapper = cfg.optim_wrapper
    if _name_of(wrapper) == "AmpOptimWrapper":
        wrapper.type = "GuardedOptimWrapper"
        wrapper.dtype = wrapper.get("dtype") or ("float16" if torch.cuda.is_available() else True)
    constructor = wrapper.setdefault("constructor", "MergedGroupsConstructor")
    backbone = cfg.model.get("backbone")
    is_our_backbone = backbone and _is_a(backbone, MODELS, Backbone)
    if constructor == "LearningRateDecayOptimizerConstructor" and is_our_backbone:
        wrapper.constructor = "LayerDecayConstructor"  # the stock one knows three other backbones


def _adopt_scoring(cfg: Config, split: str) -> None:
    loop, evaluator = f"{split}_cfg", f"{split}_evaluator"
    if not cfg.get(f"{split}_dataloader") or cfg.get(loop, {}) is None:
        cfg.update({loop: None, evaluator: None, f"{split}_dataloader": None})
        return
    cfg[loop], cfg[evaluator] = cfg.get(loop, {}), cfg.get(evaluator) or dict(type="IoUMetric")
    if _name_of(cfg[loop], "ValLoop") in ("ValLoop", "TestLoop"):
        cfg[loop].type = "ScoringLoop"
    _check_is_ours(loop, cfg[loop], LOOPS, ScoringLoop, "ScoringLoop")
    for key in entries(cfg, f"{evaluator}.metrics") or entries(cfg, evaluator):
        if _name_of(value_at(cfg, key)) == "IoUMetric":
            value_at(cfg, key).type = "ExactIoUMetric"


def _adopt_hooks(cfg: Config, by_epoch: bool) -> None:
    cfg.default_hooks = cfg.get("default_hooks") or {}
    hooks = cfg.default_hooks
    logger = hooks.get("logger", {})
    if logger is not None and _name_of(logger, "LoggerHook") == "LoggerHook":
        hooks.logger = {"log_metric_by_epoch": by_epoch, **logger, "type": "ProgressHook"}
    checkpoint = hooks.get("checkpoint", dict(interval=1) if by_epoch else {})
    if checkpoint is None:
        raise UserError("default_hooks.checkpoint=None would leave the run without a result.")
    if _name_of(checkpoint) in ("", "CheckpointHook"):
        stock = dict(interval=-1, max_keep_ckpts=-1) if "type" in checkpoint else {}
        hooks.checkpoint = {
            **stock,
            "by_epoch": by_epoch,
            **checkpoint,
            "type": "SafeCheckpointHook",
        }
    key = "default_hooks.checkpoint"
    _check_is_ours(key, hooks.checkpoint, HOOKS, SafeCheckpointHook, "SafeCheckpointHook")
    others = [f"default_hooks.{name}" for name in hooks if name != "checkpoint"]
    for other in *others, *entries(cfg, "custom_hooks"):
        if _is_a(value_at(cfg, other) or {}, HOOKS, CheckpointHook):
            raise UserError(
                f"{other} is a second CheckpointHook, and would overwrite and delete the files of "
                f"{key}. Give its settings to that one."
            )


def adopt(cfg: Config) -> None:
    """Change `cfg` in place. A part that we cannot stand in for is refused by name."""
    by_epoch = False
    if cfg.get("train_cfg"):
        by_epoch = _adopt_train_loop(cfg.train_cfg)
        _adopt_optimiser(cfg)
    for split in "val", "test":
        _adopt_scoring(cfg, split)
    _adopt_hooks(cfg, by_epoch)
