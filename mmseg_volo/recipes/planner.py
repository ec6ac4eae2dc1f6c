"""The quickstart's plan: a pure function from facts about data and machine to named settings.

Speeds here are rough. They choose among sizes; a run of fixed minutes then follows the clock.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmseg_volo.recipes.machine import Machine
from mmseg_volo_lite.images.reading import ImageFormat
from mmseg_volo_lite.prepare.measuring import ClassShape, DataFacts

# Estimates of the microseconds that one core with bfloat16 takes to train on one pixel.
_COSTS = dict(
    convnet_pico=0.35, convnet_nano=0.5, convnet_micro=1.3, convnet_tiny=5, volo_pico=1,
    transnext_pico=2, transnext_micro=7, transnext_tiny=10, transnext_small=18, transnext_base=26,
    volo_d1=6, volo_d2=11, volo_d3=16, volo_d4=32, volo_d5=50, own=7,
)  # fmt: skip
_COST_OF_OTHERS = 1.2
_FROM_SCRATCH = ("convnet_pico", "convnet_nano", "convnet_micro", "convnet_tiny")
_GPU_STEP_SECONDS = 0.04  # Python needs this long, however fast the card
_LEANS = 0.6  # of a class to one side of the images


class Plan:
    """Each setting and the reason for it. A setting that is given stays, and others follow it."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        self.recipe: dict[str, Any] = {}
        self.reasons: dict[str, str] = {}  # of those that were not given

    def choose(self, name: str, value: Any, reason: str) -> Any:
        """Returns the value that holds."""
        if name not in self.given:
            self.reasons[name] = reason
        self.recipe[name] = self.given.get(name, value)
        return self.recipe[name]


def _objects(data: DataFacts) -> dict[str, ClassShape]:
    """The classes without a background that covers most of the images."""
    return {name: own for name, own in data.classes.items() if own.share < 0.6} or data.classes


def _speed(machine: Machine, half: bool) -> float:
    """In cores with bfloat16. A card's memory is all that is known of its speed."""
    one = 4 * machine.gpu_memory or machine.cores**0.75
    return machine.ranks * one * (1 if half else 0.55)


def _multiple(value: float, unit: int) -> int:
    return max(round(value / unit), 1) * unit


def _plan_view(plan: Plan, data: DataFacts, machine: Machine) -> None:
    """The scale and the crop."""
    objects, short, long = _objects(data), min(data.typical), max(data.typical)
    thinnest = min(objects, key=lambda name: objects[name].thickness)
    thickness = objects[thinnest].thickness
    smallest_crop, largest_crop = (256, 512) if machine.gpu_memory else (96, 160)
    # A class is learnt best at 8 pixels or more, and survives at 2.3.
    ample, least = (min(pixels / thickness, 1) for pixels in (8, 2.3))
    # Thin things are told apart by their width alone, and thick ones by their whole shape.
    needs = {name: min(own.extent, 16 * own.thickness) for name, own in objects.items()}
    widest = max(needs, key=needs.__getitem__)
    roomy = 2.5 * largest_crop / needs[widest]  # the scale at which a crop shows enough of it
    scale = max(min(ample, roomy), least, min(2 * smallest_crop / short, 1))
    reason = f"the thinnest class, {thinnest}, is {thickness:.1f} pixels thick"
    if long * scale < 64:
        scale, reason = math.ceil(64 / long), f"the images are only {long} pixels long"
    scale = plan.choose("scale", float(f"{scale:.2g}"), reason)
    sizes = "no sign that" if data.same_view else "signs that"
    plan.choose(
        "same_view", data.same_view, f"the labels give {sizes} a larger image is a wider view"
    )

    needed = np.clip(needs[widest] * scale, smallest_crop, largest_crop)
    reason = f"{widest} takes {needs[widest] * scale:.0f} pixels to recognise at this scale"
    if short * scale < needed:
        needed, reason = max(short * scale, 64), "that is about a whole image"
    plan.choose("crop", _multiple(needed, 32), reason)


def _plan_augmentation(plan: Plan, data: DataFacts, images: ImageFormat) -> None:
    objects = _objects(data)
    left = [name for name, own in objects.items() if own.right < -_LEANS]
    right = [name for name, own in objects.items() if own.right > _LEANS]
    sided = f"{left[0]} keeps left and {right[0]} right" if left and right else ""
    plan.choose("mirror", not sided, sided or "no two classes keep to opposite sides")
    upright = [
        f"{name} keeps to the {'bottom' if own.below > 0 else 'top'}"
        for name, own in data.classes.items()
        if abs(own.below) > _LEANS
    ]
    reason = next(iter(upright), sided)
    plan.choose("turn", not reason, reason or "no class keeps to the top or the bottom")
    plan.choose("zoom", 1.35, "new images will not have quite the same scale")
    is_deep = images.dtype != "uint8"
    reason = "values of over 8 bits may be measurements" if is_deep else "exposure varies"
    plan.choose("lighting", 0.0 if is_deep else 0.15, reason)
    rarest = min(objects, key=lambda name: objects[name].share)
    plan.choose("focus", 0.7, f"{rarest} covers {objects[rarest].share:.2%} of the pixels")


def _sensible_minutes(data: DataFacts, machine: Machine, scale: float, speed: float) -> float:
    """About what a small model needs for 300 passes over the pixels."""
    pixels = data.images * math.prod(data.typical) * scale**2
    cost = _COSTS["transnext_tiny" if machine.gpu_memory else "convnet_nano"]
    limits = (5, 120) if machine.gpu_memory else (10, 40)
    return float(np.clip(300 * pixels * cost / 1e6 / speed / 60, *limits))


def _plan_model(
    plan: Plan, data: DataFacts, machine: Machine, minutes: float, speed: float
) -> None:
    work = 60e6 * minutes * speed  # microseconds of one core
    pretrained = plan.choose("pretrained", True, "ImageNet's weights make up for few images")
    if not pretrained:
        # A model that costs twice as much for each pixel also needs twice as many pixels.
        affordable = [name for name in _FROM_SCRATCH if _COSTS[name] ** 2 * 7e8 <= work]
        backbone = max(affordable, key=_COSTS.__getitem__, default=_FROM_SCRATCH[0])
        reason = f"the largest that learns from random weights in {minutes:.3g} minutes"
    elif machine.gpu_memory >= 32 and data.images >= 1000:
        backbone = "transnext_base" if data.images >= 10_000 else "transnext_small"
        reason = f"for {data.images} images on a card of {machine.gpu_memory:.0f} GB"
    elif machine.gpu_memory >= 6:
        backbone, reason = "transnext_tiny", f"for a card of {machine.gpu_memory:.0f} GB"
    else:
        backbone, reason = "transnext_micro", "the quickest of ours that has ImageNet's weights"
    backbone = plan.choose("backbone", backbone, reason)
    if backbone not in _COSTS:
        reason = "on a CPU, the last stage costs more than it adds"
        if machine.gpu_memory:
            reason = "a GPU has time for all stages"
        plan.choose("coarsest", 32 if machine.gpu_memory else 16, reason)
    is_wide = machine.gpu_memory or len(data.classes) > 32
    reason = f"for {len(data.classes)} classes on a {'GPU' if machine.gpu_memory else 'CPU'}"
    plan.choose("channels", 64 if is_wide else 32, reason)


def _plan_optimiser(plan: Plan, machine: Machine) -> None:
    pretrained, backbone = plan.recipe["pretrained"], plan.recipe["backbone"]
    if pretrained and machine.gpu_memory:
        plan.choose("optimizer", "AdamW", "it is the usual one for fine-tuning")
    else:
        plan.choose("optimizer", "MuonAdamW", "it gets further than AdamW in few steps")
    if not pretrained:
        rate = 0.005 * (_COSTS["convnet_nano"] / _COSTS.get(backbone, _COST_OF_OTHERS)) ** 0.5
        rate *= np.clip((3000 / plan.recipe["iters"]) ** 0.5, 1, 3)  # a short run has to hurry
        rate = plan.choose("lr", float(f"{rate:.2g}"), "for this model and this many steps")
        plan.choose("backbone_lr", rate, "the backbone has no ImageNet weights to keep")
        return
    is_muon = plan.recipe["optimizer"] == "MuonAdamW"
    rate = plan.choose("lr", 0.005 if is_muon else 0.001, "the head starts from random weights")
    share = 0.06
    if is_muon:  # attention's weights are more easily spoilt than those of timm's convolutions
        share = 0.02 if backbone in _COSTS else 0.15
    plan.choose("backbone_lr", round(rate * share, 8), "so that the pretrained weights last")


def _plan_steps(
    plan: Plan, data: DataFacts, machine: Machine, minutes: float, speed: float
) -> None:
    cost = _COSTS.get(plan.recipe["backbone"], _COST_OF_OTHERS) + 0.01 * len(data.classes)
    pixels, crop_pixels = 60e6 * minutes * speed / cost, plan.recipe["crop"] ** 2
    # Few, large steps learn less, but tiny ones leave the device idle.
    least = max(2**19 // crop_pixels if machine.gpu_memory else 2**17 // crop_pixels, 4)
    each = int(np.clip(pixels / 10_000 / crop_pixels / machine.ranks, min(least, 16), 16))
    batch = plan.choose("batch", each * machine.ranks, f"{each} crops keep a device busy")
    steps = pixels / batch / crop_pixels
    if machine.gpu_memory:
        steps = min(steps, 60 * minutes / _GPU_STEP_SECONDS)
    reason = f"about {minutes:.0f} minutes here; --minutes or --iters sets another length"
    if plan.recipe["minutes"]:
        reason = "an estimate: the clock decides"
    plan.choose("iters", _multiple(min(steps, 160_000), 100), reason)

    # Predicting a pixel costs a third of training on it. Overlapping windows may double that.
    image_pixels = math.prod(data.typical) * plan.recipe["scale"] ** 2
    image_seconds = (cost * image_pixels / speed + 0.03 * math.prod(data.typical)) / 1e6
    affordable = max(int(0.03 * 60 * minutes / image_seconds), 4 * machine.ranks)
    plan.choose("validation_images", affordable, "at most, to keep validation short")


def machine_parts(machine: Machine) -> dict[str, int]:
    """The parts that follow from the machine alone, and do not bear on the result."""
    workers = min(machine.cores - 1, 8) if machine.gpu_memory else machine.cores // 8
    return dict(workers=workers, cache_mb=_multiple(250 * machine.memory, 100))


def make_plan(
    data: DataFacts, images: ImageFormat, machine: Machine, given: Mapping[str, Any]
) -> Plan:
    """All of a config's `recipe`, with the parts that are `given` as they are."""
    plan = Plan(given)
    _plan_view(plan, data, machine)
    _plan_augmentation(plan, data, images)
    can_halve = bool(machine.gpu_memory or machine.bfloat16)
    reason = "this device is faster in it" if can_halve else "this CPU has no bfloat16"
    speed = _speed(machine, plan.choose("half", can_halve, reason) and can_halve)
    minutes = plan.choose("minutes", None, "the length is a number of steps")
    minutes = minutes or _sensible_minutes(data, machine, plan.recipe["scale"], speed)
    _plan_model(plan, data, machine, minutes, speed)
    _plan_steps(plan, data, machine, minutes, speed)
    _plan_optimiser(plan, machine)
    shares = machine_parts(machine)
    plan.choose("workers", shares["workers"], "by the number of cores")
    plan.choose("cache_mb", shares["cache_mb"], "a quarter of the memory")
    return plan
