"""VOLO and TransNeXt semantic segmentation. Importing this registers everything with MMEngine."""

import _mmseg_volo_startup
from mmseg_volo.catalogue import config_path
from mmseg_volo.errors import UserError

__all__ = ["Predictor", "UserError", "config_path"]

if not _mmseg_volo_startup.defer_registration:
    from mmseg_volo import registration  # noqa: F401


def __getattr__(name: str) -> type:
    if name != "Predictor":
        raise AttributeError(f"module 'mmseg_volo' has no attribute {name!r}")
    from mmseg_volo.predict import Predictor

    return Predictor
