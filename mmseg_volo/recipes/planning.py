"""Filling in a config's `recipe` for its data and this machine, and setting what follows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmseg_volo.recipes.draft import ABSENT, PLAN, Draft
from mmseg_volo.recipes.fitting import DATA
from mmseg_volo.recipes.machine import Machine
from mmseg_volo.recipes.measuring import training_facts
from mmseg_volo.recipes.ownership import Ownership, places_of
from mmseg_volo.recipes.planner import Plan, machine_parts, make_plan
from mmseg_volo.recipes.recipe import (
    OF_THE_MACHINE,
    OWN,
    check_recipe,
    loader_settings,
    settings_of,
)
from mmseg_volo.recipes.schedule import ITERS, rescale
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.tables import table_text

_OF_THE_MODEL = ("pretrained", "backbone", "coarsest", "channels")
_OF_THE_VIEW = ("scale", "same_view", "crop")
_SWAP_THE_MODEL = ("model.backbone.type", "model.backbone.arch", "model.decode_head.type")
_WEIGHTS = "model.backbone.init_cfg"
_INTERVALS = (
    "train_cfg.val_begin",
    "train_cfg.val_interval",
    "default_hooks.checkpoint.interval",
    "default_hooks.logger.interval",
)
# Ordinary settings that decide a part, so that the other parts can follow them.
_IMPLY = dict(
    iters="train_cfg.max_iters",
    batch="train_cfg.batch_size",
    optimizer="optim_wrapper.optimizer.type",
    lr="optim_wrapper.optimizer.lr",
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What `train` knows besides the config."""

    machine: Machine
    parts: Mapping[str, Any] = field(default_factory=dict)  # of the recipe, given by flags
    resumed: Mapping[str, Any] | None = None  # the recipe of the run that is to be continued
    fine_tuned: Mapping[str, Any] | None = None  # that of the run in `load_from`


def plan_entry(adjustments: list[dict]) -> dict | None:
    """The one that holds the whole recipe as `now`, and the reasons as `why`, if there is one."""
    return next((e for e in adjustments if (e["by"], e["key"]) == (PLAN, "recipe")), None)


def describe_plan(entry: Mapping[str, Any]) -> str:
    """A table of the recipe's parts and their reasons."""
    parts = {name: value for name, value in entry["now"].items() if value is not None}
    rows = [(name, value, entry["why"].get(name, "you set it")) for name, value in parts.items()]
    table = table_text(("recipe", "", "why"), rows, "<<<")
    return f"{table}\nChange a part with --cfg-options recipe.NAME=VALUE."


def _asked_parts(request: Request, options: Mapping[str, Any]) -> dict[str, Any]:
    named = {k.removeprefix("recipe."): v for k, v in options.items() if k.startswith("recipe.")}
    asked = {**request.parts, **named}
    if clash := next((name for name, value in request.parts.items() if asked[name] != value), None):
        raise UserError(f"recipe.{clash}={asked[clash]} contradicts one of the flags. Give one.")
    if asked.get("minutes") and _IMPLY["iters"] in options:
        raise UserError(f"Give the run's length as {_IMPLY['iters']} or as --minutes, not both.")
    if asked.get("iters") and asked.get("minutes"):
        raise UserError("Give the run's length as --iters or as --minutes, not both.")
    return asked | dict(minutes=None) if "iters" in asked else asked


def _kept_parts(written: dict, earlier: dict | None, request: Request) -> dict[str, Any]:
    """Those that are not planned again. `earlier` is the plan's entry in a run's `config.py`."""
    if request.resumed is not None:
        return {k: v for k, v in request.resumed.items() if k not in OF_THE_MACHINE} | written
    if not earlier:
        return {k: v for k, v in (request.fine_tuned or {}).items() if k in _OF_THE_MODEL} | written
    # The model stays, so that the run's checkpoints fit it.
    planned = {name for name in earlier["why"] if written.get(name) == earlier["now"][name]}
    return {k: v for k, v in written.items() if k not in planned or k in _OF_THE_MODEL}


def _implied_parts(users: Ownership) -> dict[str, Any]:
    parts = {name: users.value(key) for name, key in _IMPLY.items()}
    parts["half"] = None if users.value("amp") is None else bool(users.value("amp"))
    has_own_model = users.is_in_config(_WEIGHTS) or any(map(users.value, _SWAP_THE_MODEL))
    parts["backbone"] = OWN if has_own_model else None
    return {name: value for name, value in parts.items() if isinstance(value, int | float | str)}


def _own_keys(draft: Draft, by_part: dict, users: Ownership) -> set[str]:
    """Those that the plan leaves alone. The user's options for a backbone join the planned one."""
    own = {key for keys in by_part.values() for key in keys if users.is_in_config(key)}
    planned = by_part["backbone"].get("model.backbone")
    if planned and not users.is_in_config("model.backbone.arch"):
        own.discard("model.backbone")
        for name, value in draft.cfg.model.backbone.items():
            if users.is_in_config(f"model.backbone.{name}"):  # such as with_cp
                planned[name] = value
    if isinstance(users.value("amp"), str):
        own |= {*by_part["half"]}
    if own & {*by_part["scale"]}:  # training and testing must see the images alike
        own |= {key for part in _OF_THE_VIEW for key in by_part[part]}
    return own


def _apply(
    draft: Draft, plan: Plan, by_part: dict, own: set[str], users: Ownership, asked: Mapping
) -> None:
    """Set what the parts stand for, except for the keys that are the user's own."""
    for part, settings in by_part.items():
        yours = [key for key in settings if key in own or users.is_in_options(key)]
        if yours and asked.get(part) is not None and part not in ("backbone", "half"):
            raise UserError(f"recipe.{part} cannot take effect, as you set {yours[0]} yourself.")
        if yours and part in plan.reasons:
            plan.reasons[part] = f"but your own {yours[0]} wins"
        for key, value in settings.items():
            for place in [] if key in own else places_of(draft, key):
                draft.set(place, value, PLAN)


def _follow_machine(draft: Draft, earlier: dict, machine: Machine) -> None:
    """A run's config keeps its plan, but not the last machine's workers and memory."""
    parts = machine_parts(machine)
    for part, settings in loader_settings(parts).items():
        if part not in earlier["why"]:  # the user chose it
            continue
        for place in (place for key in settings for place in places_of(draft, key)):
            if draft.get(place) == earlier["now"][part]:
                draft.set(place, parts[part], PLAN)
        draft.cfg.recipe[part] = parts[part]
        earlier["now"] = {**earlier["now"], part: parts[part]}


def _set_length(draft: Draft, iters: int, users: Ownership, is_asked: bool) -> None:
    """`--iters` rescales all that counts steps. The plan's own length leaves the user's alone."""
    if is_asked:
        rescale(draft, iters)
        return
    has_own_schedule = users.value(_IMPLY["iters"]) or users.is_in_config("param_scheduler")
    if draft.get(_IMPLY["iters"]) and not has_own_schedule:
        own = {key for key in _INTERVALS if users.is_in_config(key)}
        rescale(draft, iters, is_fixed=lambda key: key in own)


def fill_in(draft: Draft, request: Request, options: Mapping[str, Any], new_data: bool) -> None:
    """Plan the recipe, and change the config to match.

    Args:
        options: all of `--cfg-options`. Those for the recipe are applied here, and no others.
    """
    asked, written = _asked_parts(request, options), dict(draft.cfg.recipe)
    earlier, is_resumed = plan_entry(draft.adjustments), request.resumed is not None
    before = earlier["now"] if earlier else {}
    wanted = {k: v for k, v in written.items() if v != before.get(k, ABSENT)} | asked
    check_recipe(wanted)
    if earlier and written | asked == before and (is_resumed or not new_data):
        _follow_machine(draft, earlier, request.machine)
        return
    for reason in DATA, PLAN, ITERS:
        draft.undo(reason)
    users = Ownership(draft, options, is_a_runs=bool(earlier))
    kept, implied = _kept_parts(written, earlier, request), _implied_parts(users)
    given = implied | kept | asked
    if "backbone" in implied and given["backbone"] not in (OWN, before.get("backbone")):
        raise UserError("The config has a backbone or head of its own, so it takes no --backbone.")
    data, images = training_facts(draft.cfg, options)
    plan = make_plan(data, images, request.machine, given)
    if unused := wanted.keys() - plan.recipe.keys():
        raise UserError(f"recipe.{unused.pop()} has no effect on {plan.recipe['backbone']}.")
    by_part = settings_of(plan.recipe, data, images.is_photo)
    own = _own_keys(draft, by_part, users)
    _set_length(draft, plan.recipe["iters"], users, is_asked="iters" in wanted)
    _apply(draft, plan, by_part, own, users, wanted)

    for name in (kept.keys() & plan.recipe.keys()) - wanted.keys():
        if not earlier or name in earlier["why"]:
            plan.reasons[name] = "as in the earlier run"
    draft.cfg.recipe = plan.recipe
    entry = dict(key="recipe", by=PLAN, was={}, now=dict(plan.recipe), why=plan.reasons)
    draft.adjustments.append(entry)
