"""The config text in a checkpoint, which MMEngine would run as Python and then build from."""

import ast
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from mmengine.config.utils import MODULE2PACKAGE
from mmengine.logging import print_log
from mmengine.registry import FUNCTIONS, Registry
from mmseg.registry import (
    DATA_SAMPLERS,
    DATASETS,
    METRICS,
    MODELS,
    TASK_UTILS,
    TRANSFORMS,
    VISUALIZERS,
)

from mmseg_volo_lite.errors import UserError

# Keys whose values MMEngine looks up in a registry, and imports if they are not there.
_NAMING_KEYS = ("type", "resize_type", "collate_fn")
# Keys that choose other programs to read files with, or to send results to.
_BACKEND_KEYS = ("backend_args", "file_client_args", "decode_backend")
# Mask2Former's stock settings name these. Our head reads them without MMDetection.
_OF_MASK2FORMER = [
    f"mmdet.{name}"
    for name in (
        *("MSDeformAttnPixelDecoder", "CrossEntropyLoss", "DiceLoss", "MaskPseudoSampler"),
        *("HungarianAssigner", "ClassificationCost", "CrossEntropyLossCost", "DiceCost"),
    )
]

_ADVICE = "Give the model's config file as well, if you have one that you trust."
# A data set only reads the files that these name.
_DATA_KEYS = ("data_root", "img_path", "seg_map_path", "ann_file", "img_suffix", "seg_map_suffix")


def _value_of(node: ast.expr | None) -> Any:
    """Evaluate literals, `dict(key=...)` and `float('inf')`. All else raises ValueError."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=items) if all(
            item.arg for item in items
        ):
            return {item.arg: _value_of(item.value) for item in items}
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(str(text))], keywords=[]):
            return float(text)
        case ast.Dict(keys=keys, values=values):
            return {_value_of(key): _value_of(value) for key, value in zip(keys, values)}
        case ast.List(elts=items):
            return [_value_of(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value_of(item) for item in items)
    return ast.literal_eval(node)  # type: ignore[arg-type]


def plain_data(text: object) -> dict[str, Any] | None:
    """The config's values, if MMEngine could read it without running or importing anything."""
    if not isinstance(text, str) or "{{" in text:  # MMEngine substitutes these before it parses
        return None
    values = {}
    try:
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    values[name] = _value_of(value)
                case _:
                    return None
        imports = (values.get("custom_imports") or {}).get("imports") or []
        imports = [imports] if isinstance(imports, str) else imports
        imports_nothing_new = all(module in sys.modules for module in imports)
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        return None
    return values if imports_nothing_new and "_base_" not in values else None


def _places_of_text(checkpoint: dict) -> Iterator[tuple[dict, str]]:
    """Each mapping and key that holds config text, in the order in which MMEngine looks."""
    hub = checkpoint.get("message_hub")
    runtime_info = hub.get("runtime_info") if isinstance(hub, dict) else None
    for holder in runtime_info, checkpoint.get("meta"):
        for key in "cfg", "config":
            if isinstance(holder, dict) and key in holder:
                yield holder, key


def drop_config_code(checkpoint: dict, source: str) -> None:
    """Remove any config text that is more than plain data."""
    unsafe = [(h, key) for h, key in _places_of_text(checkpoint) if plain_data(h[key]) is None]
    for holder, key in unsafe:
        holder.pop(key, None)
    if unsafe:
        message = f"The config text in {source} runs or imports code, so it is ignored."
        print_log(message, "current", logging.WARNING)


def _is_openmmlab(scope: object) -> bool:
    """Whether this is an installed OpenMMLab package, which a checkpoint may have imported."""
    return scope in MODULE2PACKAGE and find_spec(str(scope)) is not None


def _is_registered(name: object, registries: Sequence[Registry]) -> bool:
    """Whether `Name`, `scope.Name` or `module.Name` is a registered class."""
    if not isinstance(name, str):
        return False
    owner, _, short = name.rpartition(".")
    if _is_openmmlab(owner):
        import_module(f"{owner}.registry")
    in_module = vars(sys.modules[owner]).get(short) if owner in sys.modules else None
    for registry in registries:
        registry.import_from_location()
        root = registry.root
        if not owner and (short in registry.module_dict or short in root.module_dict):
            return True
        for member in root, *root.children.values():
            if owner == member.scope:
                member.import_from_location()
                return short in member.module_dict
            if any(in_module is known for known in member.module_dict.values()):
                return True
    return False


def _is_harmless(key: str, value: object, registries: Sequence[Registry]) -> bool:
    if value is None:
        return True
    if key in _NAMING_KEYS:
        return value in _OF_MASK2FORMER or _is_registered(value, registries)
    if key == "_scope_":
        return _is_openmmlab(value) or f"{value}.registry" in sys.modules
    if not isinstance(value, str):
        return isinstance(value, int | float)
    if key in _DATA_KEYS and DATASETS in registries:
        return "://" not in value
    if key == "class_weight":  # these two formats hold no code, unlike pickle and YAML
        return value.endswith((".npy", ".json")) and "://" not in value
    return not re.search(r"[./\\:]", value)  # a word: no function, file or address


def _unsafe_settings(value: Any, path: str, registries: Sequence[Registry]) -> Iterator[str]:
    key = path.rpartition(".")[2]
    if key in _BACKEND_KEYS and value:
        yield f"{path}={value!r}"
    elif key == "metainfo" and isinstance(value, dict):
        return  # names and colours, which nothing is built from
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _unsafe_settings(item, f"{path}.{name}", registries)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _unsafe_settings(item, path, registries)
    elif not _is_harmless(key, value, registries):
        yield f"{path}={value!r}"


def _without_pretrained(value: Any) -> Any:
    """The checkpoint has all the weights, so nothing is fetched to start from."""
    if isinstance(value, list | tuple):
        return type(value)(map(_without_pretrained, value))
    if not isinstance(value, dict):
        return value
    kept = {key: _without_pretrained(item) for key, item in value.items() if key != "init_cfg"}
    if kept.get("pretrained"):
        kept["pretrained"] = None
    return kept


def _stored_config(checkpoint: dict, source: str) -> dict[str, Any]:
    texts = [holder[key] for holder, key in _places_of_text(checkpoint)]
    config = plain_data(texts[0]) if texts else None
    if not config or "model" not in config:
        raise UserError(f"{source} holds no config that is plain data. {_ADVICE}")
    config["model"] = _without_pretrained(config["model"])
    return config


def _check_harmless(source: str, parts: dict[str, tuple[Any, list[Registry]]]) -> None:
    for path, (part, registries) in parts.items():
        if setting := next(_unsafe_settings(part, path, registries), None):
            raise UserError(
                f"The config in {source} was refused for {setting}. A checkpoint may name "
                f"registered classes, but no other code, and no files or addresses. {_ADVICE}"
            )


def config_for_testing(checkpoint: dict, source: str) -> dict[str, Any]:
    """The parts of the checkpoint's own config that our commands build from, if they are harmless.

    `work_dir` and `adjustments` come too, unchecked, to be compared and nothing else.
    """
    config = _stored_config(checkpoint, source)
    of_data = [DATASETS, TRANSFORMS, DATA_SAMPLERS, FUNCTIONS]
    registries: dict[str, list[Registry]] = dict(
        model=[MODELS, TASK_UTILS],
        data_preprocessor=[MODELS],
        tta=[MODELS],
        tta_model=[MODELS],
        test_pipeline=[TRANSFORMS],
        tta_pipeline=[TRANSFORMS],
        test_dataloader=of_data,
        val_dataloader=of_data,
        test_evaluator=[METRICS],
    )
    _check_harmless(source, {key: (config.get(key), own) for key, own in registries.items()})
    kept = (*registries, "work_dir", "adjustments", "scaled_for", "balanced_as")
    return {key: config[key] for key in kept if key in config} | dict(default_scope="mmseg")


def config_for_inference(checkpoint: dict, source: str) -> dict[str, Any]:
    """The checkpoint's own config, if all that an inferencer builds from it is harmless.

    Those parts may hold numbers, plain words and the names of registered classes.
    """
    config = _stored_config(checkpoint, source)
    if isinstance(config.get("visualizer"), dict):  # where the training run sent its logs
        config["visualizer"].pop("vis_backends", None)
        config["visualizer"].pop("save_dir", None)
    loader = config.get("test_dataloader") or {}
    built_parts = {
        "model": (config["model"], [MODELS, TASK_UTILS]),
        "visualizer": (config.get("visualizer"), [VISUALIZERS]),
        "test_pipeline": (config.get("test_pipeline"), [TRANSFORMS]),
        "test_dataloader.collate_fn": (loader.get("collate_fn"), [FUNCTIONS]),
        "test_dataloader.dataset.pipeline": (
            loader.get("dataset", {}).get("pipeline"),
            [TRANSFORMS],
        ),
    }
    _check_harmless(source, built_parts)
    return config
