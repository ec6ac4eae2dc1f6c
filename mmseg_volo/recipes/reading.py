"""A config file as a draft."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmseg_volo.recipes.catalogue import config_path
from mmseg_volo.recipes.draft import Draft, dataset_keys, value_at
from mmseg_volo.recipes.fitting import DATA
from mmseg_volo.recipes.plain import plain_content
from mmseg_volo.recipes.text import PIPELINES, PlainConfig
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.reading import ImageFormat

# MMSegmentation 0.x's keys, which MMEngine would pass over.
_RENAMED = dict(
    checkpoint_config="default_hooks.checkpoint",
    evaluation="train_cfg.val_interval and val_evaluator",
    fp16="amp",
    log_config="default_hooks.logger",
    lr_config="param_scheduler",
    optimizer_config="optim_wrapper",
    resume_from="resume and load_from",
    runner="train_cfg",
    seed="randomness.seed",
)


def pipeline_keys(cfg: Any) -> list[str]:
    """The keys of all data sets' pipelines."""
    return [f"{key}.pipeline" for key in dataset_keys(cfg, wrappers=True)]


def ancestors(path: str) -> Iterator[str]:
    """The files that a config inherits from, near and far."""
    for base in Config._get_base_files(path):
        parent = Config._get_cfg_path(base, path)[0]
        yield parent
        yield from ancestors(parent)


def _follow_redefined_pipelines(draft: Draft, path: Path) -> None:
    """A child that defines only `train_pipeline` means its data set to use it."""
    keys = pipeline_keys(draft.cfg)
    for name in PIPELINES:
        if not draft.get(name) or draft.get(name) in map(draft.get, keys):
            continue
        inherited = [plain_content(Config.fromfile(x)).get(name) for x in ancestors(str(path))]
        for key in keys:
            if draft.get(key) and draft.get(key) in inherited:
                draft.set(key, draft.get(name), f"the config's {name}")


def _may_have_leftovers(file: str) -> bool:
    """Stock configs and those of past runs can hold old keys, which never had an effect."""
    is_a_runs = "launcher" in Config.fromfile(file) and not Config._get_base_files(file)
    return is_a_runs or ".mim" in Path(file).parts


def _check_no_old_keys(cfg: Config, path: Path) -> None:
    for old, new in _RENAMED.items():
        if not cfg.get(old) or cfg[old] == value_at(cfg, "randomness.seed"):
            continue
        excused = filter(_may_have_leftovers, (str(path), *ancestors(str(path))))
        if cfg[old] not in (Config.fromfile(file).get(old) for file in excused):
            raise UserError(f"{path} sets {old}, which only MMSegmentation 0.x reads. Use {new}.")


def _migrate_version_1(cfg: Config) -> None:
    """Its runs' `config.py` marked what was fitted to the data with two keys of their own."""
    photos, fitted = ImageFormat(), []
    if cfg.pop("scaled_for", None):
        scaling = cfg.model.data_preprocessor
        fitted += [
            ("model.backbone.in_channels", photos.bands, cfg.model.backbone.in_channels),
            ("model.data_preprocessor.mean", list(photos.mean), scaling.mean),
            ("model.data_preprocessor.std", list(photos.std), scaling.std),
        ]
    if weights := cfg.pop("balanced_as", None):
        fitted.append(("model.decode_head.loss_decode.class_weight", None, weights))
    entries = [dict(key=key, by=DATA, was=was, now=now) for key, was, now in fitted]
    if "launcher" in cfg:  # only a run's config has one
        flags = (flag for flag in ("amp", "compile") if cfg.get(flag))
        entries += [dict(key=flag, by=f"--{flag}", now=cfg[flag]) for flag in flags]
    cfg.adjustments = entries


def as_draft(cfg: Config, filename: str | None = None) -> Draft:
    """A draft of a copy of `cfg`, in today's form."""
    # Without a text, MMEngine would read the file, which may be a checkpoint.
    cfg = PlainConfig(plain_content(cfg), cfg_text=" ", filename=filename)
    if "adjustments" not in cfg:
        _migrate_version_1(cfg)
    if cfg.get("data_preprocessor"):  # the Runner does the same
        cfg.model.setdefault("data_preprocessor", cfg.data_preprocessor)
    return Draft(cfg)


def read_config(source: str | Path) -> Draft:
    """`source` is a file or a shipped name."""
    path = Path(source) if Path(source).is_file() else config_path(str(source))
    cfg = Config.fromfile(path)
    if "model" not in cfg:
        raise UserError(f"{source} is no config: it defines no `model`.")
    _check_no_old_keys(cfg, path)
    draft = as_draft(cfg, str(path))
    _follow_redefined_pipelines(draft, path)
    return draft
