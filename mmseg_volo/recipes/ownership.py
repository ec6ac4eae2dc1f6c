"""Which of the quickstart's settings the user has made their own, so that the plan leaves them."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmseg_volo.recipes.catalogue import config_path
from mmseg_volo.recipes.draft import ABSENT, Draft, dataset_keys, entries
from mmseg_volo.recipes.reading import ancestors, pipeline_keys, read_config
from mmseg_volo.recipes.text import PIPELINES

_TYPES = ("RandomView", "RandomLighting", "ShrinkToFit", "SegFolders")


def places_of(draft: Draft, key: str) -> list[str]:
    """The dotted keys that a key stands for. One that starts with a type may mean several."""
    kind, _, argument = key.partition(".")
    if kind not in _TYPES:
        return [key]
    pipelines = (*PIPELINES, *pipeline_keys(draft.cfg))
    holders = [step for pipeline in pipelines for step in entries(draft.cfg, pipeline)]
    holders += dataset_keys(draft.cfg, "train")
    return [f"{place}.{argument}" for place in holders if draft.get(f"{place}.type") == kind]


def _leaves(key: str, value: ast.expr) -> Iterator[str]:
    match value:
        case ast.Call(func=ast.Name(id="dict"), keywords=items):
            for item in items:
                yield from _leaves(f"{key}.{item.arg}", item.value)
        case ast.Dict(keys=names, values=values):
            for name, inner in zip(names, values):
                yield from _leaves(f"{key}.{getattr(name, 'value', '')}", inner)
        case _:
            yield key


def _lineage(config: str) -> set[Path]:
    return {Path(file).resolve() for file in (config, *ancestors(config))}


def _spelt_out(config: str) -> Iterator[str]:
    """The keys in the user's own files. Once merged, a value like the base's would not show."""
    for path in _lineage(config) - _lineage(str(config_path("quickstart"))):
        if path.suffix == ".py":
            for statement in ast.parse(path.read_bytes()).body:
                match statement:
                    case ast.Assign(targets=[ast.Name(id=name)], value=value):
                        yield from _leaves(name, value)


def _overlap(one: str, other: str) -> bool:
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


class Ownership:
    """Of a config that has no plan applied.

    Args:
        is_a_runs: it was written by `train`, so it spells out every key.
    """

    def __init__(self, draft: Draft, options: Mapping[str, Any], is_a_runs: bool) -> None:
        self._draft, self._options, self._shipped = draft, options, read_config("quickstart")
        self._spelt_out = [] if is_a_runs else list(_spelt_out(draft.cfg.filename))

    def is_in_config(self, key: str) -> bool:
        """Whether the config sets this key, or swaps the part that holds it for another type."""
        draft, shipped, places = self._draft, self._shipped, places_of(self._draft, key)
        usual = shipped.get(places_of(shipped, key)[0], ABSENT)
        if not places or any(draft.get(place, ABSENT) != usual for place in places):
            return True
        if any(_overlap(place, own) for place in places for own in self._spelt_out):
            return True
        words = key.split(".")
        holders = {".".join(words[:end]) for end in range(1, len(words))} - {"model"}
        return any(draft.get(f"{part}.type") != shipped.get(f"{part}.type") for part in holders)

    def is_in_options(self, key: str) -> bool:
        """Whether one of `--cfg-options` will replace this key's value."""
        places = places_of(self._draft, key)
        return any(f"{place}.".startswith(f"{own}.") for place in places for own in self._options)

    def value(self, key: str) -> Any:
        """What the user has set an ordinary key to. None if they have not."""
        return self._options.get(key, self._draft.get(key) if self.is_in_config(key) else None)
