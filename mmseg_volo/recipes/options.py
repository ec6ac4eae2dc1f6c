"""`--cfg-options`: each one takes effect, or is refused."""

import argparse
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from mmengine.config import DictAction
from mmengine.utils import import_modules_from_strings

from mmseg_volo.recipes.draft import ABSENT, Draft
from mmseg_volo.recipes.reading import pipeline_keys
from mmseg_volo.recipes.text import PIPELINES
from mmseg_volo_lite.errors import UserError

# What MMEngine's Runner or ours reads from a config.
_SETTINGS = (
    "activation_checkpointing", "amp", "auto_scale_lr", "balance_classes", "compile",
    "custom_hooks", "default_hooks", "default_scope", "efficient_conv_bn_eval", "env_cfg",
    "experiment_name", "find_unused_parameters", "load_from", "log_level", "log_processor", "model",
    "model_wrapper_cfg", "optim_wrapper", "param_scheduler", "randomness", "resume", "runner_type",
    "sync_bn", "test_cfg", "test_dataloader", "test_evaluator", "train_cfg", "train_dataloader",
    "tta", "tta_model", "tta_pipeline", "val_cfg", "val_dataloader", "val_evaluator", "visualizer",
    "work_dir",
)  # fmt: skip
_WINDOW_KEYS = ("mode", "crop_size", "stride", "tapered")


def _check_is_read(draft: Draft, key: str) -> None:
    first, *rest = key.split(".")
    if first == "recipe":
        raise UserError(f"--cfg-options {key}: only `train quickstart` plans a recipe.")
    if first == "launcher":
        raise UserError(f"--cfg-options {key}: use --launcher.")
    if first not in (*_SETTINGS, "custom_imports"):
        if first not in draft.cfg:
            close = get_close_matches(first, _SETTINGS, 1)
            hint = "Give its whole path, as in `train_cfg.batch_size`."
            hint = f"Did you mean {close[0]}?" if close else hint
            raise UserError(f"--cfg-options {key}: the config has no {first}. {hint}")
        if not draft.get("custom_hooks"):  # a hook may read any key
            raise UserError(
                f"--cfg-options {key}: {first} is only a variable of the config file, so changing "
                "it now has no effect. Give the whole path of the setting that uses it."
            )
    if key.startswith("model.test_cfg.") and rest[1] not in _WINDOW_KEYS and not draft.get(key):
        raise UserError(f"--cfg-options {key}: test_cfg takes {', '.join(_WINDOW_KEYS)}.")


def apply_options(draft: Draft, options: Mapping[str, Any]) -> None:
    """An option for `train_pipeline` or `test_pipeline` reaches the data sets that use it."""
    users = {
        name: [key for key in pipeline_keys(draft.cfg) if draft.get(key) == draft.get(name, ABSENT)]
        for name in PIPELINES
    }
    for key, value in options.items():
        first = key.split(".")[0]
        if first in PIPELINES and not users[first]:
            raise UserError(
                f"--cfg-options {key}: no data set uses {first}. Change the data set's own, as in "
                "`train_dataloader.dataset.pipeline`."
            )
        if first not in PIPELINES:
            _check_is_read(draft, key)
        for place in first, *users.get(first, []):
            draft.choose(place + key.removeprefix(first), value)
        if first == "custom_imports":
            import_modules_from_strings(**draft.cfg.custom_imports)


def parse_options(words: list[str]) -> dict[str, Any]:
    """`--cfg-options`, read as the stock scripts read it."""
    options: dict[str, Any] = {}
    parsed = argparse.Namespace(options=None)
    for word in words:
        try:
            DictAction([], "options")(None, parsed, [word])
        except (ValueError, AssertionError) as error:
            raise UserError(
                f"--cfg-options takes KEY=VALUE with balanced brackets, not {word}."
            ) from error
        options |= parsed.options
    return options
