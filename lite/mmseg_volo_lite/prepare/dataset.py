"""`prepare`: from folders of images and masks to a data set."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import (
    distinct_stems,
    is_vacant,
    new_folder,
    passed_over,
    unread_images,
    write_json,
)
from mmseg_volo_lite.images.decoding import decode, upright
from mmseg_volo_lite.labels.class_table import read_class_table
from mmseg_volo_lite.labels.legend import Legend, infer_legend
from mmseg_volo_lite.labels.mask_survey import Survey
from mmseg_volo_lite.labels.masks import Mask, read_mask
from mmseg_volo_lite.labels.pairing import check_same_size, no_image, no_mask, pair_folders
from mmseg_volo_lite.labels.scheme import DESCRIPTION, IGNORED, Scheme
from mmseg_volo_lite.labels.sources import spell
from mmseg_volo_lite.parallel import all_of
from mmseg_volo_lite.prepare.image_survey import ImageFacts, ImageSurvey, facts_of, fingerprint
from mmseg_volo_lite.prepare.measuring import Tally, measure
from mmseg_volo_lite.tables import table_text


@dataclass
class _Pair:
    image: Path
    mask: Path
    split: str
    name: str = ""
    orientation: int = 1  # the image's
    # Whether the mask was drawn on the image as stored, not upright. None if sizes do not tell.
    as_stored: bool | None = None
    fingerprint: bytes | None = None  # of the image's pixels


def _find_pairs(sources: dict[str, tuple[Path, Path]], notes: list[str]) -> list[_Pair]:
    pairs, faults = [], []
    spare: dict[Path, str] = {}
    for split, (images, masks) in sources.items():
        pairing = pair_folders(images, masks, loosely=True)
        pairs += [_Pair(image, mask, split) for image, mask in pairing.pairs]
        faults += [no_mask(image, masks) for image in pairing.lone_images]
        spare |= {mask: no_image(mask, images) for mask in pairing.lone_masks}
    held_out = {pair.image.resolve() for pair in pairs if pair.split == "val"}
    pairs = [p for p in pairs if p.split == "val" or p.image.resolve() not in held_out]
    if held_out and len(held_out) == len(pairs):
        raise UserError(
            f"--val {sources['val'][0]} holds all the images, leaving none to train on."
        )
    used = {pair.mask for pair in pairs}
    # Spare masks are listed only once every image has its own.
    faults = faults or [fault for mask, fault in spare.items() if mask not in used]
    if faults:
        raise UserError("\n".join([listing(faults, 5, "\n"), *notes]))
    # Sets that number each split from 1 are common, so names need differ only within a split.
    for split in sources:
        members = [pair for pair in pairs if pair.split == split]
        for pair, name in zip(members, distinct_stems([pair.image for pair in members])):
            pair.name = name
    return pairs


def _hold_out(pairs: list[_Pair], fraction: float) -> None:
    """Move a share to "val", by a hash of the name: neither machine nor order changes it."""
    order = sorted(pairs, key=lambda p: hashlib.sha256(p.name.encode(errors="replace")).digest())
    copies: dict[object, list[_Pair]] = {}  # of one image, which stay on one side
    for pair in order:
        copies.setdefault(pair.fingerprint or pair.name, []).append(pair)
    groups = list(copies.values()) if len(copies) > 1 else [[pair] for pair in order]
    wanted = max(round(fraction * len(pairs)), 1)
    for group in groups[:-1]:
        if wanted > 0:
            wanted -= len(group)
            for pair in group:
                pair.split = "val"


def _check_splits_differ(pairs: list[_Pair]) -> None:
    trained_on = {pair.fingerprint: pair.image for pair in pairs if pair.split == "train"}
    faults = [
        f"{pair.image} is the same image as {trained_on[pair.fingerprint]}, which is trained on."
        for pair in pairs
        if pair.split == "val" and pair.fingerprint and pair.fingerprint in trained_on
    ]
    if faults:
        advice = "That would flatter the validation score. Remove one of each, with its mask."
        raise UserError("\n".join([listing(faults, 5, "\n"), advice]))


def _inspect(pair: _Pair) -> tuple[_Pair, ImageFacts, Mask]:
    image, mask = decode(pair.image), read_mask(pair.mask)
    stored = image.pixels.shape[:2]
    shown = upright(image.pixels, image.orientation).shape[:2]
    pair.orientation, pair.fingerprint = image.orientation, fingerprint(image)
    if stored != shown:
        pair.as_stored = mask.shape == stored
    check_same_size(pair.image, stored if pair.as_stored else shown, pair.mask, mask.shape)
    return pair, facts_of(image), mask


def _settle_orientations(pairs: list[_Pair]) -> list[str]:
    """Annotation tools differ in whether they honour EXIF, but one set comes from one tool."""
    turned = [pair for pair in pairs if 1 < pair.orientation <= 8]
    evidence = {pair.as_stored for pair in turned} - {None}
    for pair in turned:
        if pair.as_stored is None and len(evidence) > 1:
            raise UserError(
                f"{pair.image} is turned by its EXIF tag. Some masks follow such tags and some do "
                f"not, and the size of {pair.mask} does not tell. Save that photo without the tag."
            )
    if not turned:
        return []
    for pair in turned:
        if pair.as_stored is None:
            pair.as_stored = True in evidence
    masks = f"{sum(1 for pair in turned if pair.as_stored)} masks drawn without them turn too"
    return [f"{len(turned)} images are stood upright by their EXIF tags; {masks}."]


def _summary(legend: Legend, pixels: np.ndarray) -> str:
    numbers = [*range(len(legend.classes)), IGNORED]
    rows = [
        (
            number,
            name,
            listing([*map(spell, sources)], 4, " "),
            f"{pixels[number] / pixels.sum():.2%}",
        )
        for number, name, sources in zip(numbers, [*legend.classes, "(ignored)"], legend.values)
        if sources
    ]
    return table_text(("label", "class", "source value", "share"), rows, "><<>")


def prepare(
    images: Path,
    masks: Path,
    out: Path,
    *,
    classes: Path | None = None,
    ignore: Sequence[str] = (),
    val: tuple[Path, Path] | None = None,
    val_fraction: float = 0.2,
) -> str:
    """Write the data set to `out`, and return an account of what was inferred.

    Args:
        classes: a class table.
        ignore: values, colours or class names whose pixels are not to be learned or scored.
        val: folders of validation images and masks. Without them, `val_fraction` is held out.
    """
    sources = {"train": (images, masks)} | ({"val": val} if val else {})
    if not is_vacant(out):
        raise UserError(f"{out} exists and is not empty. Remove it, or choose another --out.")
    folders = {folder for both in sources.values() for folder in both}
    for folder in folders:
        if out.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"--out {out} lies inside the source {folder}. Choose another place.")
    table = read_class_table(classes) if classes else []
    if not 0 < val_fraction < 1:
        raise UserError(f"--val-fraction {val_fraction} must lie between 0 and 1.")
    unread = {path for folder in folders if folder.is_dir() for path in unread_images(folder)}
    notes = [passed_over(sorted(unread))] if unread else []
    pairs = _find_pairs(sources, notes)
    if len(pairs) < 2:
        raise UserError(f"{pairs[0].image} is the only image: one must be held out. Cut it up.")

    survey, image_survey = Survey(), ImageSurvey()
    for pair, facts, mask in all_of(_inspect, pairs, "reading"):
        survey.add(pair.mask, mask)
        image_survey.add(pair.image, facts)
    legend, image_format = infer_legend(survey, table, ignore), image_survey.format()
    notes += legend.notes + _settle_orientations(pairs)
    if val:
        _check_splits_differ(pairs)
    else:
        _hold_out(pairs, val_fraction)
    scheme = Scheme.from_meta(dict(classes=legend.classes, palette=legend.palette))

    with new_folder(out) as folder:

        def label_file(pair: _Pair) -> Path:
            return folder / "labels" / pair.split / f"{pair.name}.png"

        def write(pair: _Pair) -> Tally:
            mask = read_mask(pair.mask)
            labels = mask.relabelled([legend.class_of[mark] for mark in mask.marks])
            labels = upright(labels, pair.orientation if pair.as_stored else 1)
            scheme.write_mask(label_file(pair), labels)
            copy = folder / "images" / pair.split / f"{pair.name}{pair.image.suffix}"
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(pair.image, copy)
            return Tally.of(labels)

        pixels = {"train": np.zeros(256, int), "val": np.zeros(256, int)}
        files, tallies = [], []
        for pair, tally in zip(pairs, all_of(write, pairs, "writing"), strict=True):
            pixels[pair.split] += tally.pixels
            if pair.split == "train":
                files.append(label_file(pair))
                tallies.append(tally)
        measured = measure(
            lambda n: scheme.read_labels(files[n]), len(files), scheme.classes, tallies
        )
        description: dict = dict(classes=scheme.classes, palette=scheme.palette)
        description |= dict(train_pixels=pixels["train"][: len(scheme.classes)].tolist())
        origin = replace(legend.sources, turned=any(pair.as_stored for pair in pairs))
        description |= dict(image_format=image_format.to_meta(), sources=asdict(origin))
        write_json(folder / DESCRIPTION, description | dict(measured=measured.to_meta()))

    for split, counts in pixels.items():
        if absent := [name for name, count in zip(legend.classes, counts) if not count]:
            notes.append(f"No {split} mask shows {listing(absent)}.")
    held_out = sum(pair.split == "val" for pair in pairs)
    return "\n".join(
        [
            f"Paired {pairs[0].image.name} with {pairs[0].mask.name}, and so on.",
            _summary(legend, pixels["train"] + pixels["val"]),
            f"Images: {image_format}.",
            *notes,
            f"Wrote {len(pairs) - held_out} training and {held_out} validation pairs to {out}.",
        ]
    )
