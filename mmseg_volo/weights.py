"""Reading checkpoints without running code from them, and loading them whole or not at all."""

import argparse
import ast
import hashlib
import logging
import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import numpy as np
import safetensors.torch
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer, print_log
from torch import Tensor, nn

from mmseg_volo.errors import UserError, listing

_HUB_FILE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/resolve/([^/]+)/([^?]+)")


class DownloadError(UserError):
    """A checkpoint's URL could not be fetched."""


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def _download(url: str) -> Path:
    try:
        if match := _HUB_FILE.match(url):
            from huggingface_hub import hf_hub_download

            repository, revision, name = map(unquote, match.groups())
            return Path(hf_hub_download(repository, name, revision=revision))
        # Named after the whole URL: many different files are called model.pth.
        name = f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{Path(urlparse(url).path).name}"
        path = Path(torch.hub.get_dir(), "checkpoints", name)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
        return path
    except Exception as error:  # each HTTP client has exceptions of its own
        reason = str(error).strip().partition("\n")[0]
        raise DownloadError(f"Could not download {url}: {reason}") from error


def _history_statistic(owner: object, name: str) -> object:
    """Stands in for `getattr`, which MMEngine's log history pickles its methods with."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(f"GLOBAL getattr was asked for {name!r}")
    return getattr(HistoryBuffer, name)


def _harmless_types() -> list[Any]:
    """What MMEngine, MMCV and timm put in checkpoints, beyond torch's own list."""
    rebuilders = np._core.multiarray._reconstruct, np._core.multiarray.scalar  # type: ignore[attr-defined]
    return [
        HistoryBuffer,
        ConfigDict,
        argparse.Namespace,
        defaultdict,
        (_history_statistic, "builtins.getattr"),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bhilBHILefdU"},
        *rebuilders,
        *((f, f"numpy.core.multiarray.{f.__name__}") for f in rebuilders),  # before NumPy 2
    ]


def _is_plain_data(config_text: object) -> bool:
    """Whether MMEngine could read this config without running or importing anything else."""
    literal = (ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.UnaryOp, ast.USub, ast.keyword)
    structure = (ast.Module, ast.Assign, ast.Call, ast.Name, ast.Load, ast.Store)
    if not isinstance(config_text, str) or "{{" in config_text:
        return False
    try:
        tree = ast.parse(config_text)
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        if not all(isinstance(node, literal + structure) for node in ast.walk(tree)) or any(
            (name.id == "dict") != isinstance(name.ctx, ast.Load) for name in names
        ):
            return False
        # Only literals and dict() are left, so evaluating it is safe.
        values: dict[str, Any] = {}
        exec(compile(tree, "<checkpoint>", "exec"), {"__builtins__": {"dict": dict}}, values)
        imports = values.get("custom_imports", {}).get("imports", [])
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError):
        return False
    return "_base_" not in values and imports in ([], ["mmseg_volo"], "mmseg_volo")


def _drop_config_code(checkpoint: dict, source: str) -> None:
    """MMEngine executes a checkpoint's config text on resume, and in some inferencers."""
    hub = checkpoint.get("message_hub")
    for holder in (
        checkpoint.get("meta"),
        hub.get("runtime_info") if isinstance(hub, dict) else None,
    ):
        for key in "cfg", "config":
            if isinstance(holder, dict) and key in holder and not _is_plain_data(holder[key]):
                del holder[key]
                message = f"The config text in {source} is not plain data, so it is ignored."
                print_log(message, "current", logging.WARNING)


def _check_sums(path: Path) -> None:
    """`torch.load` skips the archive's checksums, and so would load flipped bits as weights."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (bad := archive.testzip()):
                raise zipfile.BadZipFile(bad)


def read_checkpoint(source: str | Path, map_location: Any = "cpu") -> dict:
    """The content of a PyTorch or safetensors file, given by path or URL."""
    source = str(source)
    path = _download(source) if is_url(source) else Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"The checkpoint {source} does not exist.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        _check_sums(path)
        with torch.serialization.safe_globals(_harmless_types()):
            checkpoint = torch.load(path, map_location or "cpu", weights_only=True)
    except Exception as error:  # damaged files fail in many ways
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{source} was refused: loading it would run {refused[1]}. If you trust the file, "
                "load it yourself and save only its tensors."
            ) from error
        raise UserError(
            f"{source} is damaged or is no checkpoint ({type(error).__name__}). "
            + (f"Delete {path} to download it again." if is_url(source) else "Use another copy.")
        ) from error
    if not isinstance(checkpoint, dict):
        raise UserError(f"{source} holds a {type(checkpoint).__name__}, not named tensors.")
    _drop_config_code(checkpoint, source)
    return checkpoint


def tensors_of(checkpoint: Mapping, source: str) -> dict[str, Tensor]:
    """The weights, from wherever the common training scripts put them."""
    for key in "state_dict", "model":
        if isinstance(checkpoint.get(key), Mapping):
            return tensors_of(checkpoint[key], source)
    tensors = {
        name.removeprefix("module."): value
        for name, value in checkpoint.items()
        if isinstance(value, Tensor) and isinstance(name, str)
    }
    if not tensors:
        raise UserError(f"{source} holds no weights, only: {listing(list(checkpoint))}.")
    return tensors


def check_fit(model: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    """Raise unless `tensors` are exactly the model's, and finite."""
    wanted = model.state_dict()
    common = [name for name in wanted if name in tensors]
    faults = {
        "missing": [n for n in wanted if n not in tensors and "num_batches_tracked" not in n],
        "unexpected": [name for name in tensors if name not in wanted],
        "of another shape": [
            f"{name} is {tuple(tensors[name].shape)}, not {tuple(wanted[name].shape)}"
            for name in common
            if tensors[name].shape != wanted[name].shape
        ],
        "not finite": [name for name in common if not tensors[name].float().sum().isfinite()],
    }
    lines = [f"{len(names)} {kind}: {listing(names, 4)}" for kind, names in faults.items() if names]
    if not lines:
        return
    advice = (
        "Check that the config and the checkpoint are of the same model. A run's own config, with "
        "its flags applied, is config.py in its work dir."
    )
    for name in common:
        if name.endswith("pos_embed") and tensors[name].shape[1:3] != wanted[name].shape[1:3]:
            advice = f"Set the backbone's pretrain_size={16 * tensors[name].shape[1]}."
    raise UserError("\n  ".join([f"{source} does not fit the model. Tensors:", *lines, advice]))


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    check_fit(model, tensors, source)
    model.load_state_dict(tensors, strict=False)


def adapt_stem(tensors: dict[str, Tensor], name: str, bands: int) -> None:
    """Fit an RGB stem to `bands` inputs, keeping its response to a grey image."""
    if name not in tensors or tensors[name].shape[1] != 3 or bands == 3:
        return
    rgb = tensors[name]
    if bands < 3:
        tensors[name] = rgb.sum(1, keepdim=True).repeat(1, bands, 1, 1) / bands
    else:
        colours = torch.arange(bands) % 3
        tensors[name] = (rgb / colours.bincount()[:, None, None])[:, colours]
    print_log(f"{name} is adapted from 3 input channels to {bands}.", "current", logging.WARNING)


def adapt_for_fine_tuning(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    """The two allowed misfits: another number of classes, and another number of bands."""
    for name, fresh in model.state_dict().items():
        if ".conv_seg." in name and name in tensors and len(tensors[name]) != len(fresh):
            change = f"{len(tensors[name])} classes became {len(fresh)}"
            print_log(f"{name} starts afresh: {change}.", "current", logging.WARNING)
            tensors[name] = fresh
    backbone: Any = model.backbone
    if hasattr(backbone, "stem_name"):
        adapt_stem(tensors, f"backbone.{backbone.stem_name}", backbone.in_channels)
