"""Labels that are shapes, from an annotation tool or from a map."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.images.decoding import check_size, upright
from mmseg_volo_lite.labels.formats.base import Annotation, Annotations, naming_faults
from mmseg_volo_lite.labels.formats.drawing import blank
from mmseg_volo_lite.labels.formats.matching import ImageIndex
from mmseg_volo_lite.labels.pairing import pair_up
from mmseg_volo_lite.prepare.examples import (
    Classes,
    Example,
    Folders,
    Painter,
    Wishes,
    without_held_out,
)
from mmseg_volo_lite.prepare.naming import name_classes


@dataclass
class Shapes:
    """What one split's label files hold: annotations of single images, or layers of a map."""

    annotations: Sequence[Annotation] = ()
    layers: dict[Path, list] = field(default_factory=dict)  # by file
    not_images: Collection[Path] = ()  # masks, which may lie among the images


class FromShapes:
    """A `Labeller`.

    Args:
        scratch: a folder for the images that are embedded in annotations.
    """

    fills_gaps = True

    def __init__(
        self,
        splits: Mapping[str, Folders],
        shapes: Mapping[str, Shapes],
        found: Annotations,
        wishes: Wishes,
        scratch: Path,
    ) -> None:
        self._found, self._wishes, self._scratch = found, wishes, scratch
        self._annotations: dict[Path, Annotation] = {}  # by image
        self._layers: dict[Path, list] = {}
        self._done: set[Path] = set()  # the images that a vector file is named after
        self._empty: list[Example] = []
        self._classes, self._numbers, self._rest = name_classes(found, wishes)
        images = {
            split: [file for file in folders.image_files() if file not in shapes[split].not_images]
            for split, folders in splits.items()
        }
        examples: list[Example] = []
        for split, folders in splits.items():
            if shapes[split].layers:
                examples += self._lay_over(images[split], shapes[split].layers, folders, split)
                continue
            # One file may serve both splits, and tell their namesakes apart by their folders.
            sharing = [other for other in splits if splits[other].labels.samefile(folders.labels)]
            index = ImageIndex(
                {x.resolve(): x for s in (*sharing, split) for x in images[s]}.values()
            )
            matched = self._match(index, shapes[split].annotations, folders)
            others = {x for other in sharing for x in images[other]} - set(images[split])
            for image in (image for image in matched if image not in others):
                self._annotations[image] = matched[image]
                examples.append(Example(image, matched[image].file, split))
        labelled = {example.image.resolve() for example in examples}
        lone = {
            image.resolve(): Example(image, splits[split].labels, split)
            for split in splits
            for image in images[split]
            if image.resolve() not in labelled
        }
        examples += self._unannotated([*lone.values()])
        self.examples = without_held_out(examples, splits.get("val"))

    def _extracted(self, annotation: Annotation) -> Path | None:
        """The image that it embeds, as a file."""
        if not annotation.embedded_image:
            return None
        with naming_faults(annotation.file, self._found.format):
            content = annotation.embedded_image()
        suffix = ".jpg" if content.startswith(b"\xff\xd8") else ".png"
        image = Path(mkdtemp(dir=self._scratch), annotation.file.stem + suffix)
        image.write_bytes(content)
        return image

    def _match(
        self, index: ImageIndex, annotations: Sequence[Annotation], folders: Folders
    ) -> dict[Path, Annotation]:
        """Each annotation by its image."""
        matched, unmatched = dict[Path, Annotation](), []
        for annotation in (x for x in annotations if x.draw):
            if not (image := index.find(annotation) or self._extracted(annotation)):
                unmatched.append(annotation)
            elif (first := matched.setdefault(image, annotation)) is not annotation:
                files = listing([*dict.fromkeys([first.file, annotation.file])], 2, " and ")
                raise UserError(
                    f"{image} is annotated twice, in {files}. Remove one, or correct the name "
                    "that it stores."
                )
        # A whole folder without images is another split's, such as YOLO's test/.
        in_use = {annotation.file.parent for annotation in matched.values()}
        if spare := sorted({x.file.parent for x in unmatched} - in_use) if matched else []:
            self._found.notes.append(f"Left out {listing(spare)}, whose images were not given.")
        faults = [
            f"{x.file} annotates {x.image_names[0]}, but {folders.images} "
            "has no image of that name."
            for x in unmatched
            if x.file.parent not in spare
        ]
        if faults and not folders.images.is_file():
            raise UserError(listing(faults, 5, "\n") + "\nAdd the images, or remove their labels.")
        return matched

    def _lay_over(
        self, images: list[Path], layers: dict[Path, list], folders: Folders, split: str
    ) -> list[Example]:
        """Files that are named after images label those alone. Others label all they cover."""
        pairing = pair_up(images, list(layers), folders, loosely=len(layers) > 1)
        if pairing.pairs and pairing.lone_masks:
            raise UserError(
                f"{pairing.pairs[0][1]} is named after an image, but {pairing.lone_masks[0]} is "
                "not. Add its image; or, if all files label all images, name none after an image."
            )
        if not pairing.pairs:
            pooled = [layer for own in layers.values() for layer in own]
            self._layers |= {image: pooled for image in images}
            return [Example(image, folders.labels, split) for image in images]
        self._done |= {image for image, _ in pairing.pairs}
        self._layers |= {image: layers[file] for image, file in pairing.pairs}
        return [Example(image, file, split) for image, file in pairing.pairs]

    def _unannotated(self, examples: list[Example]) -> list[Example]:
        """Those of them that are to be taken as empty."""
        implied = {"background": "empty", "ignore": "skip", None: None}[self._wishes.unlabelled]
        choice = self._wishes.unannotated or implied
        if examples and not choice:
            raise UserError(
                f"{listing([x.image for x in examples])}: no annotation in {examples[0].labels}. "
                "Pass --unannotated empty if there is nothing to label there, or --unannotated "
                "skip if that is still to be done."
            )
        if examples:
            verb = "Left out" if choice == "skip" else "Took for empty"
            self._found.notes.append(f"{verb} {len(examples)} images that have no annotation.")
        return examples if choice == "empty" else []

    def _placed(self, example: Example) -> Any:
        from mmseg_volo_lite.labels.formats.vectors import PlacedShapes

        return PlacedShapes.on(
            self._layers[example.image], example.image, example.size, example.grid
        )

    def inspect(self, example: Example) -> bool:
        """Whether the example is annotated."""
        if layers := self._layers.get(example.image):
            is_named = example.image in self._done
            if not (example.grid or is_named) and len(self.examples) > 1:
                raise UserError(
                    f"{example.image} is not georeferenced, so name a vector file after each image."
                )
            has_shapes = bool(len(self._placed(example).labels))
            if is_named and not has_shapes and any(len(layer.labels) for layer in layers):
                raise self._elsewhere(example)
            return has_shapes or is_named
        if annotation := self._annotations.get(example.image):
            check_size(example.image, *example.size)
            if annotation.size:
                example.check_size(annotation.size)
        return True

    def _elsewhere(self, example: Example) -> UserError:
        return UserError(
            f"The shapes in {example.labels} lie elsewhere than {example.image}. "
            "Check the CRS of both."
        )

    def add(self, example: Example, inspected: bool) -> None:
        if not inspected:
            self._empty.append(example)

    def classes(self) -> Classes:
        if len(self._empty) == len(self.examples):
            raise self._elsewhere(self.examples[0])
        skipped = {id(x) for x in self._empty} - {id(x) for x in self._unannotated(self._empty)}
        self.examples = [example for example in self.examples if id(example) not in skipped]
        layers = {id(layer): layer for own in self._layers.values() for layer in own}.values()
        if outside := sum(int((~layer.is_seen).sum()) for layer in layers):
            self._classes.notes.append(f"{outside} polygons lie outside the images.")
        if left_out := [f"{count} {kind}" for kind, count in self._found.left_out.items()]:
            self._classes.notes.append(
                f"Left out, as they cover no known area: {', '.join(left_out)}."
            )
        return self._classes

    @contextmanager
    def painter(self, example: Example) -> Iterator[Painter]:
        annotation = self._annotations.get(example.image)
        if example.image in self._layers:
            yield self._placed(example).painter(self._numbers, self._rest)
        elif annotation and annotation.draw:
            size = example.stored_size if example.as_stored else example.size
            with naming_faults(annotation.file, self._found.format):
                labels = annotation.draw(size, self._numbers, self._rest)
            yield upright(labels, example.orientation if example.as_stored else 1).__getitem__
        else:
            yield lambda window: blank(window.size, self._rest)
