"""What `train quickstart` takes from a run that it resumes or fine-tunes."""

import re
from pathlib import Path
from typing import Any

from mmseg_volo.weights.stored_config import plain_data
from mmseg_volo_lite.work_dir import CONFIG, checkpoints_in, is_ours


def _config_text(folder: Path) -> str:
    """It is a program, so it is only read here, never run."""
    is_a_run = checkpoints_in(folder) and is_ours(folder / CONFIG)
    return (folder / CONFIG).read_text("utf-8") if is_a_run else ""


def stored_recipe(run: Path) -> dict[str, Any] | None:
    """Of a work dir, or a checkpoint in one. A new plan might have a model that does not fit it."""
    folder = run.parent if run.is_file() else run
    statement = re.search(r"^recipe = dict\(\n.*?^\)$", _config_text(folder), re.M | re.S)
    return (plain_data(statement[0]) or {}).get("recipe") if statement else None


def began_without_plan(folder: Path) -> bool:
    """Whether it is a run of format version 1, whose config holds nothing but data."""
    values = plain_data(_config_text(folder)) or {}
    return "model" in values and "recipe" not in values
