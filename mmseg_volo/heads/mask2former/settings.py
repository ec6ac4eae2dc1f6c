"""The stock head takes any of MMDetection's parts. This one refuses by name what it lacks."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from mmseg_volo_lite.errors import UserError

Settings = Mapping[str, Any]


def kind_of(settings: Settings) -> str:
    """A part's `type`, without its package."""
    kind = settings.get("type", "")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def without(name: str, given: Settings | None, **fixed: Any) -> dict[str, Any]:
    """The settings under `name`, less those that can have only their `fixed` value."""
    rest = {key: value for key, value in (given or {}).items() if key != "_scope_"}
    if "type" in rest:
        rest["type"] = kind_of(rest)
    for key, only in fixed.items():
        if (value := rest.pop(key, only)) != only:
            raise UserError(f"The Mask2Former head's {name}.{key} must be {only!r}, not {value!r}.")
    return rest


def values_of(name: str, given: Settings, **defaults: Any) -> list[Any]:
    """The values of the keys in `defaults`, in their order. `given` may have no others."""
    if unknown := sorted(given.keys() - defaults.keys()):
        raise UserError(f"The Mask2Former head's {name} takes no {unknown[0]}. Remove it.")
    for key, value in given.items():
        if isinstance(defaults[key], float) and not (
            isinstance(value, int | float) and 0 <= value < math.inf
        ):
            raise UserError(f"The Mask2Former head's {name}.{key}={value!r} must be from 0 up.")
    return [given.get(key, default) for key, default in defaults.items()]


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raise unless it is a whole number, and large enough."""
    if not isinstance(value, Integral) or int(value) < least:
        raise UserError(
            f"The Mask2Former head's {name}={value!r} must be a whole number from {least} up."
        )


def check_follow(leader: str, value: int, followers: Mapping[str, tuple[int, int]]) -> None:
    """Raise unless each of these settings is as `leader` needs it: (its value, the needed one)."""
    wrong = [f"{key}={needed}" for key, (found, needed) in followers.items() if found != needed]
    if wrong:
        raise UserError(f"With {leader}={value}, the Mask2Former head needs {', '.join(wrong)}.")
