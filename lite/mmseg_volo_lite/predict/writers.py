"""The files of one prediction: its mask, its overlay and perhaps its confidence."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import write_png
from mmseg_volo_lite.images.pictures import Picture
from mmseg_volo_lite.images.reading import viewable
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme, count_values
from mmseg_volo_lite.predict.rasters import CONFIDENCE, TILE, class_coding, writing_raster
from mmseg_volo_lite.predict.stitching import Band
from mmseg_volo_lite.provenance import check_replaceable, prediction_note
from mmseg_volo_lite.scoring.drawing import write_overlay

LARGEST_PHOTO = 25 * 10**6  # pixels; larger images are written as they are computed
_OVERLAY_SIDE = 4096  # of those larger ones
Write = Callable[[int, np.ndarray], None]  # takes `top` and the rows from there on


class Strip(NamedTuple):
    """Some rows of the maps that are written."""

    mask: np.ndarray  # (rows, W) uint8
    confidence: np.ndarray | None  # likewise


def _as_strip(band: Band) -> Strip:
    if band.probabilities is None:
        return Strip(band.mask, None)
    chosen = np.take_along_axis(band.probabilities, band.mask[..., None], 2)[..., 0]
    return Strip(band.mask, np.rint(255 * chosen).clip(1, 255).astype(np.uint8))


def _joined(strips: list[Strip]) -> Strip:
    masks, confidences = zip(*strips)
    return Strip(np.vstack(masks), None if confidences[0] is None else np.vstack(confidences))


def _cut(strip: Strip, rows: slice) -> Strip:
    return Strip(strip.mask[rows], None if strip.confidence is None else strip.confidence[rows])


def in_strips(bands: Iterable[Band]) -> Iterator[Strip]:
    """The bands in whole rows of a GeoTIFF's tiles, with only the best class's probability."""
    waiting: list[Strip] = []
    for band in bands:
        waiting.append(_as_strip(band))
        if (rows := sum(len(strip.mask) for strip in waiting)) >= TILE:
            joined, end = _joined(waiting), rows - rows % TILE
            yield _cut(joined, slice(end))
            waiting = [_cut(joined, slice(end, None))] if end < rows else []
    if waiting:
        yield _joined(waiting)


@contextmanager
def _collecting(size: tuple[int, ...], save: Callable[[np.ndarray], None]) -> Iterator[Write]:
    whole = np.empty(size, np.uint8)

    def write(top: int, rows: np.ndarray) -> None:
        whole[top : top + len(rows)] = rows

    yield write
    save(whole)


@dataclass(frozen=True)
class Outputs:
    """Where the results for the file `source` go: `<out>/masks/<name>.png` and so on."""

    source: Path
    out: Path
    name: str
    scheme: Scheme
    with_confidence: bool
    mean_confidence: list[float] = field(default_factory=list)  # gets one, once it is written

    def path(self, folder: str, suffix: str) -> Path:
        return self.out / folder / f"{self.name}{suffix}"

    def check_replaceable(self, suffix: str) -> None:
        """Raise unless the mask's file, and the confidence's, are absent or from this source."""
        check_replaceable(self.path("masks", suffix), self.source)
        if self.with_confidence:
            check_replaceable(self.path("confidence", suffix), self.source)

    def of_frame(self, number: int) -> "Outputs":
        """For one frame of a video."""
        return replace(self, name=f"{self.name}/{number:06}", mean_confidence=[])

    def remove_frames_from(self, first: int) -> None:
        """Remove the frames of an earlier prediction for this video, which has since been cut."""
        for folder in "masks", "confidence":
            for number in count(first):
                if not (path := self.of_frame(number).path(folder, ".png")).is_file():
                    break
                with suppress(UserError):  # then it is not this video's
                    check_replaceable(path, self.source)
                    path.unlink()

    def _writers(self, picture: Picture, note: str) -> list[AbstractContextManager[Write]]:
        """For the mask, and for the confidence if it is wanted."""
        scheme, size, suffix = self.scheme, picture.size, ".tif" if picture.place else ".png"
        mask, confidence = self.path("masks", suffix), self.path("confidence", suffix)
        if picture.place or math.prod(size) > LARGEST_PHOTO:
            coding = class_coding(scheme, scheme.source_numbers if picture.place else scheme.values)
            both: list[AbstractContextManager[Write]] = [
                writing_raster(mask, size, picture.place, coding, note),
                writing_raster(confidence, size, picture.place, CONFIDENCE, note),
            ]
        else:
            both = [
                _collecting(size, lambda whole: scheme.write_mask(mask, whole, note=note)),
                _collecting(size, lambda whole: write_png(confidence, whole, note=note)),
            ]
        return both if self.with_confidence else both[:1]

    def write_maps(
        self, picture: Picture, strips: Iterable[Strip], note: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """Write the mask and the confidence. Returns the RGB image and the mask for an overlay."""
        is_large = math.prod(picture.size) > LARGEST_PHOTO
        step = math.ceil(max(picture.size) / _OVERLAY_SIDE) if is_large else 1
        photos, masks, top, sureness = [], [], 0, np.zeros(256, int)
        with ExitStack() as stack:
            writers = [stack.enter_context(writer) for writer in self._writers(picture, note)]
            for mask, confidence in strips:
                pixels, gaps = picture.rows_and_gaps(top, top + len(mask))
                if picture.place:
                    mask = np.where(gaps, np.uint8(IGNORED), mask)
                    confidence = None if confidence is None else confidence * ~gaps
                for write, rows in zip(writers, (mask, confidence)):
                    write(top, np.asarray(rows))
                if confidence is not None:
                    sureness += count_values(confidence)
                first_shown = -top % step  # the overlay has every `step`th row of the whole
                shown = slice(first_shown, None, step), slice(None, None, step)
                photos.append(viewable(pixels[shown], self.scheme.image_format))
                masks.append(mask[shown].copy())
                top += len(mask)
        if sureness[1:].any():  # zero marks the gaps
            self.mean_confidence.append(np.average(np.arange(1, 256), weights=sureness[1:]) / 255)
        return np.vstack(photos), np.vstack(masks)

    def write(self, picture: Picture, strips: Iterable[Strip]) -> None:
        """All the files of one image."""
        note = prediction_note(self.source)
        photo, mask = self.write_maps(picture, strips, note)
        write_overlay(self.path("overlays", ".jpg"), photo, mask, self.scheme, note)
