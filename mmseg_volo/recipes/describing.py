"""From a config and its model to the spec, which says how to predict without either."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine.config import Config
from mmseg.models import EncoderDecoder, SegDataPreProcessor

from mmseg_volo.data.steps import reads_labels
from mmseg_volo.models.devices import UnblockingPreProcessor
from mmseg_volo.models.segmentor import FusedEncoderDecoder, has_plain_head
from mmseg_volo.recipes.draft import dataset_keys, value_at
from mmseg_volo_lite.labels.scheme import Scheme
from mmseg_volo_lite.predict.spec import ResizeRule, Size, Spec, TrainedScale

_ON_THE_WAY_TO_A_MASK = (
    *("test_step", "_run_forward", "forward", "_forward"),
    *("predict", "inference", "postprocess_result"),
)
_PLAIN_LOADER = dict(type="LoadImageFromFile", color_type="color", imdecode_backend="cv2")
_USUAL_WINDOW = 512


def steps_of_testing(cfg: Config) -> list[Any]:
    """The pipeline that a config tests with, or else validates with."""
    keys = dataset_keys(cfg, "test", "val")
    return (value_at(cfg, f"{keys[0]}.pipeline") if keys else cfg.get("test_pipeline")) or []


def _pair(value: Any) -> Size:
    return tuple(np.broadcast_to(value, 2).tolist())


def _resize_rule(step: Mapping[str, Any]) -> ResizeRule | None:
    if step["type"] == "ShrinkToFit":
        return ResizeRule(
            "shrink", _pair(step["scale"]), step.get("min_side", 0), step.get("ratio", 1)
        )
    if step["type"] == "Resize" and step.keys() <= {"type", "scale", "keep_ratio"}:
        return ResizeRule("fit" if step.get("keep_ratio") else "stretch", _pair(step["scale"]))
    return None


def _is_plain_loader(step: Mapping[str, Any]) -> bool:
    settings = {key: value for key, value in step.items() if value and key != "to_float32"}
    return settings.items() <= _PLAIN_LOADER.items()


def _read_pipeline(cfg: Config) -> tuple[ResizeRule, tuple[float, ...], str]:
    """The resize, the ratios of the test-time views, and the step that they do not cover."""
    steps = [step for step in steps_of_testing(cfg) if not reads_labels(step)]
    changes_more = cfg.get("tta_pipeline") or value_at(cfg, "tta.model")
    ratios = () if changes_more else value_at(cfg, "tta.ratios", ())
    if steps and steps[-1]["type"] == "MultiScaleViews":  # --tta has been applied
        views = steps.pop()
        steps, ratios = [*steps, views["resize"], *views["pack"]], views["ratios"]
    rule = _resize_rule(steps[1]) if len(steps) > 1 else None
    if rule:
        del steps[1]
    others = [step["type"] for step in steps[1:] if step["type"] != "PackSegInputs"]
    if steps and not _is_plain_loader(steps[0]):
        others.insert(0, steps[0]["type"])
    obstacle = f"its test pipeline's own {others[0]}" if others else ""
    return rule or ResizeRule(), tuple(ratios), obstacle


def _obstacle_in(model: Any) -> str:
    preprocessor = model.data_preprocessor
    if type(preprocessor) not in (SegDataPreProcessor, UnblockingPreProcessor):
        return f"its own {type(preprocessor).__name__}"
    if preprocessor.test_cfg and not getattr(model, "window_multiple", None):
        return "the padding in its data_preprocessor's test_cfg"
    if isinstance(model, FusedEncoderDecoder):
        is_plain = model.has_plain_logits and not model.overrides(*_ON_THE_WAY_TO_A_MASK)
    else:
        is_plain = type(model) is EncoderDecoder and has_plain_head(model)
    return "" if is_plain else f"the way in which its {type(model).__name__} predicts"


def describe_model(cfg: Config, model: Any, scheme: Scheme, trained: TrainedScale | None) -> Spec:
    """The spec of a segmentor that was built from `cfg`."""
    windows = getattr(model, "test_cfg", None) or {}
    crop = getattr(model.data_preprocessor, "size", None)
    window = _pair(windows.get("crop_size") or crop or _USUAL_WINDOW)
    is_whole = windows.get("mode", "whole") == "whole"
    rule, ratios, obstacle = _read_pipeline(cfg)
    multiple, min_side = model.window_padding if isinstance(model, FusedEncoderDecoder) else (1, 0)
    return Spec(
        scheme=scheme,
        resize=rule,
        window=window,
        stride=_pair(windows.get("stride") or [side * 2 // 3 for side in window]),
        whole=is_whole,
        tapered=is_whole or windows.get("tapered", False),  # whole images have no other rule
        multiple=multiple,
        min_side=min_side,
        align_corners=model.align_corners,
        threshold=model.decode_head.threshold if model.out_channels == 1 else None,
        ratios=ratios,
        trained=trained,
        obstacle=obstacle or _obstacle_in(model),
    )
