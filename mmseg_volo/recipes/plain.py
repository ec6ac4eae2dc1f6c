"""Any config as plain data, with one spelling for each part's name.

A pure-Python config holds classes and other imported objects. A run's `config.py` cannot, and the
rest of this package knows parts by their registered names.
"""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.config.lazy import LazyAttr, LazyObject
from mmengine.registry import Registry
from mmseg import registry

from mmseg_volo_lite.errors import UserError

_DATA = (type(None), int, float, str, bytes, os.PathLike, np.generic, np.ndarray, range, set, slice)
# These register their parts by themselves. A user's class keeps its module, so that it is imported.
_LIBRARIES = ("mmcv.", "mmengine.", "mmseg.", "mmseg_volo.", "torch.optim.")


def _registered_name(path: str) -> str:
    """`FCNHead` for `mmseg.models.FCNHead` or `mmseg.FCNHead`. Other names stay as they are."""
    return _look_up(path) if path.startswith(_LIBRARIES) else path


@cache
def _look_up(path: str) -> str:
    module, _, name = path.rpartition(".")
    for parts in vars(registry).values():
        if isinstance(parts, Registry) and parts.parent is not None:
            parts.import_from_location()
            part = parts.module_dict.get(name) or parts.parent.module_dict.get(name)
            if part and part.__module__.startswith(module):
                return name
    return path


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, LazyAttr | LazyObject):
        value = value.build()
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, f"{key}.{place}") for place, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if key == "optim_wrapper.dtype" and isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if key.endswith((".type", "_type", ".constructor")):
        if _is_importable(value):
            value = f"{value.__module__}.{value.__qualname__}"
        if isinstance(value, str):
            return _registered_name(value)
    if key.endswith("collate_fn") and _is_importable(value):
        return dict(type=_plain(value, f"{key}.type"))
    if not isinstance(value, _DATA):
        raise UserError(
            f"The config's {key} is {value!r}, which the run's config.py cannot hold. Use plain "
            "data, or the `type` of a class that can be imported."
        )
    return value


def _is_importable(value: Any) -> bool:
    """Whether this is a class or a function at the top level of a module."""
    return getattr(value, "__qualname__", "").isidentifier() and bool(value.__module__)


def plain_content(cfg: Config) -> dict[str, Any]:
    """A copy of the config's settings, in which no two entries are the same object."""
    # A file's own functions, classes and aliases of classes are no settings.
    content = {
        key: _plain(value, key)
        for key, value in cfg._to_lazy_dict().items()
        if not callable(cfg[key])
    }
    if "model" in content and not content.get("default_scope"):
        content["default_scope"] = "mmseg"  # where the registered names are looked up
    return content
