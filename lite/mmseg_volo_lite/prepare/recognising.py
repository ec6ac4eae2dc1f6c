"""Which kind of labels `prepare` was given."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import is_mask_name
from mmseg_volo_lite.labels.formats import class_masks, geojson, yolo
from mmseg_volo_lite.labels.formats.base import Annotations, naming_faults
from mmseg_volo_lite.labels.formats.finding import candidates, recognised
from mmseg_volo_lite.labels.pairing import Pairing
from mmseg_volo_lite.prepare.examples import Folders, Labeller, Wishes
from mmseg_volo_lite.prepare.from_masks import FromMasks, pairing_of
from mmseg_volo_lite.prepare.from_shapes import FromShapes, Shapes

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


def _read_shapes(labels: Path, wishes: Wishes, found: Annotations) -> Shapes | None:
    """Add the files' labels to `found`. None if there are no such files."""
    files, first, shapes, example = candidates(labels), len(found.images), Shapes(), None
    for file, reader, content in recognised(files):
        name = _VECTORS if reader is geojson else reader.NAME
        is_blank = reader is yolo and not content.strip()  # it says nothing of the format
        if found.format not in ("", name) and not is_blank:
            raise UserError(
                f"{file} is {name}, but {example or 'the rest'} is {found.format}. Name one file, "
                "or a folder of one kind."
            )
        if reader is yolo and not is_blank and not found.format:
            found.declared = yolo.names_near(file.parent, wishes.table)
        if not is_blank:
            found.format, example = name, example or file
        with naming_faults(file, name):
            if reader is geojson:
                from mmseg_volo_lite.labels.formats import vectors

                only_class = labels.stem if labels.is_file() else "object"
                shapes.layers[file] = vectors.read(file, content, wishes.field, only_class, found)
            else:
                reader.read(file, content, found)
    is_yolo = found.format == yolo.NAME
    shapes.annotations = [
        x for x in found.images[first:] if is_yolo or x.file.suffix.lower() != ".txt"
    ]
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


def labeller_for(
    splits: Mapping[str, Folders], wishes: Wishes, scratch: Path, notes: list[str]
) -> Labeller:
    """A mask for each image wins over any annotation files that lie beside the masks."""
    pairings = {split: _masks_in(folders) for split, folders in splits.items()}
    if all(own and not own.lone_images and not own.lone_masks for own in pairings.values()):
        return FromMasks(splits, wishes, notes)
    found, shapes = Annotations(""), {}
    for split, folders in splits.items():
        own, pairing = _read_shapes(folders.labels, wishes, found), pairings[split]
        if not own and pairing:
            own = _read_class_masks(folders, pairing, wishes, found)
        if own:
            shapes[split] = own
        elif shapes or (folders.labels.is_file() and not is_mask_name(folders.labels.name)):
            raise UserError(
                f"{folders.labels} holds no {found.format or 'known'} labels. Besides masks, these "
                "are "
                "read: LabelMe, COCO, CVAT, Label Studio, YOLO, GeoJSON, GeoPackages and "
                "shapefiles."
            )
        else:
            return FromMasks(splits, wishes, notes)
    if wishes.field and found.format != _VECTORS:
        raise UserError(f"--field is for vector files, but the labels are {found.format}.")
    notes.append(f"Labels: {found.format}.")
    return FromShapes(splits, shapes, found, wishes, scratch)
