"""From a backbone's name, ours or timm's, to its config and to what the detail head must know."""

from difflib import get_close_matches
from typing import Any

import torch
from mmengine.config import Config

from mmseg_volo.backbones import convnet, transnext, volo
from mmseg_volo.backbones.timm_pyramid import ON_THE_HUB, import_timm
from mmseg_volo.recipes.catalogue import config_path
from mmseg_volo_lite.errors import UserError

_FAMILIES: dict[str, dict] = dict(convnet=convnet.SIZES, transnext=transnext.SIZES, volo=volo.SIZES)
OURS = [f"{family}_{size}" for family, sizes in _FAMILIES.items() for size in sizes]


def has_weights(name: str) -> bool:
    """Whether ImageNet weights are published for this backbone."""
    return name not in OURS or not (name.startswith("convnet") or name.endswith("pico"))


def _ours(name: str, crop: int) -> dict[str, Any]:
    family, size = name.split("_")
    backbone: dict[str, Any] = {}
    if has_weights(name):
        backbone = Config.fromfile(config_path(f"{name}_segformer_ade20k")).model.backbone.to_dict()
        backbone["drop_path_rate"] /= 3  # that rate is for 160,000 steps
    if family == "convnet":
        backbone |= dict(type="ConvNet", arch=size)
        maps = dict(enumerate(zip(convnet.SIZES[size].widths, (2, 4, 8, 16))))
    elif family == "volo":
        backbone |= dict(type="VOLO", arch=size)
        maps = {0: (volo.SIZES[size].width, 8), 3: (2 * volo.SIZES[size].width, 16)}
    else:
        backbone |= dict(type="TransNeXt", arch=size, img_size=crop)
        widths = (transnext.SIZES[size].width * 2**stage for stage in range(4))
        maps = dict(enumerate(zip(widths, transnext.STRIDES)))
    return dict(backbone=backbone, decode_head=_head_on(maps))


def _head_on(maps: dict[int, tuple[int, int]]) -> dict[str, list[int]]:
    """`maps` has the width and the stride of each one that is used, by its index."""
    widths, strides = map(list, zip(*maps.values()))
    return dict(in_index=list(maps), in_channels=widths, strides=strides)


def _timm_pyramid(name: str) -> Any:
    """The network without any memory, if it has a pyramid for images of any size."""
    timm = import_timm(f"--backbone {name}")
    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        close = get_close_matches(name, [*OURS, *timm.list_models(include_tags=True)], 1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(f"--backbone {name} is neither timm's nor one of {', '.join(OURS)}.{hint}")
    try:
        with torch.device("meta"):
            network = timm.create_model(name, features_only=True).eval()
            network(torch.empty(1, 3, 104, 72))
    except (AssertionError, RuntimeError, TypeError) as error:
        raise UserError(
            f"--backbone {name} gives no feature pyramid for images of any size ({error}). Choose "
            "another, such as resnet50 or convnext_tiny."
        ) from error
    return network


def _timms(name: str, pretrained: bool, coarsest: int) -> dict[str, Any]:
    network = _timm_pyramid(name)
    levels = enumerate(zip(network.feature_info.channels(), network.feature_info.reduction()))
    # Of several maps with one stride, the last.
    by_stride = {
        stride: (index, width) for index, (width, stride) in levels if 1 < stride <= coarsest
    }
    if len(by_stride) < 2:
        raise UserError(f"--backbone {name} has maps of one size only. Choose one with a pyramid.")
    indices = [index for index, _ in by_stride.values()]
    backbone: dict = dict(type="TimmPyramid", arch=name.partition(".")[0], out_indices=indices)
    maps = dict(enumerate((width, stride) for stride, (_, width) in by_stride.items()))
    model: dict[str, Any] = dict(backbone=backbone, decode_head=_head_on(maps))
    if pretrained:
        backbone["init_cfg"] = dict(type="Pretrained", checkpoint=ON_THE_HUB + name)
        scaling = {key: network.pretrained_cfg[key] for key in ("mean", "std")}
        model["data_preprocessor"] = {k: [round(255 * x, 3) for x in v] for k, v in scaling.items()}
    return model


def model_around(name: str, *, pretrained: bool, crop: int, coarsest: int = 32) -> dict[str, Any]:
    """The settings of a config's `model` that follow from its backbone.

    Args:
        coarsest: the stride of the last map that is taken from one of timm's networks.
    """
    if name not in OURS:
        return _timms(name, pretrained, coarsest)
    if pretrained and not has_weights(name):
        raise UserError(f"No pretrained weights exist for {name}. Add --from-scratch.")
    model = _ours(name, crop)
    if not pretrained:
        model["backbone"].pop("init_cfg", None)
    return model
