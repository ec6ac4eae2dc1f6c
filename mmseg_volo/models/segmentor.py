"""The segmentor: batched sliding windows, and masks without full-size logits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import ConfigDict
from mmengine.dataset import pseudo_collate
from mmengine.registry import MODELS
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from mmseg.utils import SampleList
from torch import Tensor, nn

from mmseg_volo.backbones.base import MIN_SIDE, Backbone
from mmseg_volo.models.logit_field import Axis, LazyLogits, LogitField, most_likely
from mmseg_volo.models.replay import run_or_replay
from mmseg_volo.ops.conv import to_pixels
from mmseg_volo.weights import check_fit
from mmseg_volo_lite.errors import UserError


@MODELS.register_module()
class FusedEncoderDecoder(EncoderDecoder):
    """`EncoderDecoder` with the same numbers, except that it pads what VOLO would crop."""

    _caller_checks_keys = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.test_cfg: Any = ConfigDict({"mode": "whole", **(self.test_cfg or {})})
        for key in self.test_cfg.keys() & {"crop_size", "stride"}:
            self.test_cfg[key] = tuple(np.broadcast_to(self.test_cfg[key], 2).tolist())
        self._windows((MIN_SIDE, MIN_SIDE))  # so that bad ones are refused before training

    def _overrides(self, *methods: str) -> bool:
        """Whether a subclass, or this very object, has its own form of any of these methods."""
        return any(
            name in vars(self)
            or getattr(type(self), name) is not getattr(FusedEncoderDecoder, name)
            for name in methods
        )

    def padded_length(self, length: int) -> int:
        """The nearest side that the backbone takes whole."""
        if not isinstance(self.backbone, Backbone):
            return length
        return max(length + -length % self.backbone.size_divisor, MIN_SIDE)

    def pad(self, x: Tensor, value: int = 0) -> Tensor:
        below, right = (self.padded_length(side) - side for side in x.shape[-2:])
        return F.pad(x, (0, right, 0, below), value=value) if below or right else x

    def _encoder(self) -> list[nn.Module]:
        return [self.backbone, self.neck] if self.with_neck else [self.backbone]

    def extract_feat(self, inputs: Tensor) -> Sequence[Tensor]:
        return run_or_replay(self._encoder(), inputs)

    def _forward(self, inputs: Tensor, data_samples: SampleList | None = None) -> Tensor:
        return self._scores(inputs)

    def _scores(self, inputs: Tensor) -> Tensor:
        """The head's logits, at its own stride."""
        if self._overrides("extract_feat"):
            return self.decode_head(self.extract_feat(inputs))
        return run_or_replay([*self._encoder(), self.decode_head], inputs)

    def loss(self, inputs: Tensor, data_samples: SampleList) -> dict:
        padded = self.pad(inputs)
        if padded is not inputs:
            data_samples = [sample.clone() for sample in data_samples]
            for sample in data_samples:
                labels = self.pad(sample.gt_sem_seg.data, self.decode_head.ignore_index)
                sample.gt_sem_seg = PixelData(data=labels)
        return super().loss(padded, data_samples)

    def encode_decode(self, inputs: Tensor, batch_img_metas: list[dict]) -> Tensor:
        padded = self.pad(inputs)
        if padded is inputs:
            return super().encode_decode(inputs, batch_img_metas)
        size = dict(img_shape=padded.shape[2:], pad_shape=padded.shape[2:])
        logits = super().encode_decode(padded, [meta | size for meta in batch_img_metas])
        return logits[..., : inputs.shape[2], : inputs.shape[3]]

    @property
    def has_plain_logits(self) -> bool:
        """Whether the model predicts by resizing its head's `forward`, as nearly all do."""
        head = type(self.decode_head)
        is_plain_head = all(
            getattr(head, name) is getattr(BaseDecodeHead, name)
            for name in ("predict", "predict_by_feat")
        )
        steps = ("encode_decode", "slide_inference", "whole_inference")
        return is_plain_head and not self._overrides(*steps)

    def _windows(self, size: Sequence[int]) -> list[tuple[int, list[int]]]:
        """For each axis, the windows' length and where they start."""
        cfg = self.test_cfg or {}
        if cfg.get("mode", "whole") == "whole":
            return [(length, [0]) for length in size]
        if cfg["mode"] != "slide":
            raise UserError(f"test_cfg.mode is {cfg['mode']!r}; it must be 'slide' or 'whole'.")
        windows = []
        crops, strides = (
            np.broadcast_to(cfg.get(key, 0), 2).tolist() for key in ("crop_size", "stride")
        )
        for length, crop, stride in zip(size, crops, strides):
            if not 0 < stride <= crop:
                raise UserError(
                    f"test_cfg.stride={strides} would leave gaps between windows of "
                    f"crop_size={crops}. Use a stride from 1 to the crop size."
                )
            last = max(length - crop, 0)
            windows.append((min(crop, length), [*range(0, last, stride), last]))
        return windows

    def _window_logits(self, image: Tensor, rows: Axis, columns: Axis) -> Iterator[Tensor]:
        crops = (
            image[:, top : top + rows.window, left : left + columns.window]
            for top, left in product(rows.starts, columns.starts)
        )
        pixels_per_batch = 2**19 if image.is_cpu else 2**22
        count = max(pixels_per_batch // (rows.padded_window * columns.padded_window), 1)
        while batch := list(islice(crops, count)):
            yield from to_pixels(self._scores(self.pad(torch.stack(batch))))

    def logit_field(self, image: Tensor, meta: Mapping, *, read_once: bool = False) -> LogitField:
        """The logits of a (C, H, W) input, with the padding, flip and resize in `meta` undone."""
        padding = meta.get("img_padding_size", meta.get("padding_size", (0, 0, 0, 0)))
        flip = meta.get("flip") and meta.get("flip_direction")
        rows, columns = (
            Axis(
                length=length,
                starts=tuple(starts),
                window=window,
                padded_window=self.padded_length(window),
                margins=(margins[0], margins[1]),
                flipped=flip in (direction, "diagonal"),
                out_length=out_length,
                align_corners=self.align_corners,
            )
            for length, (window, starts), margins, direction, out_length in zip(
                image.shape[1:],
                self._windows(image.shape[1:]),
                (padding[2:], padding[:2]),
                ("vertical", "horizontal"),
                meta.get("ori_shape", image.shape[1:]),
            )
        )
        windows = self._window_logits(image, rows, columns)
        strips = (torch.cat(list(islice(windows, len(columns.starts))), 1) for _ in rows.starts)
        # A finished iterator frees the batch of logits that its last strip was cut from.
        lazily = read_once and len(rows.starts) > 1
        return LogitField(strips if lazily else list(strips), rows, columns)

    def inference(self, inputs: Tensor, batch_img_metas: list[dict]) -> Tensor:
        if not self.has_plain_logits:
            self._windows(inputs.shape[2:])
            return super().inference(inputs, batch_img_metas)
        return torch.stack([self.logit_field(image, {}).logits() for image in inputs])

    def predict(self, inputs: Tensor, data_samples: SampleList | None = None) -> SampleList:
        has_own_steps = self._overrides("inference", "postprocess_result")
        if has_own_steps or self.out_channels == 1 or not self.has_plain_logits:
            return super().predict(inputs, data_samples)
        samples = data_samples or [SegDataSample() for _ in inputs]
        for image, sample in zip(inputs, samples):
            field = self.logit_field(image, sample.metainfo)
            sample.pred_sem_seg = PixelData(data=most_likely([field])[None].long())
            sample.seg_logits = LazyLogits(field)
        return samples

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._caller_checks_keys = True  # PyTorch's own loader raises, or returns the misfits
        try:
            return super().load_state_dict(*args, **kwargs)
        finally:
            del self._caller_checks_keys

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        """MMEngine's loader, as in `init_model`, only logs a misfit and keeps random weights."""
        if not self._caller_checks_keys and not prefix:
            check_fit(self, state_dict, "The checkpoint")
        super()._load_from_state_dict(state_dict, prefix, *args)


def _merged(model: Any, views: Iterator[SegDataSample]) -> SegDataSample:
    """The first view's sample, with the mask of all views' mean probabilities."""
    samples, fields = [], []
    total: Any = 0
    for sample in views:
        samples.append(sample)
        if field := getattr(sample.seg_logits, "field", None):
            fields.append(field)
            continue
        scores = sample.seg_logits.data  # already probabilities if there is one channel
        total = total + (scores.softmax(0) if len(scores) > 1 else scores)
        if len(samples) > 1:
            del sample.seg_logits, sample.pred_sem_seg
    if len(fields) == len(samples):
        mask = most_likely(fields)
    else:
        total = sum((field.logits().softmax(0) for field in fields), total) / len(samples)
        mask = total.argmax(0) if len(total) > 1 else total[0] > model.decode_head.threshold
    samples[0].pred_sem_seg = PixelData(data=mask[None].long())
    return samples[0]


def merged_views(model: Any, step: Callable[[dict], SampleList], batch: dict) -> SampleList:
    """Run `step` on each view of each image, in a batch that `TestTimeAug` or ours has made."""
    merged = []
    for image in range(len(batch["inputs"][0])):
        views = (
            {key: [content[view][image]] for key, content in batch.items()}
            for view in range(len(batch["inputs"]))
        )
        merged.append(_merged(model, (step(view)[0] for view in views)))
    return merged


@torch.no_grad()
def segment(model: EncoderDecoder, item: dict) -> Tensor:
    """The (H, W) uint8 mask of one output of a test pipeline, over its views if it has any."""
    batch: Any = pseudo_collate([item])
    has_views = isinstance(item["inputs"], list)
    (result,) = merged_views(model, model.test_step, batch) if has_views else model.test_step(batch)
    return result.pred_sem_seg.data[0].byte()
