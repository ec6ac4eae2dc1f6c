"""All of mmseg_volo that needs no PyTorch: preparing data, scoring, and running exported models."""

from typing import TYPE_CHECKING

from mmseg_volo_lite.errors import UserError

if TYPE_CHECKING:
    from mmseg_volo_lite.predict.predictor import Predictor

__all__ = ["Predictor", "UserError"]


def __getattr__(name: str) -> type:
    """`Predictor` is imported when asked for, so that the other commands start sooner."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mmseg_volo_lite.predict.predictor import Predictor

    return Predictor
