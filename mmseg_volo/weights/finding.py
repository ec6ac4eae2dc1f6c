"""Finding the weights among all else that a training script saves."""

import logging
import re
from collections.abc import Mapping
from typing import TypeGuard

import torch
from mmengine.logging import print_log
from torch import Tensor

from mmseg_volo.weights.unpickling import Placeholder
from mmseg_volo_lite.errors import UserError, listing

Tensors = dict[str, Tensor]

_USUAL_KEYS = (
    *("state_dict", "model", "model_state_dict", "model_state", "model_weights"),
    *("net", "network", "module", "weights", "params"),
)
_AVERAGED = re.compile(r"(^|[^a-z])(ema|swa|avg|averaged?)($|[^a-z])", re.IGNORECASE)
_MAX_DEPTH = 4  # also ends the search in a mapping that holds itself


def needs_code(source: str, name: str) -> UserError:
    """The refusal of a file that is of no use unless the function or class `name` is run."""
    return UserError(
        f"{source} was refused: loading it would run {name}. If you trust the file, load it "
        "yourself and save only its tensors, with torch.save(model.state_dict(), PATH)."
    )


def _own_tensors(content: Mapping) -> Tensors:
    return {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}


def _weight_sets(content: Mapping, depth: int = 0) -> dict[str, Mapping]:
    """Each mapping that holds named tensors, by its path of keys. The likeliest is first."""
    usual: dict[str, Mapping] = {}
    others: dict[str, Mapping] = {}
    keys = [key for key in _USUAL_KEYS if key in content]
    if depth == 0:
        keys += [key for key in content if isinstance(key, str) and key not in _USUAL_KEYS]
    for key in keys:
        if isinstance(content[key], Mapping) and depth < _MAX_DEPTH:
            for place, inner in _weight_sets(content[key], depth + 1).items():
                group = usual if key in _USUAL_KEYS else others
                group[f"{key}/{place}".rstrip("/")] = inner
    if _own_tensors(content):
        others = {"": content} | others
    by_size = sorted(others.items(), key=lambda item: -len(_own_tensors(item[1])))
    return usual | dict(by_size)


def _is_unread(value: object) -> TypeGuard[Placeholder]:
    return isinstance(value, Placeholder) and not value


def check_weights_were_read(checkpoint: Mapping, source: str) -> None:
    """Raise if a placeholder stands where the weights, or some of them, should be."""
    sets = _weight_sets(checkpoint)
    likeliest = next(iter(sets.values()), {})
    suspects = [checkpoint, checkpoint.get("state_dict")]
    suspects += [value for name, value in likeliest.items() if "." in str(name)]
    if not any("." in name for name in _own_tensors(likeliest)):  # no layers were found
        for value in (checkpoint[key] for key in _USUAL_KEYS if key in checkpoint):
            if isinstance(value, Mapping):
                suspects += [value, *value.values()]
    for suspect in suspects:
        if _is_unread(suspect):
            raise needs_code(source, suspect.name)


def _unwrapped(tensors: Tensors, source: str, prefix: str | None = None) -> Tensors:
    """Without what DDP, `torch.compile`, weight averaging and Lightning add to the names."""
    if prefix and any(name.removeprefix("module.").startswith(prefix) for name in tensors):
        return {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    plain: Tensors = {}
    for name, tensor in tensors.items():
        short = re.sub(r"^(module\.)+", "", name.replace("_orig_mod.", ""))
        if short in plain and not _equal(plain[short], tensor):
            raise UserError(f"{source} holds two different tensors for {short}. Save only one.")
        plain[short] = tensor
    plain.pop("n_averaged", None)
    for owner in "model.", "net.", "network.":
        if plain and all(name.startswith(owner) for name in plain):
            return _unwrapped({name.removeprefix(owner): t for name, t in plain.items()}, source)
    return plain


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _are_rivals(first: Tensors, second: Tensors) -> bool:
    """Whether these are different values for mostly the same layers."""
    shared = first.keys() & second.keys()
    return 2 * len(shared) > len(first) and not all(_equal(first[n], second[n]) for n in shared)


def tensors_of(checkpoint: Mapping, source: str, prefix: str | None = None) -> Tensors:
    """The weights, from wherever the common training scripts put them.

    Of two different sets, `state_dict` or `model` is taken before its running average, and the log
    says so. Any other pair is refused. Names that start with `prefix` keep it.
    """
    sets = {
        place: _unwrapped(_own_tensors(content), source, prefix)
        for place, content in _weight_sets(checkpoint).items()
    }
    if not sets:
        for value in checkpoint.values():
            if _is_unread(value):
                raise needs_code(source, value.name)
        raise UserError(f"{source} holds no weights, only: {listing(list(checkpoint))}.")
    (chosen, tensors), *others = sets.items()
    for place, other in others:
        # MMEngine's EMAHook has already chosen: it swaps the average into `state_dict`.
        swapped = place == "ema_state_dict" and "steps" in other
        if swapped or not _are_rivals(tensors, other):
            continue
        if chosen not in ("state_dict", "model") or not _AVERAGED.search(place):
            raise UserError(
                f"{source} holds two different sets of weights, under {chosen!r} and {place!r}. "
                "Save the one that you want in a file of its own, with torch.save."
            )
        message = f"Taking {chosen!r} from {source}, and not the average under {place!r}."
        print_log(message, "current", logging.WARNING)
    return tensors
