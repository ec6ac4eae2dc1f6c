"""At which size a model sees an image. That is never guessed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.resizing import scaled
from mmseg_volo_lite.predict.spec import Resolution, Size, Spec, TrainedScale

SCALES = ("keep", "fit")
_AMBIGUOUS = 2  # times outside the trained sizes
_SAME_RESOLUTION = 1.05
_MOST_ENLARGEMENT = 8
_FEWEST_PIXELS = 16  # along an image that has shrunk by more than that factor
_LARGEST_WHOLE = 2**22  # pixels, for a model that does not know its images' sizes


@dataclass(frozen=True)
class Scaling:
    """How one image is run."""

    sizes: list[Size]  # of each view
    by_rule: bool  # as validation would resize it
    in_windows: bool
    is_scene: bool = False  # in windows, although the model was validated on whole images


def _spell(size: Sequence[int]) -> str:
    return f"{size[1]}x{size[0]}"


def check_unambiguous(trained: TrainedScale | None, size: Size, name: object) -> None:
    """Refuse an image whose size says that it is unlike those that the model has learnt from."""
    if trained and not trained.is_within(size, _AMBIGUOUS):
        raise UserError(
            f"{name} is {_spell(size)}, but the model was trained on images of about "
            f"{_spell(trained.typical)}. Pass --scale keep if objects have the size in pixels that "
            "they had in training, as in a larger scene. Pass --scale fit if the picture shows as "
            "much as a training image did, with more or fewer pixels."
        )


def _resampling(
    trained: TrainedScale, size: Size, resolution: Resolution, name: object
) -> np.ndarray:
    """The factors that give an image the trained resolution. 1 if it is in the trained range."""
    assert trained.resolution and trained.finest and trained.coarsest
    ranges = zip(resolution, trained.finest, trained.coarsest)
    if all(low / _SAME_RESOLUTION <= own <= high * _SAME_RESOLUTION for own, low, high in ranges):
        return np.ones(2)
    factors = np.divide(resolution, trained.resolution)
    if factors.max() > _MOST_ENLARGEMENT:
        raise UserError(
            f"{name} has pixels of {max(resolution):.3g} m, but the model was trained on "
            f"{max(trained.resolution):.3g} m, which it cannot make up. If the georeferencing is "
            "wrong, pass --scale keep."
        )
    resampled = scaled(size, factors)
    if factors.min() < 1 / _MOST_ENLARGEMENT and max(resampled) < _FEWEST_PIXELS:
        raise UserError(
            f"{name} has pixels of {min(resolution):.3g} m, so at the model's "
            f"{min(trained.resolution):.3g} m it would be only {_spell(resampled)}. If the "
            "georeferencing is wrong, pass --scale keep."
        )
    return factors


def _factors(
    spec: Spec, size: Size, resolution: Resolution | None, scale: str | None, name: object
) -> np.ndarray | None:
    """Down and across; None where the model's own rule applies."""
    trained = spec.trained
    if not trained:
        return np.ones(2) if scale == "keep" else None
    as_in_training = spec.resize.factors(trained.typical)
    if scale == "keep":
        return as_in_training
    if scale == "fit":
        if spec.resize.kind == "stretch":
            return None
        return as_in_training * math.sqrt(math.prod(trained.typical) / math.prod(size))
    if resolution and trained.resolution:
        resampling = _resampling(trained, size, resolution, name)
        is_like_a_tile = (resampling == 1).all() and trained.is_within(size)
        return None if is_like_a_tile else as_in_training * resampling
    if trained.is_like_a_scene(size, _AMBIGUOUS) and not trained.is_within(size):
        return as_in_training
    check_unambiguous(trained, size, name)
    return None


def _is_scene(spec: Spec, seen: Size) -> bool:
    """Whether an image, at the size that the model sees, is too large to be seen whole."""
    if not (trained := spec.trained):
        return math.prod(seen) > _LARGEST_WHOLE
    largest = (trained.short_sides[1], trained.long_sides[1])
    return max(seen) > _AMBIGUOUS * max(scaled(largest, spec.resize.factors(largest)))


def plan_scaling(
    spec: Spec,
    size: Size,
    resolution: Resolution | None,
    scale: str | None,
    ratios: Sequence[float],
    name: object,
) -> Scaling:
    """How to run an image of this size and resolution, in views of these `ratios`."""
    factors = _factors(spec, size, resolution, scale, name)
    if factors is None:
        sizes = [scaled(size, spec.resize.factors(size, ratio)) for ratio in ratios]
        return Scaling(sizes, by_rule=True, in_windows=not spec.whole)
    is_scene = spec.whole and _is_scene(spec, scaled(size, factors))
    sizes = [scaled(size, factors * ratio) for ratio in ratios]
    return Scaling(sizes, by_rule=False, in_windows=is_scene or not spec.whole, is_scene=is_scene)
