"""The files of a prepared data set."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from mmseg_volo_lite.files import write_json
from mmseg_volo_lite.images.decoding import Decoded
from mmseg_volo_lite.images.places import sidecars_of
from mmseg_volo_lite.images.scenes import Source, Window, opened_source
from mmseg_volo_lite.labels.scheme import DESCRIPTION, IGNORED, Scheme
from mmseg_volo_lite.labels.sources import Sources
from mmseg_volo_lite.prepare.examples import Example, Labeller, Painter
from mmseg_volo_lite.prepare.measuring import Tally, measure
from mmseg_volo_lite.prepare.splitting import Piece


class DatasetWriter:
    """Writes into `folder`. Several threads may call `write`."""

    def __init__(self, folder: Path, scheme: Scheme, labeller: Labeller) -> None:
        self.folder, self.scheme, self.labeller = folder, scheme, labeller

    def _files(self, piece: Piece, split: str) -> tuple[Path, Path]:
        """Its image and its labels."""
        image = self.folder / "images" / split / f"{piece.name}{piece.suffix}"
        return image, self.folder / "labels" / split / f"{piece.name}.png"

    def _with_labels(
        self, example: Example, name: str, suffix: str, window: Window, labels: np.ndarray
    ) -> tuple[Piece, Path]:
        """Write the labels. Returns the piece, and the place for its image."""
        piece = Piece(example, name, suffix, window, Tally.of(labels), example.split)
        image, label_file = self._files(piece, piece.split)
        self.scheme.write_mask(label_file, labels)
        image.parent.mkdir(parents=True, exist_ok=True)
        return piece, image

    def _without_gaps(
        self, labels: np.ndarray, source: Source, window: Window, part: Decoded
    ) -> np.ndarray:
        """Where an image has no data, the absence of a shape does not mean background."""
        if not self.labeller.fills_gaps or self.scheme.background != 0:
            return labels
        gaps = source.gaps(window, part, self.scheme.image_format)
        return np.where(gaps & (labels == 0), np.uint8(IGNORED), labels)

    def _write_tiles(self, example: Example, paint: Painter) -> Iterator[Piece]:
        with opened_source(example.image) as source:
            for window in example.tiles:
                part = source.read(window)
                labels = self._without_gaps(paint(window), source, window, part)
                if (labels != IGNORED).any():
                    name = f"{example.name}_y{window.rows.start}_x{window.columns.start}"
                    piece, image = self._with_labels(example, name, ".tif", window, labels)
                    source.write_tile(image, window, part, self.scheme.image_format)
                    yield piece

    def write(self, example: Example) -> list[Piece]:
        """The image byte for byte, or those of its tiles that have a labelled pixel."""
        with self.labeller.painter(example) as paint:
            if example.tiles:
                return list(self._write_tiles(example, paint))
            labels = paint(window := Window.whole(example.size))
        if example.grid and self.labeller.fills_gaps:
            with opened_source(example.image) as source:
                labels = self._without_gaps(labels, source, window, source.read(window))
        piece, image = self._with_labels(
            example, example.name, example.image.suffix, window, labels
        )
        shutil.copyfile(example.image, image)
        for sidecar in sidecars_of(example.image) if example.grid else ():
            shutil.copyfile(
                sidecar, image.with_name(image.stem + sidecar.name.removeprefix(example.image.stem))
            )
        return [piece]

    def move_to_its_split(self, piece: Piece) -> None:
        """For a tile, whose split is chosen by its labels, and so after it is written."""
        for old, new in zip(
            self._files(piece, piece.example.split), self._files(piece, piece.split)
        ):
            new.parent.mkdir(parents=True, exist_ok=True)
            old.rename(new)

    def describe(self, pieces: list[Piece], sources: Sources | None) -> None:
        """Write `dataset.json`."""
        scheme, trained = self.scheme, [piece for piece in pieces if piece.split == "train"]
        tallies = [piece.tally for piece in trained]

        def labels_of(number: int) -> np.ndarray:
            return scheme.read_labels(self._files(trained[number], "train")[1])

        pixels = np.sum([tally.pixels for tally in tallies], 0)[: len(scheme.classes)]
        description: dict = dict(
            classes=scheme.classes, palette=scheme.palette, train_pixels=pixels.tolist()
        )
        description |= dict(image_format=scheme.image_format.to_meta())
        description |= dict(sources=asdict(sources)) if sources else {}
        if scenes := sorted({piece.example.size for piece in pieces if piece.example.tiles}):
            description["scenes"] = scenes
        description["measured"] = measure(
            labels_of, len(trained), scheme.classes, tallies
        ).to_meta()
        write_json(self.folder / DESCRIPTION, description)
