"""Any config's data set, built with our readers and with its labels checked before a run."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import all_gather_object, get_dist_info
from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from mmseg_volo.data.datasets import SegFolders
from mmseg_volo.data.steps import ReadLabels, all_steps, use_our_steps
from mmseg_volo_lite.errors import UserError, blaming_config, listing
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme, count_values
from mmseg_volo_lite.parallel import each


def parts_of(dataset: Any) -> Iterator[Any]:
    """The data sets inside any wrappers."""
    inner = vars(dataset).get("datasets") or [vars(dataset).get("dataset")]
    if inner[0] is None:
        yield dataset
    else:
        for part in inner:
            yield from parts_of(part)


def label_readers(part: Any) -> list[ReadLabels]:
    steps = all_steps(getattr(part, "pipeline", None))
    return [step for step in steps if isinstance(step, ReadLabels)]


def build_dataset(cfg: Mapping, ignored: Collection[int] = (), ignore_index: int = IGNORED) -> Any:
    """Stock data sets get our readers too.

    Args:
        ignored: the `ignore_index` of the heads and metrics, which label files may hold.
        ignore_index: what the data set gives for all ignored pixels.
    """
    with blaming_config("the config's data set"):
        dataset = DATASETS.build(cfg)
        if hasattr(dataset, "full_init"):
            dataset.full_init()
    for part in parts_of(dataset):
        if not len(part):
            root = getattr(part, "data_root", None) or getattr(part, "data_prefix", cfg["type"])
            raise UserError(f"The data set in {root} is empty. Check its folders and suffixes.")
        if isinstance(part, BaseSegDataset) and not isinstance(part, SegFolders):
            meta = part.metainfo
            if part.label_map:  # the files number all of the data set's own classes
                meta |= dict(classes=part.METAINFO["classes"], palette=None)
            use_our_steps(part.pipeline, Scheme.from_meta(meta), part.label_map)
        for reader in label_readers(part):
            reader.ignore({*ignored, part.ignore_index}, ignore_index)
    return dataset


def check_labels(dataset: Any) -> None:
    """Read every label file once, each on one rank, so that none stops the run hours later."""
    rank, ranks = get_dist_info()
    for part in parts_of(dataset):
        if not (readers := label_readers(part)):
            continue
        scheme = readers[0].scheme
        files = [part.get_data_info(i).get("seg_map_path") for i in range(rank, len(part), ranks)]
        paths = [Path(file) for file in files if file]
        faults, pixels, example = [], np.zeros(256, int), None

        def count(path: Path, scheme: Scheme = scheme) -> np.ndarray:
            return count_values(scheme.read_labels(path))

        for path, counts in zip(paths, each(count, paths, "checking labels")):
            if isinstance(counts, UserError):
                faults.append(str(counts))
            else:
                pixels += counts
                example = example or (path if counts[IGNORED] else None)
        of_ranks = all_gather_object((faults, pixels, example))
        if faults := [fault for own, _, _ in of_ranks for fault in own]:
            raise UserError(listing(faults, 5, "\n"))
        example = next((own for _, _, own in of_ranks if own), None)
        scheme.check_not_binary(np.sum([own for _, own, _ in of_ranks], 0), example)
