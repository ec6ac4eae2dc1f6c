"""A config as Python source in which every string stays a string."""

import math
import os
from collections.abc import Mapping
from keyword import iskeyword
from typing import Any

import numpy as np
from mmengine.config import Config

PIPELINES = ("train_pipeline", "test_pipeline")
HEADER = "# Written by mmseg-volo. `adjustments` lists what differs from the config that it read.\n"


def _can_be_keyword(key: object) -> bool:
    return isinstance(key, str) and key.isascii() and key.isidentifier() and not iskeyword(key)


def _literal(value: Any, indent: str, named: Mapping[str, list]) -> str:
    """`named` are lists that are already defined under these names."""
    for name, steps in named.items():
        if isinstance(value, list) and value == steps:
            return name
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        # MMEngine substitutes {{...}} before it parses, and may read in the locale's encoding.
        return ascii(os.fspath(value)).replace("{", r"\x7b")
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    inner = indent + "    "
    if isinstance(value, Mapping):
        texts = {key: _literal(item, inner, named) for key, item in value.items()}
        if all(map(_can_be_keyword, value)):
            ends, items = ("dict(", ")"), [f"{key}={text}" for key, text in texts.items()]
        else:
            ends = ("{", "}")
            items = [f"{_literal(key, inner, named)}: {text}" for key, text in texts.items()]
    elif isinstance(value, list | tuple):
        ends = ("[", "]") if isinstance(value, list) else ("(", ")")
        items = [_literal(item, inner, named) for item in value]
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
        """The config as source, as checkpoints store it."""
        return self._as_source({})

    @property
    def file_text(self) -> str:
        """For people to edit: data sets refer to `train_pipeline` and `test_pipeline` by name."""
        return HEADER + self._as_source({name: self[name] for name in PIPELINES if self.get(name)})

    def _as_source(self, named: Mapping[str, list]) -> str:
        content = self.to_dict()
        first = [*named, *(key for key in content if key not in (*named, "adjustments"))]
        lines = []
        for key in dict.fromkeys([*first, *content]):
            literal = _literal(content[key], "", named if key.endswith("_dataloader") else {})
            lines.append(f"{key} = {literal}\n")
        return "".join(lines)
