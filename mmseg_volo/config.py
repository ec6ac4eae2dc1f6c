"""From a config's name and the command line's flags to the config that runs."""

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from mmseg_volo.catalogue import config_path
from mmseg_volo.config_text import PlainConfig
from mmseg_volo.data.images import ImageFormat
from mmseg_volo.data.scheme import DESCRIPTION, Scheme, stored_scheme
from mmseg_volo.errors import UserError, blaming_config
from mmseg_volo.files import read_json

# Read by MMEngine's Runner or ours, though a config need not mention them.
_OPTIONAL_KEYS = (
    "activation_checkpointing", "amp", "auto_scale_lr", "balance_classes", "compile",
    "custom_hooks", "custom_imports", "default_hooks", "efficient_conv_bn_eval", "env_cfg",
    "experiment_name", "find_unused_parameters", "launcher", "load_from", "log_level",
    "log_processor", "model_wrapper_cfg", "randomness", "resume", "sync_bn", "tta", "visualizer",
    "work_dir",
)  # fmt: skip
_WINDOW_KEYS = ("mode", "crop_size", "stride")
_TEST_SPLITS = {"ADE20KFolders": "images/testing", "CityscapesFolders": "leftImg8bit/test"}


def datasets_in(cfg: Config) -> Iterator[tuple[str, Any]]:
    """Each split's data set, inside any wrappers such as `RepeatDataset`."""
    for split in "train", "val", "test":
        if dataset := (cfg.get(f"{split}_dataloader") or {}).get("dataset"):
            while "dataset" in dataset:
                dataset = dataset["dataset"]
            yield split, dataset


def _move_data(cfg: Config, root: Path) -> None:
    for split, dataset in datasets_in(cfg):
        dataset.data_root = str(root)
        if dataset.type == "DemoShapes" or (root / DESCRIPTION).is_file():
            folder = "train" if split == "train" else "val"
            for key in dataset.keys() - {"data_root", "pipeline", "indices"}:
                del dataset[key]
            dataset.type = "SegFolders"
            dataset.data_prefix = dict(img_path=f"images/{folder}", seg_map_path=f"labels/{folder}")


def _fit_model(cfg: Config, scheme: Scheme) -> None:
    heads = [cfg.model.get("decode_head"), cfg.model.get("auxiliary_head")]
    for head in (
        h for entry in heads for h in (entry if isinstance(entry, list) else [entry]) if h
    ):
        head.num_classes = len(scheme.classes)
    images = scheme.image_format
    # Photos keep the config's own scaling, unless that was fitted to other images.
    if images != ImageFormat() or "scaled_for" in cfg:
        cfg.scaled_for = str(images)
        cfg.model.backbone.in_channels = images.bands
        cfg.model.data_preprocessor.update(mean=list(images.mean), std=list(images.std))


def _balance_classes(cfg: Config, root: Path, wanted: bool) -> None:
    """Weigh rare classes up to eight times a dominant one, by the rule of ENet (Paszke et al.)."""
    loss = cfg.model.decode_head.loss_decode
    # A run's `config.py` holds the weights of its own data, and `balanced_as` says so.
    ours = cfg.pop("balanced_as", None)
    if isinstance(loss, list) or loss.get("class_weight") not in (None, ours):
        return  # the user's own choice
    loss.pop("class_weight", None)
    counts = (root / DESCRIPTION).is_file() and read_json(root / DESCRIPTION).get("train_pixels")
    if wanted and counts and len(counts) == cfg.model.decode_head.num_classes:
        weights = [round(1 / math.log(1.1 + count / sum(counts)), 3) for count in counts]
        loss.class_weight, cfg.balanced_as = weights, weights.copy()


def schedulers_in(cfg: Config) -> list[Any]:
    schedulers = cfg.get("param_scheduler") or []
    return schedulers if isinstance(schedulers, list) else [schedulers]


def _rescale(cfg: Config, iters: int) -> None:
    if iters < 1:
        raise UserError(f"--iters {iters} must be 1 or more.")
    factor = iters / cfg.train_cfg.max_iters

    def scale(holder: dict, *keys: str, least: int = 1) -> None:
        for key in holder.keys() & set(keys):
            if holder[key] > 0:
                holder[key] = max(round(holder[key] * factor), min(least, holder[key]))

    hooks = cfg.get("default_hooks", {})
    scale(cfg.train_cfg, "max_iters", "val_begin")
    # A trial run should not spend its time validating and saving.
    scale(cfg.train_cfg, "val_interval", least=10)
    scale(hooks.get("checkpoint") or {}, "interval", least=5)
    scale(hooks.get("logger") or {}, "interval", least=max(iters // 20, 1))
    for scheduler in schedulers_in(cfg):
        scale(scheduler, "begin", "end", "warmup", "T_max", "step_size")
        if "milestones" in scheduler:
            scheduler.milestones = [round(step * factor) for step in scheduler.milestones]
        if "end" in scheduler:
            scheduler.end = max(scheduler.end, scheduler.get("begin", 0) + 1)


def _apply_options(cfg: Config, options: Mapping[str, Any]) -> None:
    known = [*cfg.keys(), *_OPTIONAL_KEYS]
    for key in options:
        if (first := key.split(".")[0]) not in known:
            close = get_close_matches(first, known, 1)
            hint = (
                f"Did you mean {close[0]}?"
                if close
                else "Give its whole path, as in `train_cfg.batch_size`."
            )
            raise UserError(f"--cfg-options {key}: the config has no {first}. {hint}")
        if key.startswith("model.test_cfg.") and key.split(".")[2] not in _WINDOW_KEYS:
            raise UserError(f"--cfg-options {key}: test_cfg takes {', '.join(_WINDOW_KEYS)}.")
    # The loaders hold copies of `train_pipeline` and `test_pipeline`, which must follow them.
    for name in "train_pipeline", "test_pipeline":
        changes = {key: value for key, value in options.items() if key.split(".")[0] == name}
        followers = [s for s, d in datasets_in(cfg) if changes and d.get("pipeline") == cfg[name]]
        cfg.merge_from_dict(changes)
        for split, dataset in datasets_in(cfg):
            if split in followers:
                dataset.pipeline = deepcopy(cfg[name])
    cfg.merge_from_dict(dict(options))


def _pad_to_the_crop(cfg: Config, pipeline: list[dict]) -> None:
    """Crops of small images are padded to the preprocessor's size, so it must hold a whole one."""
    preprocessor = cfg.model.get("data_preprocessor") or {}
    for step in pipeline:
        if "crop_size" in step and preprocessor.get("size"):
            sizes = np.broadcast_to(preprocessor["size"], 2), step["crop_size"]
            preprocessor["size"] = tuple(np.maximum(*sizes).tolist())


def with_views(pipeline: list[dict], ratios: list[float]) -> list[dict]:
    """The test pipeline with its resize and packing replaced by those of all views."""
    resize = [step for step in pipeline if step["type"] in ("Resize", "ShrinkToFit")]
    readers = [step for step in pipeline if step["type"].startswith("Load")]
    if len(resize) > 1 or len(resize) + len(readers) + 1 != len(pipeline):
        raise UserError("--tta needs a test pipeline of readers, one Resize and PackSegInputs.")
    step = resize[0] if resize else dict(type="ShrinkToFit", scale=(2**30, 2**30))
    return [*readers, dict(type="MultiScaleViews", resize=step, ratios=ratios, pack=pipeline[-1])]


def _use_test_split(cfg: Config) -> None:
    dataset = dict(datasets_in(cfg))["test"]
    if dataset.type not in _TEST_SPLITS:
        raise UserError("--split test is for ADE20K and Cityscapes. `predict` takes any folder.")
    dataset.data_prefix = dict(img_path=_TEST_SPLITS[dataset.type])


def load_config(
    source: str | Path,
    *,
    data_root: Path | None = None,
    iters: int | None = None,
    from_scratch: bool = False,
    tta: bool = False,
    test_split: bool = False,
    trained_on: Scheme | None = None,
    options: Mapping[str, Any] | None = None,
) -> Config:
    """`source` is a file or a shipped name. `trained_on` is what a checkpoint says of its data."""
    path = Path(source) if Path(source).is_file() else config_path(str(source))
    with blaming_config(f"the config {source}"):
        # Through `to_dict`, so that entries which the file set to one object are separate.
        cfg = PlainConfig(Config.fromfile(path).to_dict(), filename=str(path))
        if "model" not in cfg:
            raise UserError(f"{source} is no config: it defines no `model`.")
        if data_root:
            _move_data(cfg, data_root)
        scratch = cfg.pop("from_scratch", {})
        if from_scratch:
            cfg.merge_from_dict(scratch)
            cfg.model.backbone.pop("init_cfg", None)
            cfg.model.pop("pretrained", None)
        if iters is not None:
            _rescale(cfg, iters)
        if test_split:
            _use_test_split(cfg)
        trial = deepcopy(cfg)  # the options come last, but can change what is decided below
        _apply_options(trial, options or {})
        if tta:
            if "tta" not in trial:
                raise UserError(f"--tta needs `tta = dict(ratios=...)` in {source}.")
            cfg.merge_from_dict(dict(model=trial.tta.get("model", {})))
        dataset: Any = next((dataset for _, dataset in datasets_in(trial)), {})
        if trained_on:
            _fit_model(cfg, trained_on)
        elif dataset.get("type") == "SegFolders":
            meta = dataset.get("metainfo")
            _fit_model(
                cfg, Scheme.from_meta(meta) if meta else stored_scheme(Path(dataset["data_root"]))
            )
            if "balance_classes" in trial:
                _balance_classes(cfg, Path(dataset["data_root"]), trial.balance_classes)
        _apply_options(cfg, options or {})
        for split, dataset in datasets_in(cfg):
            if dataset.get("data_root"):
                dataset.data_root = str(Path(str(dataset.data_root)).expanduser().absolute())
            if split == "train":
                _pad_to_the_crop(cfg, dataset.get("pipeline", []))
            if tta and split == "test":
                dataset.pipeline = with_views(dataset.pipeline, cfg.tta.ratios)
    return cfg
