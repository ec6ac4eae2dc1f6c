"""The facts about a config's training data: as `prepare` stored them, or measured now."""

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.registry import init_default_scope

from mmseg_volo.data.building import build_dataset, label_readers, parts_of
from mmseg_volo.data.datasets import is_plain_folders
from mmseg_volo.recipes.draft import value_at
from mmseg_volo.recipes.options import apply_options
from mmseg_volo.recipes.reading import as_draft
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import read_json
from mmseg_volo_lite.images.reading import ImageFormat
from mmseg_volo_lite.labels.scheme import DESCRIPTION, IGNORED
from mmseg_volo_lite.prepare.measuring import DataFacts, measure

_ABOUT_DATA = ("custom_imports", "train_dataloader", "model.decode_head.ignore_index")


def _stored(cfg: Mapping[str, Any], dataset: Any) -> DataFacts | None:
    """None unless they are there, and still describe the folder."""
    if not is_plain_folders(cfg) or cfg["data_prefix"].get("seg_map_path") != "labels/train":
        return None
    description = Path(cfg["data_root"], DESCRIPTION)
    with suppress(UserError, KeyError, TypeError, AttributeError):
        facts = DataFacts.of(read_json(description)["measured"])
        if facts.images == len(dataset) and set(facts.classes) <= set(dataset.metainfo["classes"]):
            return facts
    return None


def _labels_of(part: Any, index: int) -> np.ndarray:
    results = part.get_data_info(index)
    if readers := label_readers(part):
        return readers[0].read(Path(results["seg_map_path"]))
    for step in part.pipeline.transforms:  # up to the user's own loader
        if "gt_seg_map" in (results := step(results)):
            return results["gt_seg_map"].astype(np.uint8)
    raise UserError("The training pipeline loads no labels. Add LoadAnnotations.")


def training_facts(cfg: Config, options: Mapping[str, Any]) -> tuple[DataFacts, ImageFormat]:
    """Of the data set in `train_dataloader`, as `--cfg-options` will leave it."""
    final = as_draft(cfg)
    apply_options(final, {key: x for key, x in options.items() if key.startswith(_ABOUT_DATA)})
    cfg = final.cfg
    init_default_scope(cfg.get("default_scope", "mmseg"))
    settings = cfg.train_dataloader.dataset
    dataset = build_dataset(settings, {value_at(cfg, "model.decode_head.ignore_index", IGNORED)})
    parts = list(parts_of(dataset))
    *starts, count = accumulate(map(len, parts), initial=0)

    def read(number: int) -> np.ndarray:
        place = bisect_right(starts, number) - 1
        return _labels_of(parts[place], number - starts[place])

    facts = _stored(settings, dataset) or measure(read, count, dataset.metainfo["classes"])
    if not facts.classes:
        raise UserError("The training masks have no labelled pixel. Run `mmseg-volo check`.")
    return facts, ImageFormat.of(dataset.metainfo.get("image_format"))
