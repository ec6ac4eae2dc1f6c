"""Keeping decoded images in memory: decoding a photo takes longer than training on a crop of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from mmseg_volo.data.augmentation import RandomView
from mmseg_volo.data.steps import ReadImage, ReadLabels


class KeptImages:
    """Runs a pipeline that starts with our readers and a `RandomView`, reading each file once.

    The samples are the same whether or not an image was kept.

    Args:
        megabytes: the room for all of a loader's workers together. Each keeps what it meets first.
    """

    def __init__(self, megabytes: float) -> None:
        self.megabytes = megabytes
        self._kept: dict[int, dict] = {}
        self._bytes = 0

    def serves(self, steps: list[Any]) -> bool:
        """Whether these first steps are known to draw no random numbers."""
        kinds = [type(step) for step in steps[:3]]
        return self.megabytes > 0 and kinds == [ReadImage, ReadLabels, RandomView]

    def _keep(self, index: int, ready: dict) -> None:
        worker = get_worker_info()
        room = 1e6 * self.megabytes / (worker.num_workers if worker else 1)
        arrays: list[np.ndarray] = [ready["img"], ready["gt_seg_map"], *ready["view_spots"]]
        if (total := self._bytes + sum(array.nbytes for array in arrays)) <= room:
            self._kept[index], self._bytes = ready, total

    def sample(self, steps: list[Any], index: int, info_of: Callable[[int], dict]) -> Any:
        """What the pipeline makes of `info_of(index)`."""
        read_image, read_labels, view, *others = steps
        if (ready := self._kept.get(index)) is None:
            ready = view.get_ready(read_labels(read_image(info_of(index))))
            self._keep(index, ready)
        results = view(ready | dict(seg_fields=list(ready["seg_fields"])))
        for step in others:
            results = results and step(results)
        return results
