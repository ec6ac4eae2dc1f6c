"""The stock head takes any of MMDetection's parts. This one refuses by name what it lacks."""

from collections.abc import Mapping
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


def numbers(name: str, given: Settings, **defaults: Any) -> list[Any]:
    """The values of the keys in `defaults`, in their order. `given` may have no others."""
    if unknown := sorted(given.keys() - defaults.keys()):
        raise UserError(f"The Mask2Former head's {name} takes no {unknown[0]}. Remove it.")
    return [given.get(key, default) for key, default in defaults.items()]


def check_equal(**widths: int) -> None:
    """Raise unless these settings agree. In their names, `__` stands for a dot."""
    if len(set(widths.values())) > 1:
        found = ", ".join(f"{key.replace('__', '.')}={value}" for key, value in widths.items())
        raise UserError(f"These settings of the Mask2Former head must be equal: {found}.")
