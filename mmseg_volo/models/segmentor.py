"""The segmentor: batched sliding windows, and masks without full-size logits."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.config import ConfigDict
from mmengine.registry import MODELS
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from mmseg.utils import SampleList
from torch import Tensor, nn

from mmseg_volo.backbones.base import MIN_SIDE, Backbone
from mmseg_volo.heads.detail import DetailHead, MapsOfImage
from mmseg_volo.heads.mask2former.head import FusedMask2FormerHead
from mmseg_volo.models.arithmetic import LazyLogits, TorchArithmetic, full_logits, most_likely
from mmseg_volo.models.replay import run_or_replay
from mmseg_volo.ops.conv import to_pixels, to_planes
from mmseg_volo.weights import check_fit
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.predict.queries import Queries
from mmseg_volo_lite.predict.stitching import ScoreField, score_strips
from mmseg_volo_lite.predict.windows import Axis, check_stride


def has_plain_head(model: Any) -> bool:
    """Whether a segmentor's head predicts by resizing its `forward`."""
    head, steps = type(model.decode_head), ("predict", "predict_by_feat")
    return all(getattr(head, name, None) is getattr(BaseDecodeHead, name) for name in steps)


def by_window(outputs: Sequence[Tensor]) -> Tensor | list[Queries]:
    """A batch's (N, classes, h, w) scores, or its queries, as the stitcher takes them."""
    planes, *of_queries = outputs
    return [*map(Queries, to_pixels(planes), *of_queries)] if of_queries else to_pixels(planes)


@MODELS.register_module()
class FusedEncoderDecoder(EncoderDecoder):
    """`EncoderDecoder` with the same numbers, except that it pads what VOLO would crop."""

    _caller_checks_keys = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.test_cfg: Any = ConfigDict({"mode": "whole", **(self.test_cfg or {})})
        for key in self.test_cfg.keys() & {"crop_size", "stride"}:
            self.test_cfg[key] = tuple(np.broadcast_to(self.test_cfg[key], 2).tolist())
        if self.test_cfg.mode not in ("slide", "whole"):
            raise UserError(
                f"test_cfg.mode is {self.test_cfg.mode!r}; it must be 'slide' or 'whole'."
            )
        if self.test_cfg.mode == "slide":
            windows = self.test_cfg.get("crop_size", (0, 0))
            strides = self.test_cfg.get("stride", (0, 0))
            for window, stride in zip(windows, strides):
                check_stride(window, stride)

    def overrides(self, *methods: str) -> bool:
        """Whether a subclass, or this very object, has its own form of any of these methods."""
        return any(
            name in vars(self)
            or getattr(type(self), name) is not getattr(FusedEncoderDecoder, name)
            for name in methods
        )

    @property
    def padding(self) -> tuple[int, int]:
        """The backbone takes sides that are a multiple of the first, and at least the second."""
        is_ours = isinstance(self.backbone, Backbone)
        return (self.backbone.size_divisor, MIN_SIDE) if is_ours else (1, 0)

    @property
    def has_queries(self) -> bool:
        """Whether the head predicts from its `queries`, as Mask2Former's does."""
        return getattr(type(self.decode_head), "predict", None) is FusedMask2FormerHead.predict

    @property
    def window_multiple(self) -> int | None:
        """What a head with queries pads each window to, in place of the preprocessor's padding.

        None if the preprocessor's `test_cfg` cannot be applied so.
        """
        padding = dict(getattr(self.data_preprocessor, "test_cfg", None) or {})
        if not padding:
            return 1
        divisor = padding.pop("size_divisor", None)
        is_simple = not any(padding.values()) and self.data_preprocessor.pad_val == 0
        return divisor if self.has_queries and is_simple else None

    @property
    def window_padding(self) -> tuple[int, int]:
        """`padding`, with the `window_multiple`."""
        multiple, least = self.padding
        return math.lcm(multiple, self.window_multiple or 1), least

    def padded_length(self, length: int, multiple: int = 1) -> int:
        """The nearest side that the backbone takes whole, and that is also a multiple of this."""
        own_multiple, least = self.padding
        missing = -length % math.lcm(own_multiple, multiple)  # up to the next multiple
        return max(length + missing, least)

    def pad(self, x: Tensor, value: int = 0, multiple: int = 1) -> Tensor:
        """Fill (..., H, W) at the bottom and right, to sides of `padded_length`."""
        below, right = (self.padded_length(side, multiple) - side for side in x.shape[-2:])
        return F.pad(x, (0, right, 0, below), value=value) if below or right else x

    def _encoder(self) -> list[nn.Module]:
        return [self.backbone, self.neck] if self.with_neck else [self.backbone]

    def extract_feat(self, inputs: Tensor) -> Sequence[Tensor]:
        maps = run_or_replay(self._encoder(), inputs)
        return MapsOfImage.of(maps, inputs) if isinstance(self.decode_head, DetailHead) else maps

    def _forward(self, inputs: Tensor, data_samples: SampleList | None = None) -> Tensor:
        return self._scores(inputs)

    def _scores(self, inputs: Tensor) -> Tensor:
        """The head's logits, at its own stride."""
        takes_more = isinstance(self.decode_head, DetailHead | FusedMask2FormerHead)
        if self.overrides("extract_feat") or takes_more:
            return self.decode_head(self.extract_feat(inputs))
        return run_or_replay([*self._encoder(), self.decode_head], inputs)

    def window_outputs(self, padded: Tensor) -> Sequence[Tensor]:
        """The head's logits alone, or else the two results of its `queries`."""
        if self.has_queries:
            return self.decode_head.queries(self.extract_feat(padded))
        return [self._scores(padded)]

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
        """Whether the stitcher can predict from `window_outputs`, as it can for nearly all."""
        steps = ("encode_decode", "slide_inference", "whole_inference")
        return (has_plain_head(self) or self.has_queries) and not self.overrides(*steps)

    def _axis(self, axis: int, length: int, meta: Mapping, multiple: int) -> Axis:
        """The windows along the rows (0) or the columns (1), and what `meta` asks to be undone."""
        left, right, top, bottom = meta.get("img_padding_size", meta.get("padding_size", [0] * 4))
        flip_direction = meta.get("flip_direction") if meta.get("flip") else None
        window = stride = length
        if self.test_cfg["mode"] == "slide":
            crop = np.broadcast_to(self.test_cfg["crop_size"], 2)[axis]
            stride = np.broadcast_to(self.test_cfg["stride"], 2)[axis]
            check_stride(crop, stride)
            window = min(int(crop), length)
        return Axis(
            length=length,
            window=window,
            stride=int(stride),
            padded_window=self.padded_length(window, multiple),
            out_length=meta["ori_shape"][axis] if "ori_shape" in meta else length,
            tapered=self.test_cfg.get("tapered", False),
            align_corners=self.align_corners,
            margins=(left, right) if axis else (top, bottom),
            flipped=flip_direction in ("horizontal" if axis else "vertical", "diagonal"),
        )

    def _run_windows(self, windows: list[Tensor], multiple: int) -> Tensor | list[Queries]:
        """From windows of (H, W, C), at the head's stride."""
        images = self.pad(to_planes(torch.stack(windows)), multiple=multiple)
        return by_window(self.window_outputs(images))

    def score_field(self, image: Tensor, meta: Mapping) -> ScoreField:
        """The logits of a (C, H, W) input, with the padding, flip and resize in `meta` undone."""
        multiple = 1
        if self.has_queries and "img_padding_size" in meta and self.window_multiple:
            _, right, _, bottom = meta["img_padding_size"]
            image = image[:, : image.shape[1] - bottom, : image.shape[2] - right]
            meta, multiple = {**meta, "img_padding_size": [0] * 4}, self.window_multiple
        rows, columns = (self._axis(axis, image.shape[1 + axis], meta, multiple) for axis in (0, 1))
        run = partial(self._run_windows, multiple=multiple)
        pixels, arithmetic = image.permute(1, 2, 0), TorchArithmetic(image.device)
        strips = score_strips(
            lambda top, bottom: pixels[top:bottom], run, rows, columns, arithmetic
        )
        return ScoreField(list(strips), rows, columns, arithmetic)

    def inference(self, inputs: Tensor, batch_img_metas: list[dict]) -> Tensor:
        if not self.has_plain_logits:
            return super().inference(inputs, batch_img_metas)
        return torch.stack([full_logits(self.score_field(image, {})) for image in inputs])

    def predict(self, inputs: Tensor, data_samples: SampleList | None = None) -> SampleList:
        has_own_steps = self.overrides("inference", "postprocess_result")
        if has_own_steps or self.out_channels == 1 or not self.has_plain_logits:
            return super().predict(inputs, data_samples)
        samples = data_samples or [SegDataSample() for _ in inputs]
        for image, sample in zip(inputs, samples):
            field = self.score_field(image, sample.metainfo)
            sample.pred_sem_seg = PixelData(data=most_likely([field], image.device))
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
