"""Loading weights into a model whole, or not at all."""

import logging
from collections.abc import Mapping

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from mmseg_volo_lite.errors import UserError, listing


def check_fit(model: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    """Raise unless `tensors` are exactly the model's, and finite."""
    wanted = model.state_dict()
    common = [name for name in wanted if name in tensors]
    faults = {
        "missing": [n for n in wanted if n not in tensors and "num_batches_tracked" not in n],
        "unexpected": [name for name in tensors if name not in wanted],
        "of another shape": [
            f"{name} is {tuple(tensors[name].shape)}, not {tuple(wanted[name].shape)}"
            for name in common
            if tensors[name].shape != wanted[name].shape
        ],
        "not finite": [name for name in common if not tensors[name].float().sum().isfinite()],
    }
    lines = [f"{len(names)} {kind}: {listing(names, 4)}" for kind, names in faults.items() if names]
    if not lines:
        return
    advice = (
        "Check that the config and the checkpoint are of the same model. A run's own config, with "
        "its flags applied, is config.py in its work dir."
    )
    for name in common:
        if name.endswith("pos_embed") and tensors[name].shape[1:3] != wanted[name].shape[1:3]:
            advice = f"Set the backbone's pretrain_size={16 * tensors[name].shape[1]}."
    raise UserError("\n  ".join([f"{source} does not fit the model. Tensors:", *lines, advice]))


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    """Copy `tensors` into the model, or raise and leave it as it was."""
    check_fit(model, tensors, source)
    model.load_state_dict(tensors, strict=False)


def adapt_any_stem(tensors: dict[str, Tensor], name: str, bands: int) -> None:
    """Like `adapt_stem`, from any number of bands. Those of unknown meaning count as grey."""
    if name in tensors and (old := tensors[name].shape[1]) not in (3, bands):
        tensors[name] = tensors[name].sum(1, keepdim=True).repeat(1, bands, 1, 1) / bands
        print_log(
            f"{name} is adapted from {old} input channels to {bands}.", "current", logging.WARNING
        )
    adapt_stem(tensors, name, bands)


def adapt_stem(tensors: dict[str, Tensor], name: str, bands: int) -> None:
    """Fit an RGB stem to `bands` inputs, keeping its response to a grey image.

    `tensors[name]` of (width, 3, k, k) is replaced by one of (width, bands, k, k).
    """
    if name not in tensors or tensors[name].shape[1] != 3 or bands == 3:
        return
    rgb = tensors[name]
    if bands < 3:
        tensors[name] = rgb.sum(1, keepdim=True).repeat(1, bands, 1, 1) / bands
    else:
        # The bands take red, green and blue in turn, and those of one colour share its weights.
        colours = torch.arange(bands) % 3
        shared = rgb / colours.bincount()[:, None, None]
        tensors[name] = shared[:, colours]
    print_log(f"{name} is adapted from 3 input channels to {bands}.", "current", logging.WARNING)
