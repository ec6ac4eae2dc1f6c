"""A config while it is being made, with a record of every value that is not as its file has it."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from mmengine.config import Config

ABSENT: Any = ...  # the value of a key that a config does not have
PLAN = "the plan"
OPTIONS = "--cfg-options"
SPLITS = ("train", "val", "test")


def value_at(cfg: Any, key: str, default: Any = None) -> Any:
    """The value under a dotted key such as `train_pipeline.2.scale`."""
    for part in key.split("."):
        if isinstance(cfg, list | tuple) and part.isdigit() and int(part) < len(cfg):
            cfg = cfg[int(part)]
        elif isinstance(cfg, Config | Mapping) and part in cfg:
            cfg = cfg[part]
        else:
            return default
    return cfg


def entries(cfg: Any, key: str) -> list[str]:
    """The keys of what is under `key`, which may be nothing, one dict or a list of them."""
    value = value_at(cfg, key)
    if isinstance(value, list | tuple):
        return [f"{key}.{index}" for index in range(len(value))]
    return [key] if value else []


def _nested_datasets(cfg: Any, key: str) -> Iterator[str]:
    yield key
    for inner in *entries(cfg, f"{key}.dataset"), *entries(cfg, f"{key}.datasets"):
        yield from _nested_datasets(cfg, inner)


def dataset_keys(cfg: Any, *splits: str, wrappers: bool = False) -> list[str]:
    """The keys of these splits' data sets, inside any wrappers such as `ConcatDataset`."""
    found = []
    for split in splits or SPLITS:
        for outermost in entries(cfg, f"{split}_dataloader.dataset"):
            for key in _nested_datasets(cfg, outermost):
                if wrappers or not value_at(cfg, key).keys() & {"dataset", "datasets"}:
                    found.append(key)
    return found


def head_keys(cfg: Any) -> list[str]:
    """The keys of the model's heads, the main ones first."""
    return [*entries(cfg, "model.decode_head"), *entries(cfg, "model.auxiliary_head")]


def _store(cfg: Config, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    holder: Any = cfg
    for part in parents:
        holder = holder[int(part)] if isinstance(holder, list) else holder.setdefault(part, {})
    if value is ABSENT:
        holder.pop(last, None)
    elif isinstance(holder, list):
        holder[int(last)] = deepcopy(value)
    else:
        holder[last] = deepcopy(value)


def describe(adjustment: Mapping[str, Any]) -> str:
    """One entry of a config's `adjustments`, for people."""
    key, by = adjustment["key"], adjustment["by"]
    if "now" not in adjustment:
        return f"{key} is left out, for {by}."
    now, was = repr(adjustment["now"]), repr(adjustment.get("was"))
    if len(now) + len(was) > 100:
        return f"{key} is set for {by}."
    instead = f", not {was}" if "was" in adjustment else ""
    return f"{key} is {now}{instead}, for {by}."


class Draft:
    """Changes a config, and lists each change in its `adjustments`.

    An entry has the `key`, what it was changed `by`, and its values `was` and `now`; one of the two
    is missing if the key was added or removed. A run's `config.py` keeps the list, so that it can
    be planned again for other data or another length.
    """

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.adjustments: list[dict] = [dict(entry) for entry in cfg.pop("adjustments", [])]
        self._chosen: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """The value under a dotted key."""
        return value_at(self.cfg, key, default)

    def is_chosen(self, key: str) -> bool:
        """Whether the user has set this key, or one that holds it, by name."""
        return any(f"{key}.".startswith(f"{chosen}.") for chosen in self._chosen)

    def _record(self, key: str, was: Any, by: str) -> None:
        now = deepcopy(self.get(key, ABSENT))
        if now != was:
            entry = dict(key=key, by=by, was=was, now=now)
            self.adjustments.append({name: x for name, x in entry.items() if x is not ABSENT})

    def set(self, key: str, value: Any, by: str) -> None:
        """Change a value, unless the user chose it. `ABSENT` removes the key."""
        was = self.get(key, ABSENT)
        if was != value and not self.is_chosen(key):
            _store(self.cfg, key, value)
            self._record(key, was, by)

    def merge(self, key: str, changes: Mapping[str, Any], by: str) -> None:
        """Change the values under `key` as a child config would."""
        for name, value in changes.items():
            inner = f"{key}.{name}".removeprefix(".")
            if not isinstance(value, Mapping):
                self.set(inner, value, by)
            elif value.get("_delete_") or not isinstance(self.get(inner), Mapping):
                self.set(inner, {k: v for k, v in value.items() if k != "_delete_"}, by)
            else:
                self.merge(inner, value, by)

    def choose(self, key: str, value: Any) -> None:
        """Apply one of `--cfg-options`. Nothing changes it afterwards."""
        was = deepcopy(self.get(key, ABSENT))
        if key.rpartition(".")[2].isdigit() and not isinstance(value, Mapping):
            _store(self.cfg, key, value)  # MMEngine can index a list only to reach a dict
        else:
            self.cfg.merge_from_dict({key: deepcopy(value)})
        self._record(key, was, OPTIONS)
        self._chosen.add(key)

    def undo(self, by: str | None = None) -> list[str]:
        """Take back the changes made for one reason, or all. Returns the keys edited since."""
        edited = []
        for entry in reversed(self.adjustments):
            if by in (None, entry["by"]):
                if self.get(entry["key"], ABSENT) != entry.get("now", ABSENT):
                    edited.append(entry["key"])
                elif not self.is_chosen(entry["key"]):
                    _store(self.cfg, entry["key"], entry.get("was", ABSENT))
        self.adjustments = [entry for entry in self.adjustments if by not in (None, entry["by"])]
        return edited

    def freeze(self) -> Config:
        """The finished config, with its `adjustments`."""
        self.cfg.adjustments = self.adjustments
        return self.cfg
