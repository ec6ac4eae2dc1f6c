"""The parts of a config's `recipe`, and the ordinary settings that they stand for."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from mmseg_volo.recipes.backbones import model_around
from mmseg_volo.recipes.draft import ABSENT
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.prepare.measuring import DataFacts

OWN = "own"  # as the backbone: the config's, as it is written
OF_THE_MACHINE = ("workers", "cache_mb")  # the parts that do not bear on the result
_NO_LIMIT = 2**30
_LARGE_WINDOW = 512


def _number(least: float, most: float, kind: Any = int | float) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, kind) and not isinstance(x, bool) and least <= x <= most


_SWITCH = (lambda x: isinstance(x, bool), "True or False")
_NAME = (lambda x: isinstance(x, str), "a name")
_RATE = (_number(1e-12, 10), "a learning rate above 0")
_COUNT = (_number(1, 10**9, int), "a whole number from 1 up")
_AMOUNT = (_number(0, 10**9, int), "a whole number from 0 up")
_SHARE = (_number(0, 1), "from 0 to 1")
# For each part, which values it takes.
PARTS: dict[str, tuple[Callable[[Any], bool], str]] = dict(
    scale=(_number(0.001, 64), "a factor from 0.001 to 64"),
    same_view=_SWITCH,
    crop=(_number(32, 4096, int), "a whole number from 32 to 4096"),
    mirror=_SWITCH,
    turn=_SWITCH,
    zoom=(_number(1, 8), "a factor from 1 to 8"),
    lighting=_SHARE,
    focus=_SHARE,
    half=_SWITCH,
    minutes=(lambda x: x is None or _number(0.001, 10**6)(x), "above 0"),
    pretrained=_SWITCH,
    backbone=_NAME,
    coarsest=(lambda x: x in (8, 16, 32), "8, 16 or 32"),
    channels=_COUNT,
    optimizer=(lambda x: x in ("AdamW", "MuonAdamW"), "AdamW or MuonAdamW"),
    lr=_RATE,
    backbone_lr=(_number(0, 10), "a learning rate"),
    batch=_COUNT,
    iters=_COUNT,
    validation_images=_COUNT,
    workers=_AMOUNT,
    cache_mb=_AMOUNT,
)


def check_recipe(recipe: Mapping[str, Any]) -> None:
    """Raise for a part that does not exist, or a value that it does not take."""
    for name, value in recipe.items():
        if name not in PARTS:
            close = get_close_matches(name, PARTS, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(PARTS)}."
            raise UserError(f"The recipe has no part {name!r}. {hint}")
        is_valid, wanted = PARTS[name]
        if not is_valid(value):
            raise UserError(f"recipe.{name}={value!r} must be {wanted}.")


def _resizing(recipe: Mapping[str, Any], data: DataFacts) -> dict[str, Any]:
    """The steps' arguments that give a typical image the recipe's scale."""
    side, ratio = _NO_LIMIT, recipe["scale"]
    if recipe["same_view"] and ratio < 1:
        side, ratio = max(round(max(data.typical) * ratio), 1), 1.0
    arguments = dict(scale=(side, side), ratio=ratio)
    return {
        f"{step}.{k}": v for step in ("RandomView", "ShrinkToFit") for k, v in arguments.items()
    }


def _windows(recipe: Mapping[str, Any]) -> dict[str, Any]:
    crop = recipe["crop"]
    window, stride = crop, crop * 2 // 3
    if recipe["backbone"].startswith(
        "convnet_"
    ):  # it does not mind a wider view, with less overlap
        window = max(crop, _LARGE_WINDOW)
        stride = window - crop // 2
    return {
        "RandomView.crop_size": (crop, crop),
        "model.data_preprocessor.size": (crop, crop),
        "model.test_cfg.crop_size": (window, window),
        "model.test_cfg.stride": (stride, stride),
    }


def _backbone(recipe: Mapping[str, Any], is_photo: bool) -> dict[str, Any]:
    if recipe["backbone"] == OWN:
        return {}
    wishes = {name: recipe[name] for name in ("pretrained", "crop", "coarsest") if name in recipe}
    model = model_around(recipe["backbone"], **wishes)
    if not is_photo:  # other images are scaled by their own statistics
        model.pop("data_preprocessor", None)
    settings = {"model.backbone": model.pop("backbone")}
    return settings | {
        f"model.{part}.{k}": v for part, own in model.items() for k, v in own.items()
    }


def loader_settings(recipe: Mapping[str, Any]) -> dict[str, dict]:
    """Those of `settings_of` that belong to the machine."""
    workers = {f"{split}_dataloader.num_workers": recipe["workers"] for split in ("train", "val")}
    return dict(workers=workers, cache_mb={"SegFolders.cache_mb": recipe["cache_mb"]})


def settings_of(recipe: Mapping[str, Any], data: DataFacts, is_photo: bool) -> dict[str, dict]:
    """For each part but the number of steps, the values that it gives to dotted keys.

    A key that starts with a type's name means all pipeline steps or data sets of that type.
    """
    loop = "TimedTrainLoop" if recipe["minutes"] else "GuardedTrainLoop"
    backbone_share = round(recipe["backbone_lr"] / recipe["lr"], 8)
    no_views: dict = {} if recipe["mirror"] else {"tta.ratios": ()}  # --tta would mirror
    is_muon = recipe["optimizer"] == "MuonAdamW"
    momentum = {"optim_wrapper.optimizer.momentum": 0.9} if is_muon else {}
    return dict(
        scale=_resizing(recipe, data),
        same_view=_resizing(recipe, data),
        crop=_windows(recipe),
        mirror={"RandomView.mirror": recipe["mirror"], **no_views},
        turn={"RandomView.turn": recipe["turn"]},
        zoom={"RandomView.zoom": recipe["zoom"]},
        lighting={"RandomLighting.strength": recipe["lighting"]},
        focus={"RandomView.focus_prob": recipe["focus"]},
        half={"optim_wrapper.type": "GuardedOptimWrapper", "optim_wrapper.dtype": recipe["half"]},
        minutes={"train_cfg.type": loop, "train_cfg.minutes": recipe["minutes"] or ABSENT},
        backbone=_backbone(recipe, is_photo),
        channels={"model.decode_head.channels": recipe["channels"]},
        optimizer={"optim_wrapper.optimizer.type": recipe["optimizer"], **momentum},
        lr={"optim_wrapper.optimizer.lr": recipe["lr"]},
        backbone_lr={"optim_wrapper.paramwise_cfg.backbone_lr_mult": backbone_share},
        batch={"train_cfg.batch_size": recipe["batch"]},
        validation_images={"val_cfg.most_images": recipe["validation_images"]},
        **loader_settings(recipe),
    )
