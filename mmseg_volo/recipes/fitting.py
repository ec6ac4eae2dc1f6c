"""Pointing a config at data, and fitting its model to them."""

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmseg.models import STDCHead
from mmseg.registry import DATASETS, MODELS

from mmseg_volo.data.datasets import SegFolders, scheme_of
from mmseg_volo.heads import DetailHead, FusedMask2FormerHead
from mmseg_volo.recipes.draft import ABSENT, SPLITS, Draft, dataset_keys, entries, head_keys
from mmseg_volo.recipes.text import PIPELINES
from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import read_json
from mmseg_volo_lite.labels.scheme import DESCRIPTION, IGNORED, Scheme

DATA = "the data"
DATA_ROOT = "--data-root"
# These describe another data set's files.
_LAYOUT_KEYS = ("ann_file", "img_suffix", "seg_map_suffix", "reduce_zero_label", "metainfo")
_TRAIN_FOLDERS = dict(val="train", validation="training", test="train")
_TEST_SPLITS = {"ADE20KFolders": "images/testing", "CityscapesFolders": "leftImg8bit/test"}


def _is_of_a_library(dataset_type: object) -> bool:
    kind = DATASETS.get(dataset_type) if isinstance(dataset_type, str) else dataset_type
    return getattr(kind, "__module__", "").startswith(("mmseg.", "mmseg_volo."))


def _use_prepared_layout(draft: Draft, key: str, split: str, root: Path) -> None:
    """Turn another data set's config into that of the prepared data in `root`."""
    draft.set(f"{key}.type", "SegFolders", DATA_ROOT)
    prefixes = draft.get(f"{key}.data_prefix") or {}
    if prefixes and all(prefix and (root / prefix).is_dir() for prefix in prefixes.values()):
        return
    folder = "val" if split == "test" and not (root / "images/test").is_dir() else split
    prefixes = dict(img_path=f"images/{folder}", seg_map_path=f"labels/{folder}")
    draft.set(f"{key}.data_prefix", prefixes, DATA_ROOT)
    for name in _LAYOUT_KEYS:
        draft.set(f"{key}.{name}", ABSENT, DATA_ROOT)
    for pipeline in f"{key}.pipeline", *PIPELINES:
        for step in entries(draft.cfg, pipeline):
            draft.set(f"{step}.reduce_zero_label", ABSENT, DATA_ROOT)


def move_data(draft: Draft, root: Path) -> None:
    """`--data-root`."""
    for split in SPLITS:
        keys = dataset_keys(draft.cfg, split)
        roots = sorted({str(draft.get(f"{key}.data_root")) for key in keys})
        if len(roots) > 1:
            raise UserError(
                f"--data-root cannot move {split}_dataloader, which joins data from "
                f"{listing(roots)}. Set each data_root with --cfg-options."
            )
        for key in keys:
            dataset = draft.get(key)
            for prefix in filter(None, (dataset.get("data_prefix") or {}).values()):
                if Path(prefix).is_absolute():
                    raise UserError(
                        f"--data-root cannot move {key}, whose data_prefix {prefix} is absolute. "
                        "Write it relative to data_root."
                    )
            dataset.data_root = str(root)
            is_prepared = dataset.type == "DemoShapes" or (root / DESCRIPTION).is_file()
            if is_prepared and dataset.type != "SegFolders" and _is_of_a_library(dataset.type):
                _use_prepared_layout(draft, key, split, root)


def use_test_split(draft: Draft) -> None:
    """`--split test`."""
    for key in dataset_keys(draft.cfg, "test"):
        if not (folder := _TEST_SPLITS.get(draft.get(f"{key}.type"))):
            raise UserError(
                "--split test is for ADE20K and Cityscapes. `predict` takes any folder."
            )
        draft.set(f"{key}.data_prefix", dict(img_path=folder), "--split")


def use_train_split(draft: Draft) -> None:
    """`--split train`: the training files, read as the test set is."""
    tested, trained = (dataset_keys(draft.cfg, split) for split in ("test", "train"))
    if tested and trained:
        pipeline = draft.get(f"{tested[0]}.pipeline")
        parts = [dict(draft.get(key), pipeline=pipeline) for key in trained]
        joined = parts[0] if len(parts) == 1 else dict(type="ConcatDataset", datasets=parts)
        draft.set("test_dataloader.dataset", joined, "--split")
        return
    for key in tested:  # a checkpoint's own config says nothing of training
        prefixes = draft.get(f"{key}.data_prefix") or {}
        beside = {name: _TRAIN_FOLDERS.get(Path(x).name) for name, x in prefixes.items()}
        if not all(beside.values()) or not beside or draft.get(f"{key}.ann_file"):
            raise UserError(
                "--split train cannot tell where the training files lie. Give the run's config.py "
                "before the checkpoint."
            )
        moved = {name: str(Path(prefixes[name]).with_name(str(x))) for name, x in beside.items()}
        draft.set(f"{key}.data_prefix", moved, "--split")


def _fit_scaling(draft: Draft, scheme: Scheme) -> None:
    images, mean = scheme.image_format, draft.get("model.data_preprocessor.mean") or ()
    if images.is_photo:
        return  # the config's own scaling suits its pretrained weights
    is_for_photos = not mean or (len(mean) == 3 and all(100 < value < 130 for value in mean))
    draft.set("model.backbone.in_channels", images.bands if is_for_photos else len(mean), DATA)
    if is_head_of(draft, "model.decode_head", DetailHead):
        draft.set("model.decode_head.bands", draft.get("model.backbone.in_channels"), DATA)
    if not is_for_photos:
        return  # so it was written for these images
    draft.set("model.data_preprocessor.mean", list(images.mean), DATA)
    draft.set("model.data_preprocessor.std", list(images.std), DATA)


def _balance_classes(draft: Draft, root: Path, classes: int) -> None:
    """Weigh rare classes up to eight times a dominant one, by the rule of ENet (Paszke et al.)."""
    counts = (root / DESCRIPTION).is_file() and read_json(root / DESCRIPTION).get("train_pixels")
    if not counts or len(counts) != classes:
        return
    weights = [round(1 / math.log(1.1 + count / sum(counts)), 3) for count in counts]
    of_queries = "model.decode_head.loss_cls.class_weight"
    given = draft.get(of_queries) or []
    if len(given) == classes + 1 and len(set(given[:-1])) == 1:  # the last is "no object"
        around_one = [round(weight * classes / sum(weights), 3) for weight in weights]
        draft.set(of_queries, [*around_one, given[-1]], DATA)
    for key in entries(draft.cfg, "model.decode_head.loss_decode"):
        loss = draft.get(key)
        is_softmax = str(loss.type).startswith("CrossEntropy") and not loss.get("use_sigmoid")
        if is_softmax and loss.get("class_weight") is None:
            draft.set(f"{key}.class_weight", weights, DATA)


def is_head_of(draft: Draft, head: str, wanted: type) -> bool:
    """Whether the head under this key is of that class, or of a subclass."""
    kind = MODELS.get(draft.get(f"{head}.type", ""))
    return isinstance(kind, type) and issubclass(kind, wanted)


def _fit_query_weights(draft: Draft, head: str, classes: int) -> None:
    """Equal weights for the head's own classes, and one for "no object", become the data's."""
    key = f"{head}.loss_cls.class_weight"
    *of_classes, no_object = draft.get(key) or [None]
    if len(of_classes) == draft.get(f"{head}.num_classes") and len(set(of_classes)) == 1:
        draft.set(key, [of_classes[0]] * classes + [no_object], DATA)


def _fit_head(draft: Draft, head: str, classes: int) -> None:
    if is_head_of(draft, head, STDCHead):
        return  # its two classes are boundaries and the rest, whatever the data
    if is_head_of(draft, head, FusedMask2FormerHead):  # its out_channels are of features
        _fit_query_weights(draft, head, classes)
    elif draft.get(f"{head}.out_channels") == draft.get(f"{head}.num_classes", ABSENT):
        draft.set(f"{head}.out_channels", classes, DATA)
    draft.set(f"{head}.num_classes", classes, DATA)


def _check_class_weights(draft: Draft, head: str) -> None:
    """Weights for the classes that the head had before are of no use for the data's."""
    changes = [entry for entry in draft.adjustments if entry["key"] == f"{head}.num_classes"]
    if not changes or changes[-1]["by"] != DATA:
        return
    was, now = changes[-1].get("was"), changes[-1]["now"]
    for loss in entries(draft.cfg, f"{head}.loss_decode"):
        weights = draft.get(f"{loss}.class_weight")
        if isinstance(weights, list | tuple) and len(weights) == was:
            raise UserError(
                f"{loss}.class_weight has {was} weights, but the data have {now} classes. Give "
                "one for each, or None."
            )


def _leave_out_ignored_pixels(draft: Draft, head: str) -> None:
    """In a user's data they may be of any class, but Mask2Former's loss says that they are not."""
    key = f"{head}.ignored_as_background"
    if is_head_of(draft, head, FusedMask2FormerHead) and draft.get(key) is None:
        draft.set(key, False, DATA)


def fit_model(draft: Draft, trained_on: Scheme | None) -> None:
    """Give the model the classes and the scaling of its checkpoint, or else of our data set."""
    dataset = draft.get(next(iter(dataset_keys(draft.cfg)), "")) or {}
    kind: Any = DATASETS.get(dataset["type"]) if isinstance(dataset.get("type"), str) else None
    is_ours = kind is not None and issubclass(kind, SegFolders)
    describes_classes = is_ours and (dataset.get("metainfo") or not kind.PUBLIC)
    if not (trained_on or describes_classes):
        return
    scheme = trained_on or scheme_of(dataset)
    draft.undo(DATA)
    for head in head_keys(draft.cfg):
        _fit_head(draft, head, len(scheme.classes))
        if not trained_on:
            _check_class_weights(draft, head)
        if describes_classes:
            _leave_out_ignored_pixels(draft, head)
    _fit_scaling(draft, scheme)
    if draft.get("balance_classes") and not trained_on:
        _balance_classes(draft, Path(dataset["data_root"]), len(scheme.classes))


def fit_padding(draft: Draft) -> None:
    """Crops of small images are padded: to a size that holds a whole one, with ignored labels."""
    filler, ignored = "model.data_preprocessor.seg_pad_val", "model.decode_head.ignore_index"
    if draft.get(ignored, IGNORED) != IGNORED == draft.get(filler, IGNORED):
        draft.set(filler, draft.get(ignored), ignored)
    key = "model.data_preprocessor.size"
    for dataset in dataset_keys(draft.cfg, "train", wrappers=True):
        for step in draft.get(f"{dataset}.pipeline") or []:
            if "crop_size" in step and draft.get(key):
                size = np.maximum(np.broadcast_to(draft.get(key), 2), step["crop_size"])
                if not np.array_equal(size, draft.get(key)):
                    draft.set(key, tuple(size.tolist()), "the crop")


def _drop_weights_of(draft: Draft, key: str, by: str) -> None:
    if draft.get(f"{key}.type") == "TIMMBackbone":  # its default is True
        draft.merge(key, dict(pretrained=False, checkpoint_path=ABSENT), by)
    elif draft.get(f"{key}.pretrained"):
        draft.set(f"{key}.pretrained", ABSENT, by)
    steps = [draft.get(step) for step in entries(draft.cfg, f"{key}.init_cfg")]
    kept = [step for step in steps if "checkpoint" not in step]
    if kept != steps:
        draft.set(f"{key}.init_cfg", kept or ABSENT, by)


def _parts_in(draft: Draft, key: str) -> Iterator[str]:
    """The keys of a part and of all parts inside it, such as BiSeNet's `backbone_cfg`."""
    for entry in entries(draft.cfg, key):
        if isinstance(part := draft.get(entry), Mapping):
            yield entry
            for name in list(part):
                yield from _parts_in(draft, f"{entry}.{name}")


def drop_pretrained_backbone(draft: Draft, by: str) -> None:
    """Change the model so that building it fetches no weights for its backbone."""
    for key in "model", *_parts_in(draft, "model.backbone"):
        _drop_weights_of(draft, key, by)


def without_downloads(model: Mapping[str, Any]) -> Any:
    """A copy of a model's config, for weights that a checkpoint is about to replace."""
    draft = Draft(Config(dict(model=deepcopy(model))))
    drop_pretrained_backbone(draft, "the checkpoint")
    return draft.cfg.model
