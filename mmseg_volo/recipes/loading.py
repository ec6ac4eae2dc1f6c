"""From a config's name and the command line's flags to the config that runs, in one pass."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmseg_volo.heads import DetailHead, FusedMask2FormerHead
from mmseg_volo.recipes import fitting, planning, protocol, schedule
from mmseg_volo.recipes.draft import Draft, dataset_keys
from mmseg_volo.recipes.options import apply_options
from mmseg_volo.recipes.reading import read_config
from mmseg_volo_lite.errors import blaming_config
from mmseg_volo_lite.labels.scheme import Scheme


def _start_from_scratch(draft: Draft, settings: Mapping[str, Any]) -> None:
    draft.merge("", settings, "--from-scratch")
    fitting.drop_pretrained_backbone(draft, "--from-scratch")


def _make_roots_absolute(draft: Draft) -> None:
    """So that the run's `config.py` works from any folder. URLs are absolute already."""
    for dataset in map(draft.get, dataset_keys(draft.cfg)):
        root = str(dataset.get("data_root") or "")
        if root and "://" not in root:
            dataset.data_root = str(Path(root).expanduser().absolute())


def _roots(draft: Draft) -> list[str]:
    return [draft.get(f"{key}.data_root") for key in dataset_keys(draft.cfg, "train")]


def _use_our_mask2former(draft: Draft) -> None:
    is_stock = str(draft.get("model.decode_head.type")).rpartition(".")[2] == "Mask2FormerHead"
    if is_stock and not find_spec("mmdet"):
        draft.set("model.decode_head.type", FusedMask2FormerHead.__name__, "want of MMDetection")


def _use_our_segmentor(draft: Draft) -> None:
    is_head = partial(fitting.is_head_of, draft, "model.decode_head")
    needs = {
        "Mask2Former, whose scores are made in bands": is_head(FusedMask2FormerHead),
        "VOLO, whose inputs must be padded": draft.get("model.backbone.type") == "VOLO",
        "DetailHead, which sees the image": is_head(DetailHead),
    }
    for reason in filter(needs.get, needs):
        if draft.get("model.type") == "EncoderDecoder":
            draft.set("model.type", "FusedEncoderDecoder", reason)


def load_config(
    source: str | Path | Draft,
    *,
    data_root: Path | None = None,
    iters: int | None = None,
    from_scratch: bool = False,
    amp: bool = False,
    compile: bool = False,
    tta: bool = False,
    split: str = "val",
    trained_on: Scheme | None = None,
    trained_as: Config | None = None,
    testing: bool = False,
    planned_for: planning.Request | None = None,
    options: Mapping[str, Any] | None = None,
) -> Config:
    """Read a config, apply the flags and then the options, and work out what follows from them.

    Whatever an option names keeps its value. All changes are listed in the result's `adjustments`.

    Args:
        source: a file or a shipped name, or one that has been read.
        trained_on: what a checkpoint says of its data.
        trained_as: the config that a checkpoint was trained with.
        testing: leave out the `--amp` and `--compile` that a run was trained with.
        planned_for: fill in the config's `recipe`, for training.
    """
    name = source.cfg.filename if isinstance(source, Draft) else source
    with blaming_config(f"the config {name}"):
        draft = source if isinstance(source, Draft) else read_config(source)
        scratch_settings = draft.cfg.pop("from_scratch", {})
        if trained_as:
            protocol.follow_checkpoint(draft, trained_as)
        options, roots = dict(options or {}), _roots(draft)
        if data_root:
            fitting.move_data(draft, data_root)
        if planned_for and "recipe" in draft.cfg:
            _make_roots_absolute(draft)
            planning.fill_in(draft, planned_for, options, new_data=_roots(draft) != roots)
            options = {key: x for key, x in options.items() if not key.startswith("recipe.")}
        if from_scratch:
            _start_from_scratch(draft, scratch_settings)
        if iters is not None:
            schedule.rescale(draft, iters)
        if split == "test":
            fitting.use_test_split(draft)
        elif split == "train":
            fitting.use_train_split(draft)
        for flag, wanted in dict(amp=amp, compile=compile).items():
            if testing:
                draft.undo(f"--{flag}")
            if wanted and not draft.get(flag):
                draft.set(flag, True, f"--{flag}")

        apply_options(draft, options)

        _make_roots_absolute(draft)
        _use_our_mask2former(draft)
        fitting.fit_model(draft, trained_on)
        fitting.fit_padding(draft)
        schedule.fit_schedule(draft)
        _use_our_segmentor(draft)
        if tta:
            protocol.use_views(draft)
    return draft.freeze()
