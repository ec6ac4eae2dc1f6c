"""The only patches to other packages. (`_mmseg_volo_startup` supplies the missing `mmcv._ext`.)"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mmengine.config.config
import mmengine.runner.checkpoint
from mmengine.config import Config, ConfigDict
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.infer import BaseInferencer
from mmengine.runner.checkpoint import CheckpointLoader
from mmseg.models import losses
from mmseg.models.decode_heads import decode_head
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import OHEMPixelSampler

from mmseg_volo.heads import stock_losses
from mmseg_volo.heads.loss import FusedLossHead
from mmseg_volo.heads.loss_checks import check_losses
from mmseg_volo.recipes.catalogue import config_path
from mmseg_volo.weights import read_checkpoint
from mmseg_volo.weights.stored_config import config_for_inference


def _correct(owner: object, name: str, correction: Callable) -> None:
    """Send calls of a function or a method to `correction(the stock one, *their arguments)`."""
    stock = getattr(owner, name)

    @wraps(stock)
    def corrected(*args: Any, **kwargs: Any) -> Any:
        return correction(stock, *args, **kwargs)

    is_static = isinstance(vars(owner)[name], staticmethod)
    setattr(owner, name, staticmethod(corrected) if is_static else corrected)


# MMEngine's file loader rejects MMEngine's own checkpoints under torch's `weights_only` default,
# and its URL loader unpickles anything. `init_model` and the inferencers go through both.
@CheckpointLoader.register_scheme(prefixes=("", "http://", "https://"), force=True)
def load_from_guarded(filename: str, map_location: Any = None) -> dict:
    return read_checkpoint(filename, map_location)


# `open-mmlab://`, `torchvision://` and the like call the URL loader by its name.
mmengine.runner.checkpoint.load_from_http = load_from_guarded


def _init_inferencer(
    stock: Callable,
    inferencer: Any,
    cfg: ConfigDict,
    weights: str | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Given no config, an inferencer would call any function that the checkpoint's own names."""
    if not cfg and weights is not None:
        checkpoint = CheckpointLoader.load_checkpoint(str(weights), "cpu")
        cfg.update(ConfigDict(config_for_inference(checkpoint, weights)))
    return stock(inferencer, cfg, weights, *args, **kwargs)


_correct(BaseInferencer, "_init_model", _init_inferencer)


def _package_folder(package: str) -> str | None:
    """Where a package is, by its own name (`mmsegmentation`) or its module's (`mmseg`)."""
    modules = {name: module for module, name in MODULE2PACKAGE.items()}
    spec = find_spec(modules.get(package, package))
    return str(Path(spec.origin).parent) if spec and spec.origin else None


def _installed_path(package: str) -> str:
    if folder := _package_folder(package):
        return folder
    raise ModuleNotFoundError(f"{package} is not installed.")


def _find_base(stock: Callable, cfg_path: str, filename: str) -> tuple[str, str | None]:
    """MMEngine knows only OpenMMLab's own packages in `_base_ = ["package::file.py"]`."""
    package, separator, name = cfg_path.partition("::")
    if package != "mmseg_volo" or not separator:
        return stock(cfg_path, filename)
    is_part = name.startswith("_base_/")
    return str(config_path("demo").parent / name if is_part else config_path(name)), None


# MMEngine finds a package's configs with `pkg_resources`, which setuptools no longer includes.
mmengine.config.config.is_installed = lambda package: _package_folder(package) is not None
mmengine.config.config.get_installed_path = _installed_path
_correct(Config, "_get_cfg_path", _find_base)


def _init_head(stock: Callable, head: BaseDecodeHead, *args: Any, **kwargs: Any) -> None:
    """A loss that cannot work would fail at the first step, with no word of the setting."""
    stock(head, *args, **kwargs)
    # A head with its own `loss_by_feat` may give its losses other things than labels.
    if type(head).loss_by_feat in (BaseDecodeHead.loss_by_feat, FusedLossHead.loss_by_feat):
        check_losses(head)


_correct(BaseDecodeHead, "__init__", _init_head)

# Each correction's docstring gives its reason.
_cross_entropy = import_module("mmseg.models.losses.cross_entropy_loss")
_hausdorff = import_module("mmseg.models.losses.huasdorff_distance_loss")
_lovasz = import_module("mmseg.models.losses.lovasz_loss")
_correct(_cross_entropy, "cross_entropy", stock_losses.softmax_cross_entropy)
_correct(_cross_entropy, "binary_cross_entropy", stock_losses.sigmoid_cross_entropy)
_correct(losses.DiceLoss, "forward", stock_losses.dice)
_correct(losses.FocalLoss, "forward", stock_losses.focal)
_correct(losses.OhemCrossEntropy, "forward", stock_losses.ohem_cross_entropy)
_correct(losses.TverskyLoss, "forward", stock_losses.tversky)
_correct(losses.LovaszLoss, "forward", stock_losses.lovasz)
_correct(_lovasz, "lovasz_softmax_flat", stock_losses.lovasz_of_pixels)
_correct(losses.HuasdorffDisstanceLoss, "forward", stock_losses.hausdorff)
_correct(_hausdorff, "hd_loss", stock_losses.hausdorff_of_distances)
_correct(OHEMPixelSampler, "sample", stock_losses.hardest_pixels)
_correct(decode_head, "accuracy", stock_losses.accuracy)


@contextmanager
def launching_on_cpus() -> Iterator[None]:
    """MMEngine's launchers select a GPU for each rank, whatever the backend."""
    with patch("torch.cuda.set_device"):
        yield
