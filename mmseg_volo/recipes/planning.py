"""Filling in a config's `recipe` for its data and this machine, and setting what follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmseg_volo.recipes.draft import ABSENT, PLAN, Draft, dataset_keys, entries
from mmseg_volo.recipes.fitting import DATA
from mmseg_volo.recipes.machine import Machine
from mmseg_volo.recipes.measuring import training_facts
from mmseg_volo.recipes.options import apply_options
from mmseg_volo.recipes.planner import make_plan
from mmseg_volo.recipes.reading import as_draft, pipeline_keys, read_config
from mmseg_volo.recipes.recipe import OF_THE_MACHINE, OWN, check_recipe, settings_of
from mmseg_volo.recipes.text import PIPELINES
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.tables import table_text

_OF_THE_MODEL = ("pretrained", "backbone", "coarsest", "channels")
_OF_THE_VIEW = ("scale", "same_view", "crop")
_SWAPS_THE_MODEL = ("model.backbone.type", "model.backbone.arch", "model.decode_head.type")
_ANCHORS = ("RandomView", "RandomLighting", "ShrinkToFit", "SegFolders")
_YOURS = "as you set it"


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `train` knows besides the config."""

    machine: Machine
    parts: Mapping[str, Any] = field(default_factory=dict)  # of the recipe, given by flags
    resumed: Mapping[str, Any] | None = None  # the recipe of the run that is to be continued


def _places(draft: Draft, key: str) -> list[str]:
    """The dotted keys that one of `settings_of` stands for."""
    kind, _, argument = key.partition(".")
    if kind not in _ANCHORS:
        return [key]
    pipelines = (*PIPELINES, *pipeline_keys(draft.cfg))
    holders = [step for pipeline in pipelines for step in entries(draft.cfg, pipeline)]
    holders += dataset_keys(draft.cfg, "train")
    return [f"{place}.{argument}" for place in holders if draft.get(f"{place}.type") == kind]


def _is_users_own(draft: Draft, shipped: Draft, key: str) -> bool:
    """Whether the config has changed this setting of the quickstart's, or the part that holds it."""
    places, usual = _places(draft, key), shipped.get(_places(shipped, key)[0], ABSENT)
    if not places or any(draft.get(place, ABSENT) != usual for place in places):
        return True
    words = key.split(".")
    kinds = [".".join([*words[:end], "type"]) for end in range(2, len(words))]
    kinds += [f"{words[0]}.type"] * (words[0] != "model")
    return any(draft.get(kind) != shipped.get(kind) for kind in kinds)


def _is_overruled(draft: Draft, key: str, options: Mapping[str, Any]) -> bool:
    places = _places(draft, key)
    return any(f"{place}.".startswith(f"{option}.") for place in places for option in options)


def _implied_parts(draft: Draft, shipped: Draft, options: Mapping[str, Any]) -> dict[str, Any]:
    """The parts that ordinary settings have already decided."""
    parts: dict[str, Any] = {}
    own_model = [
        _is_users_own(draft, shipped, k) for k in ("model.backbone", "model.decode_head.type")
    ]
    if any(own_model) or options.keys() & set(_SWAPS_THE_MODEL):
        parts["backbone"] = OWN
    if (amp := options.get("amp", draft.get("amp"))) is not None:
        parts["half"] = bool(amp)
    length = "train_cfg.max_iters"
    if steps := options.get(length) or (
        draft.get(length) != shipped.get(length) and draft.get(length)
    ):
        parts["iters"] = steps
    return parts


def _kept_parts(written: dict, earlier: dict | None, request: Request) -> dict[str, Any]:
    """Those that are not planned again. `earlier` is the plan's entry in a run's `config.py`."""
    if request.resumed is not None:
        same = {k: v for k, v in request.resumed.items() if k not in OF_THE_MACHINE}
        return same | written
    if not earlier:
        return written
    # The model stays, so that the run's checkpoints fit it.
    planned = {name for name in earlier["why"] if written.get(name) == earlier["now"][name]}
    return {k: v for k, v in written.items() if k not in planned or k in _OF_THE_MODEL}


def _facts(draft: Draft, options: Mapping[str, Any]) -> Any:
    """Of the data as the options will leave them."""
    final = as_draft(draft.cfg)
    about_data = (
        "custom_imports",
        "train_dataloader",
        "train_pipeline",
        "model.decode_head.ignore_",
    )
    apply_options(final, {k: v for k, v in options.items() if k.startswith(about_data)})
    return training_facts(final.cfg)


def _asked_parts(request: Request, options: Mapping[str, Any]) -> dict[str, Any]:
    named = {k.partition(".")[2]: v for k, v in options.items() if k.partition(".")[0] == "recipe"}
    asked = {**request.parts, **named}
    if asked.get("iters") and asked.get("minutes"):
        raise UserError("Give the run's length as --iters or as --minutes, not both.")
    return asked | dict(minutes=None) if "iters" in asked else asked


def plan(draft: Draft, request: Request, options: Mapping[str, Any], new_data: bool) -> int | None:
    """Returns the number of steps that the schedule is to be rescaled to, if any.

    Args:
        options: all of `--cfg-options`. Those for the recipe are applied here, and no others.
    """
    asked, written = _asked_parts(request, options), dict(draft.cfg.recipe)
    check_recipe(written | asked)
    earlier = plan_entry(draft.adjustments)
    if earlier and written | asked == earlier["now"] and not (new_data and request.resumed is None):
        return None
    kept = _kept_parts(written, earlier, request)
    for reason in DATA, PLAN, "--iters":
        draft.undo(reason)
    shipped = read_config("quickstart")
    implied = _implied_parts(draft, shipped, options)
    if implied.get("backbone") and asked.get("backbone", OWN) not in (OWN, kept.get("backbone")):
        raise UserError("The config has a backbone or head of its own, so it takes no --backbone.")
    data, images = _facts(draft, options)
    made = make_plan(data, images, request.machine, implied | kept | asked)
    if unused := asked.keys() - made.recipe.keys():
        raise UserError(f"recipe.{unused.pop()} has no effect on {made.recipe['backbone']}.")

    by_part = settings_of(made.recipe, data, images.is_photo)
    own = {key for keys in by_part.values() for key in keys if _is_users_own(draft, shipped, key)}
    if "amp" in options or isinstance(draft.get("amp"), str):
        own |= {*by_part["half"]}
    if own & {*by_part["scale"]}:  # training and testing must see the images alike
        own |= {key for part in _OF_THE_VIEW for key in by_part[part]}
    for part, settings in by_part.items():
        yours = [key for key in settings if key in own or _is_overruled(draft, key, options)]
        if yours and asked.get(part) is not None and part not in ("backbone", "pretrained"):
            raise UserError(f"recipe.{part} cannot take effect, as you set {yours[0]} yourself.")
        if yours and part in made.reasons:
            made.reasons[part] = f"overruled by your own {yours[0]}"
        for key in (key for key in settings if key not in own):
            for place in _places(draft, key):
                draft.set(place, settings[key], PLAN)
    draft.cfg.recipe = made.recipe
    if request.resumed is not None:
        made.reasons |= {name: "as the run began" for name in kept if name not in asked}
    elif earlier:
        made.reasons |= {
            n: earlier["why"][n] for n in kept.keys() & earlier["why"].keys() - asked.keys()
        }
    entry = dict(key="recipe", by=PLAN, was={}, now=dict(made.recipe), why=made.reasons)
    draft.adjustments.append(entry)
    counts_steps = draft.get("train_cfg.max_iters") or "iters" in asked
    return (
        made.recipe["iters"]
        if counts_steps and made.recipe["iters"] != implied.get("iters")
        else None
    )


def plan_entry(adjustments: list[dict]) -> dict | None:
    """The one that holds the whole recipe, if the config has been planned."""
    return next((e for e in adjustments if (e["by"], e["key"]) == (PLAN, "recipe")), None)


def describe_plan(entry: Mapping[str, Any]) -> str:
    """A table of the recipe's parts and their reasons."""
    rows = [(name, value, entry["why"].get(name, _YOURS)) for name, value in entry["now"].items()]
    table = table_text(
        ("recipe", "", "because"), [row for row in rows if row[1] is not None], "<<<"
    )
    return f"{table}\nChange a part with --cfg-options recipe.NAME=VALUE."
