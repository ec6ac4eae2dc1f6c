"""A config as Python source in which every string stays a string."""

import math
import os
from collections.abc import Mapping
from keyword import iskeyword
from typing import Any

import numpy as np
from mmengine.config import Config


def _literal(value: Any, indent: str) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        # MMEngine substitutes {{...}} before it parses, and may read in the locale's encoding.
        return ascii(os.fspath(value)).replace("{", r"\x7b")
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    inner = indent + "    "
    if isinstance(value, Mapping):
        if all(
            isinstance(k, str) and k.isascii() and k.isidentifier() and not iskeyword(k)
            for k in value
        ):
            ends, items = ("dict(", ")"), [f"{k}={_literal(v, inner)}" for k, v in value.items()]
        else:
            ends, items = (
                ("{", "}"),
                [f"{_literal(k, inner)}: {_literal(v, inner)}" for k, v in value.items()],
            )
    elif isinstance(value, list | tuple):
        ends = ("[", "]") if isinstance(value, list) else ("(", ")")
        items = [_literal(item, inner) for item in value]
    elif isinstance(value, type):
        return repr(f"{value.__module__}.{value.__qualname__}")
    else:
        return repr(value)
    line = ", ".join(items) + "," * (isinstance(value, tuple) and len(value) == 1)
    if len(line) + len(indent) > 72:
        line = "".join(f"\n{inner}{item}," for item in items) + f"\n{indent}"
    return line.join(ends)


class PlainConfig(Config):
    """MMEngine's own printer breaks on quotes, and takes a second."""

    @property
    def pretty_text(self) -> str:
        return "".join(f"{key} = {_literal(value, '')}\n" for key, value in self.to_dict().items())
