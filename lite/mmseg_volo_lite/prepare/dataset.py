"""`prepare`: from images and their labels to a data set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import distinct_stems, is_vacant, new_folder, passed_over, unread_images
from mmseg_volo_lite.images.reading import ImageFormat
from mmseg_volo_lite.images.scenes import opened_source
from mmseg_volo_lite.images.stacking import check_not_bands
from mmseg_volo_lite.labels.class_table import read_class_table
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme
from mmseg_volo_lite.parallel import all_of
from mmseg_volo_lite.prepare.examples import (
    Classes,
    Example,
    Folders,
    Labeller,
    Wishes,
    settle_orientations,
)
from mmseg_volo_lite.prepare.image_survey import ImageFacts, ImageSurvey, facts_of, fingerprint
from mmseg_volo_lite.prepare.recognising import labeller_for
from mmseg_volo_lite.prepare.splitting import (
    Piece,
    check_splits_differ,
    hold_out_by_name,
    hold_out_by_place,
    tiles_for,
)
from mmseg_volo_lite.prepare.writing import DatasetWriter
from mmseg_volo_lite.tables import table_text


def _check_places(splits: Mapping[str, Folders], out: Path) -> None:
    if not is_vacant(out):
        raise UserError(f"{out} exists and is not empty. Remove it, or choose another --out.")
    for source in chain(*splits.values()):
        if not source.exists():
            raise UserError(f"{source} is not a folder or a file.")
        if out.resolve().is_relative_to(source.resolve()):
            raise UserError(f"--out {out} lies inside the source {source}. Choose another place.")


def _unread(splits: Mapping[str, Folders]) -> list[str]:
    """A note on the files that look like images, but are not read. Labels may be arrays."""
    unread: set[Path] = set()
    for images, labels in splits.values():
        found = {
            path for folder in (images, labels) if folder.is_dir() for path in unread_images(folder)
        }
        unread |= {
            path for path in found if path.suffix != ".npy" or not path.is_relative_to(labels)
        }
    return [passed_over(sorted(unread))] if unread else []


def _inspect(labeller: Labeller) -> ImageFormat:
    """Read every image and check its labels."""
    examples, survey = labeller.examples, ImageSurvey()

    def inspect(example: Example) -> tuple[Example, list[ImageFacts], Any]:
        with opened_source(example.image) as source:
            example.size, example.grid = source.size, source.grid
            example.orientation = source.decoded.orientation
            example.tiles = tiles_for(example, len(examples))
            example.fingerprint = (
                fingerprint(source.decoded) if source.decoded.pixels.size else None
            )
            parts = map(source.read, example.tiles) if example.tiles else [source.decoded]
            return example, [*map(facts_of, parts)], labeller.inspect(example)

    for example, facts, inspected in all_of(inspect, examples, "reading"):
        labeller.add(example, inspected)
        for own in facts:
            survey.add(example.image, own)
    image_format = survey.format()
    if image_format.bands == 1 or image_format.is_photo:
        check_not_bands([x.image for x in examples if x.grid and x.grid == examples[0].grid])
    return image_format


def _name(examples: list[Example]) -> None:
    """Sets that number each split from 1 are common, so names need differ only within a split."""
    for split in "train", "val":
        members = [example for example in examples if example.split == split]
        for example, name in zip(
            members, distinct_stems([x.image for x in members]) if members else ()
        ):
            example.name = name


def _own_split_unused(examples: list[Example], images: Path) -> list[str]:
    inside = (
        x.image.parts[len(images.parts) : -1] for x in examples if x.image.is_relative_to(images)
    )
    names = {part.lower() for parts in inside for part in parts}
    if "train" in names and names & {"val", "valid", "validation"}:
        return ["The images are split afresh. To keep their own split, give it with --val."]
    return []


def _check_both_splits(pieces: list[Piece], labels: Path) -> None:
    if len({piece.split for piece in pieces}) < 2:
        raise UserError(
            f"The labels in {labels} lie in too few places to hold one out for validation. Label "
            "another image, or another part of the scene."
        )


def _account(classes: Classes, pieces: list[Piece], out: Path) -> tuple[str, list[str]]:
    """The table of classes, and the lines that come last."""
    pixels, counts = {}, {}
    for split in "train", "val":
        own = [piece.tally.pixels for piece in pieces if piece.split == split]
        pixels[split], counts[split] = np.sum(own, 0), len(own)
    total = pixels["train"] + pixels["val"]
    named = zip(
        [*range(len(classes.names)), IGNORED], [*classes.names, "(ignored)"], classes.origins
    )
    rows = [
        (number, name, origin, f"{total[number] / total.sum():.2%}")
        for number, name, origin in named
        if number != IGNORED or total[number] or origin not in ("", "-")
    ]
    lines = []
    for split, own_pixels in pixels.items():
        if absent := [name for name, count in zip(classes.names, own_pixels) if not count]:
            lines.append(f"No {split} mask shows {listing(absent)}.")
    if scenes := {piece.example.image for piece in pieces if piece.example.tiles}:
        height, width = next(piece.window.size for piece in pieces if piece.example.tiles)
        lines.append(
            f"Cut {listing(sorted(x.name for x in scenes))} into tiles of about {width}x{height}."
        )
    lines.append(f"Wrote {counts['train']} training and {counts['val']} validation pairs to {out}.")
    return table_text(("label", "class", "source value", "share"), rows, "><<>"), lines


def prepare(
    images: Path,
    labels: Path,
    out: Path,
    *,
    classes: Path | None = None,
    ignore: Sequence[str] = (),
    field: str | None = None,
    unlabelled: str | None = None,
    unannotated: str | None = None,
    val: tuple[Path, Path] | None = None,
    val_fraction: float = 0.2,
) -> str:
    """Write the data set to `out`, and return an account of what was inferred.

    Args:
        classes: a class table.
        ignore: values, colours or class names whose pixels are not to be learned or scored.
        field: of a vector file, which holds the class.
        unlabelled: "background" or "ignore", for pixels under no shape or with no data.
        unannotated: "empty" or "skip", for images that have no annotation.
        val: validation images and their labels. Without them, `val_fraction` is held out.
    """
    splits = dict(train=Folders(images, labels)) | (dict(val=Folders(*val)) if val else {})
    _check_places(splits, out)
    if not 0 < val_fraction < 1:
        raise UserError(f"--val-fraction {val_fraction} must lie between 0 and 1.")
    table, notes = read_class_table(classes) if classes else [], _unread(splits)
    wishes = Wishes(
        table=table, ignore=ignore, field=field, unlabelled=unlabelled, unannotated=unannotated
    )
    with TemporaryDirectory() as scratch:
        labeller = labeller_for(splits, wishes, Path(scratch), notes)
        if not labeller.examples:
            raise UserError(
                "\n".join([f"{images} holds no image that {labels} has labels for.", *notes])
            )
        image_format, found = _inspect(labeller), labeller.classes()
        examples = labeller.examples
        if len(examples) == 1:  # the others may have had no labels
            examples[0].tiles = tiles_for(examples[0], 1)
        notes += found.notes + settle_orientations(examples)
        _name(examples)
        if val:
            check_splits_differ(examples)
        else:
            notes += _own_split_unused(examples, images)
            hold_out_by_name([example for example in examples if not example.tiles], val_fraction)

        with new_folder(out) as folder:
            scheme = Scheme.from_meta(dict(classes=found.names, palette=found.palette))
            writer = DatasetWriter(folder, replace(scheme, image_format=image_format), labeller)
            pieces = list(chain(*all_of(writer.write, examples, "writing")))
            if not val and (tiles := [piece for piece in pieces if piece.example.tiles]):
                hold_out_by_place(tiles, val_fraction, len(found.names))
                for tile in tiles:
                    writer.move_to_its_split(tile)
            _check_both_splits(pieces, labels)
            turned = any(example.as_stored for example in examples)
            writer.describe(pieces, found.sources and replace(found.sources, turned=turned))

    summary, last_lines = _account(found, pieces, out)
    first = f"Paired {examples[0].image.name} with {examples[0].labels.name}, and so on."
    return "\n".join([first, summary, f"Images: {image_format}.", *notes, *last_lines])
