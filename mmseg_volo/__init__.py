"""VOLO and TransNeXt semantic segmentation. Importing this registers everything with MMEngine."""

import _mmseg_volo_startup  # noqa: F401
from mmseg_volo import backbones, compat, heads  # noqa: F401
from mmseg_volo.data import augmentation, datasets, transforms  # noqa: F401
from mmseg_volo.engine import muon, optim, runner, timed_loop  # noqa: F401
from mmseg_volo.recipes.catalogue import config_path
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.predict.predictor import Predictor

__all__ = ["Predictor", "UserError", "config_path"]
