"""Which kind of labels `prepare` was given."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.files import files_below, is_mask_name
from mmseg_volo_lite.labels.formats import class_masks, geojson, yolo
from mmseg_volo_lite.labels.formats.base import Annotations, naming_faults
from mmseg_volo_lite.labels.formats.finding import candidates, recognised
from mmseg_volo_lite.labels.pairing import Pairing
from mmseg_volo_lite.prepare.examples import Folders, Labeller, Wishes
from mmseg_volo_lite.prepare.from_masks import FromMasks, pairing_of
from mmseg_volo_lite.prepare.from_shapes import FromShapes, Shapes
from mmseg_volo_lite.provenance import is_prediction

_VECTORS = "vector"


def _masks_in(folders: Folders) -> Pairing | None:
    """None if there is nothing that could be a mask."""
    if folders.labels.is_file() and not is_mask_name(folders.labels.name):
        return None
    with suppress(UserError):
        pairing = pairing_of(folders)
        # Annotation tools keep copies of the images beside their own files.
        image, mask = pairing.pairs[0] if pairing.pairs else (None, None)
        is_copy = (
            image and mask and image.name == mask.name and image.read_bytes() == mask.read_bytes()
        )
        return None if is_copy else pairing
    return None


def _has_masks(folders: Folders) -> bool:
    labels = folders.labels
    return (
        is_mask_name(labels.name) if labels.is_file() else bool(files_below(labels, is_mask_name))
    )


def _read_layers(
    file: Path, content: Any, only_class: str, wishes: Wishes, found: Annotations
) -> list:
    from mmseg_volo_lite.labels.formats import vectors

    layers = vectors.read(file, content, wishes.field, only_class, found)
    if only_class in found.used and len(found.used) > 1 and not wishes.field:
        raise UserError(
            f"{found.used[only_class]} does not say which field holds its classes, but other files "
            "do. Give its polygons a field like theirs, and name it with --field."
        )
    return layers


def _read_shapes(
    labels: Path, only_class: str, wishes: Wishes, found: Annotations
) -> Shapes | None:
    """Add the files' labels to `found`. None if there are no such files."""
    first, shapes, example = len(found.images), Shapes(), None
    for file, reader, content in recognised(candidates(labels)):
        name = _VECTORS if reader is geojson else reader.NAME
        if reader is not yolo or content.strip():  # a blank file says nothing of the format
            if found.format not in ("", name):
                raise UserError(
                    f"{file} is {name}, but {example or 'the rest'} is {found.format}. Name one "
                    "file, or a folder of one kind."
                )
            if reader is yolo and not found.format:
                found.declared = yolo.names_near(file.parent, wishes.table)
            found.format, example = name, example or file
        with naming_faults(file, name):
            if reader is geojson:
                shapes.layers[file] = _read_layers(file, content, only_class, wishes, found)
            else:
                reader.read(file, content, found)
    is_yolo = found.format == yolo.NAME
    shapes.annotations = [x for x in found.images[first:] if is_yolo or x.file.suffix != ".txt"]
    return shapes if found.format and (shapes.annotations or shapes.layers) else None


def _read_class_masks(
    folders: Folders, pairing: Pairing, wishes: Wishes, found: Annotations
) -> Shapes | None:
    images = [*(image for image, _ in pairing.pairs), *pairing.lone_images]
    masks = sorted([*(mask for _, mask in pairing.pairs), *pairing.lone_masks])
    if not (own := class_masks.read(masks, folders.labels, images, bool(wishes.table))):
        return None
    found.format = own.format
    found.used |= own.used
    return Shapes(own.images, not_images=set(masks))


def _are_masks(folders: Folders, pairing: Pairing | None, wishes: Wishes, notes: list[str]) -> bool:
    """Whether there is one mask for each image, and no sign that something else is meant."""
    if not pairing or not pairing.pairs or pairing.lone_images or pairing.lone_masks:
        return False
    with suppress(UserError):  # a file that cannot be read is no reason to refuse the masks
        if beside := next(
            recognised(candidates(folders.labels)[:20] if folders.labels.is_dir() else []), None
        ):
            if is_prediction(pairing.pairs[0][1]):
                return False  # these are the corrections to it
            notes.append(f"Took the masks, not {beside[0]}. To take that, name its file or folder.")
    kinds = {
        mask.parent.name for image, mask in pairing.pairs if mask.parent.name != image.parent.name
    }
    if len(kinds) > 1 and kinds <= {entry.name for entry in wishes.table}:
        return False
    if 1 < len(kinds) < len(pairing.pairs) and not wishes.table:
        notes.append(
            f"If the folders {listing(sorted(kinds))} are classes, list them with --classes."
        )
    return True


def labeller_for(
    splits: Mapping[str, Folders], wishes: Wishes, scratch: Path, notes: list[str]
) -> Labeller:
    """A mask for each image wins over any annotation files that lie beside the masks."""
    pairings = {split: _masks_in(folders) for split, folders in splits.items()}
    if all(_are_masks(splits[split], own, wishes, notes) for split, own in pairings.items()):
        return FromMasks(splits, wishes, notes)
    found, shapes, trained = Annotations(""), {}, splits["train"].labels
    only_class = trained.stem if trained.is_file() else "object"
    for split, folders in splits.items():
        own, pairing = _read_shapes(folders.labels, only_class, wishes, found), pairings[split]
        if not own and pairing:
            own = _read_class_masks(folders, pairing, wishes, found)
        if own:
            shapes[split] = own
        elif shapes or (not pairing and candidates(folders.labels) and not _has_masks(folders)):
            raise UserError(
                f"{folders.labels} holds no {found.format or 'known'} labels. These are read: "
                "masks, LabelMe, COCO, CVAT, Label Studio, YOLO, GeoJSON, GeoPackages, shapefiles."
            )
        else:
            return FromMasks(splits, wishes, notes)
    if found.format == _VECTORS and list(found.used) == [only_class] and not wishes.field:
        notes.append("All polygons are one class. If a field tells their classes, pass --field.")
    if wishes.field and found.format != _VECTORS:
        raise UserError(f"--field is for vector files, but the labels are {found.format}.")
    notes.append(f"Labels: {found.format}.")
    return FromShapes(splits, shapes, found, wishes, scratch)
