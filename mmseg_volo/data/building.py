"""Any config's data set, built with our readers and with its labels checked before a run."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import all_gather_object, get_dist_info
from mmseg.datasets import BaseSegDataset
from mmseg.registry import DATASETS

from mmseg_volo.data.augmentation import RandomView
from mmseg_volo.data.datasets import SegFolders
from mmseg_volo.data.steps import ReadLabels, all_steps, use_our_steps
from mmseg_volo_lite.errors import UserError, blaming_config, listing
from mmseg_volo_lite.files import read_json
from mmseg_volo_lite.images.places import read_place
from mmseg_volo_lite.labels.scheme import DESCRIPTION, IGNORED, Scheme, count_values
from mmseg_volo_lite.parallel import each
from mmseg_volo_lite.predict.spec import Resolution, Size, TrainedScale


def parts_of(dataset: Any) -> Iterator[Any]:
    """The data sets inside any wrappers."""
    inner = vars(dataset).get("datasets") or [vars(dataset).get("dataset")]
    if inner[0] is None:
        yield dataset
    else:
        for part in inner:
            yield from parts_of(part)


def label_readers(part: Any) -> list[ReadLabels]:
    """The steps of an unwrapped data set's pipeline that read label files."""
    steps = all_steps(getattr(part, "pipeline", None))
    return [step for step in steps if isinstance(step, ReadLabels)]


def build_dataset(cfg: Mapping, ignored: Collection[int] = (), ignore_index: int = IGNORED) -> Any:
    """The data set of a config, reading its files through our readers even if it is a stock one.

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
        for step in all_steps(getattr(part, "pipeline", None)):
            if isinstance(step, RandomView):
                step.ignore_index = ignore_index
    if hasattr(dataset, "dataset") and (readers := label_readers(next(parts_of(dataset)))):
        # A wrapper such as `MultiImageMixDataset` has a pipeline of its own.
        use_our_steps(vars(dataset).get("pipeline"), readers[0].scheme)
    return dataset


def _survey_part(part: Any, scheme: Scheme) -> list[tuple[Size, Resolution | None]]:
    """Each rank reads its share of the label files. Returns all images' sizes and resolutions."""
    rank, ranks = get_dist_info()
    infos = [part.get_data_info(index) for index in range(rank, len(part), ranks)]
    infos = [info for info in infos if info.get("seg_map_path")]
    is_own_data = isinstance(part, SegFolders) and not part.PUBLIC

    def inspect(info: dict) -> tuple[np.ndarray, Size, Resolution | None]:
        labels = scheme.read_labels(Path(info["seg_map_path"]))
        place = read_place(Path(info["img_path"])) if is_own_data else None
        return count_values(labels), labels.shape, place.resolution if place else None

    faults, scales, pixels, example = [], [], np.zeros(256, int), None
    for info, result in zip(infos, each(inspect, infos, "checking labels")):
        if isinstance(result, UserError):
            faults.append(str(result))
            continue
        counts, size, resolution = result
        pixels += counts
        scales.append((size, resolution))
        if example is None and counts[IGNORED]:
            example = info["seg_map_path"]
    all_faults, all_scales, all_pixels, examples = zip(
        *all_gather_object((faults, scales, pixels, example))
    )
    if any(all_faults):
        raise UserError(listing(list(chain(*all_faults)), 5, "\n"))
    scheme.check_not_binary(np.sum(all_pixels, 0), next(filter(None, examples), None))
    return list(chain(*all_scales)) if is_own_data else []


def survey_labels(*datasets: Any) -> TrainedScale | None:
    """Read every label file once, so that none stops the run hours later.

    Returns the scale of the images, unless they are of a public or a stock data set, which keeps
    its own protocol.
    """
    scales, scenes = [], set()
    for part in chain(*map(parts_of, datasets)):
        if readers := label_readers(part):
            scales += _survey_part(part, readers[0].scheme)
        if isinstance(part, SegFolders) and (file := Path(part.data_root, DESCRIPTION)).is_file():
            scenes |= {tuple(size) for size in read_json(file).get("scenes", ())}
    if not scales:
        return None
    return replace(TrainedScale.measured(*zip(*scales)), scenes=tuple(sorted(scenes)))
