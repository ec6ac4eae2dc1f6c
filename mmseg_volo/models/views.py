"""From the predictions for an image's views to one mask, and its probabilities."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from mmseg.utils import SampleList
from torch import Tensor

from mmseg_volo.heads import FusedMask2FormerHead
from mmseg_volo.models.arithmetic import TorchArithmetic, most_likely
from mmseg_volo_lite.predict.stitching import averaged


def _scores_of(sample: SegDataSample) -> Tensor:
    """(H, W, classes). One sigmoid channel becomes two logits."""
    scores = sample.seg_logits.data.permute(1, 2, 0)
    return scores if scores.shape[2] > 1 else torch.cat([1 - scores, scores], 2).log()


def _averaged(model: Any, views: Iterable[SegDataSample]) -> tuple[Tensor, Tensor]:
    by_queries = isinstance(model.decode_head, FusedMask2FormerHead)
    arithmetic = TorchArithmetic(next(model.parameters()).device)
    return averaged(map(_scores_of, views), arithmetic, by_queries)


def probabilities_of(model: Any, sample: SegDataSample) -> Tensor:
    """(H, W, classes), from one of the model's predictions."""
    return _averaged(model, [sample])[1]


def _merged(model: Any, views: Iterator[SegDataSample], with_probabilities: bool) -> SegDataSample:
    """The first view's sample, with the mask of all views' mean probabilities."""
    first = next(views)
    if getattr(first.seg_logits, "field", None) and not with_probabilities:
        fields = [view.seg_logits.field for view in (first, *views)]
        mask = most_likely(fields, first.pred_sem_seg.data.device)
    else:  # the model's logits are full size, so they are added one view at a time
        mean, first.probabilities = _averaged(model, chain([first], views))
        if model.out_channels == 1:
            mask = mean[None, ..., 1] > model.decode_head.threshold
        else:
            mask = mean.argmax(2)[None]
    first.pred_sem_seg = PixelData(data=mask.long())
    return first


def merged_views(
    model: Any, step: Callable[[dict], SampleList], batch: dict, with_probabilities: bool = False
) -> SampleList:
    """Run `step` on each view of each image, in a batch that `TestTimeAug` or ours has made."""
    merged = []
    for image in range(len(batch["inputs"][0])):
        views = (
            {key: [content[view][image]] for key, content in batch.items()}
            for view in range(len(batch["inputs"]))
        )
        merged.append(_merged(model, (step(view)[0] for view in views), with_probabilities))
    return merged
