"""Labels that are mask files, whose values have to be made sense of."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmseg_volo_lite.errors import UserError, listing
from mmseg_volo_lite.images.decoding import upright
from mmseg_volo_lite.images.places import using_gdal
from mmseg_volo_lite.images.scenes import Source, Window, opened_source
from mmseg_volo_lite.labels.class_records import Entry
from mmseg_volo_lite.labels.legend import infer_legend
from mmseg_volo_lite.labels.mask_survey import Survey
from mmseg_volo_lite.labels.masks import BLACK, Mark, Mask, read_mask
from mmseg_volo_lite.labels.pairing import (
    Pairing,
    label_files,
    no_image,
    no_mask,
    pair_folders,
    pair_up,
)
from mmseg_volo_lite.labels.sources import IGNORED, spell
from mmseg_volo_lite.prepare.examples import (
    Classes,
    Example,
    Folders,
    Painter,
    Wishes,
    without_held_out,
)

# From a window of the image to its mask, and where the label raster does not reach.
ReadMask = Callable[[Window], tuple[Mask | None, np.ndarray | None]]
_SAME_PLACE = 0.05  # pixels


def pairing_of(folders: Folders) -> Pairing:
    """One label file serves all images: their places on the map must then tell what is whose."""
    if folders.labels.is_file():
        images = [x for x in folders.image_files() if x.resolve() != folders.labels.resolve()]
        return Pairing(
            [(image, folders.labels) for image in images], [], [] if images else [folders.labels]
        )
    if folders.images.is_file():
        masks = [x for x in label_files(folders.labels) if x.resolve() != folders.images.resolve()]
        if len(masks) == 1:
            return Pairing([(folders.images, masks[0])], [], [])
        return replace(pair_up([folders.images], masks, folders), lone_masks=[])
    return pair_folders(*folders, loosely=True)


def _is_on_other_grid(example: Example, labels: Source) -> bool:
    if not (example.grid and labels.grid):
        return False
    if example.grid.crs and labels.grid.crs and example.grid.crs != labels.grid.crs:
        return True
    (height, width), to_labels = example.size, ~labels.grid.transform @ example.grid.transform
    corners = [(0, 0), (width, 0), (0, height)]
    is_moved = any(math.dist(to_labels @ corner, corner) > _SAME_PLACE for corner in corners)
    return is_moved or labels.size != example.size


def _resampled(labels: Source, example: Example, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """The label raster's nearest values on a window of the image, and where it has none."""
    from rasterio.vrt import WarpedVRT

    assert example.grid and labels.grid
    crs = (
        example.grid.crs or labels.grid.crs or "EPSG:3857"
    )  # GDAL wants one, even for a mere shift
    place = dict(
        src_crs=labels.grid.crs or crs, crs=crs, height=window.size[0], width=window.size[1]
    )
    with using_gdal(labels.path, f"laid over {example.image}") as rasterio:
        shift = rasterio.Affine.translation(window.columns.start, window.rows.start)
        how = dict(
            src_nodata=None, nodata=None, add_alpha=not labels.decoded.alpha, tolerance=0.001
        )
        with WarpedVRT(
            labels.raster, transform=example.grid.transform @ shift, **place, **how
        ) as warped:
            planes = warped.read()
    return np.moveaxis(planes[: labels.raster.count], 0, 2), planes[-1] == 0


class FromMasks:
    """A `Labeller`."""

    fills_gaps = False

    def __init__(self, splits: Mapping[str, Folders], wishes: Wishes, notes: list[str]) -> None:
        if wishes.field:
            raise UserError(
                f"--field is for vector files, but {splits['train'].labels} holds masks."
            )
        self._wishes, self._survey = wishes, Survey()
        examples, faults, spare = [], [], dict[Path, str]()
        for split, folders in splits.items():
            pairing = pairing_of(folders)
            examples += [Example(image, mask, split) for image, mask in pairing.pairs]
            if not wishes.unannotated:
                faults += [no_mask(image, folders.labels) for image in pairing.lone_images]
            elif pairing.lone_images and wishes.unannotated == "skip":
                notes.append(f"Left out {len(pairing.lone_images)} images that have no mask.")
            elif pairing.lone_images:
                raise UserError(
                    f"{pairing.lone_images[0]} has no mask, and masks do not say what is empty. "
                    "Pass --unannotated skip."
                )
            spare |= {mask: no_image(mask, folders.images) for mask in pairing.lone_masks}
        self.examples = without_held_out(examples, splits.get("val"))
        self._uses = Counter(example.labels for example in self.examples)
        # Spare masks are listed only once every image has its own.
        if faults := faults or [fault for mask, fault in spare.items() if mask not in self._uses]:
            raise UserError("\n".join([listing(faults, 5, "\n"), *notes]))

    def _as_wished(self, mask: Mask) -> Mask:
        """With `--unlabelled background`, the no-data value is the number 0 like any other."""
        if self._wishes.unlabelled != "background":
            return mask
        is_gap = [mark.number == mask.no_data != 0 for mark in mask.marks]
        marks = [Mark(0, BLACK) if gap else mark for mark, gap in zip(mask.marks, is_gap)]
        return replace(mask, marks=marks, no_data=math.nan)

    @contextmanager
    def _reading(self, example: Example) -> Iterator[ReadMask]:
        with opened_source(example.labels, in_windows=self._uses[example.labels] > 1) as labels:
            is_moved = _is_on_other_grid(example, labels)
            if self._uses[example.labels] > 1 and not (example.grid and labels.grid):
                raise UserError(
                    f"{labels.path} is one mask for several images, which takes georeferencing on "
                    "both sides."
                )
            if not is_moved:
                example.check_size(labels.size)

            def read(window: Window) -> tuple[Mask | None, np.ndarray | None]:
                if not is_moved:
                    return self._as_wished(read_mask(labels.path, labels.read(window))), None
                pixels, outside = _resampled(labels, example, window)
                if outside.all():
                    return None, outside
                pixels[outside] = pixels[~outside][0]  # so that they bring no value of their own
                return self._as_wished(
                    read_mask(labels.path, replace(labels.decoded, pixels=pixels))
                ), outside

            yield read

    def _windows(self, example: Example) -> list[Window]:
        """Of the label file. One that may lie on its side is read whole."""
        if example.tiles and example.orientation == 1:
            return example.tiles
        return [Window.whole(example.stored_size if example.as_stored else example.size)]

    def inspect(self, example: Example) -> Survey:
        survey = Survey()
        with self._reading(example) as read:
            for mask, _ in map(read, self._windows(example)):
                if mask:
                    survey.add(example.labels, mask)
        if not survey.pixels:
            raise UserError(
                f"{example.labels} lies elsewhere on the map than {example.image}. Check the CRS "
                "of both."
            )
        return survey

    def add(self, example: Example, inspected: Survey) -> None:
        self._survey.merge(inspected)

    def classes(self) -> Classes:
        wishes, table, ignore = self._wishes, list(self._wishes.table), list(self._wishes.ignore)
        if wishes.unlabelled == "ignore":
            ignore += sorted({str(mark.number) for mark in self._survey.no_data}) or ["0"]
        elif wishes.unlabelled and table and all(entry.value for entry in table):
            table.insert(0, Entry("background", 0, table[0].colour and BLACK))
        self._legend = legend = infer_legend(self._survey, table, ignore)
        names = [
            "background" if wishes.unlabelled and name == "0" else name for name in legend.classes
        ]
        origins = [listing([*map(spell, values)], 4, " ") for values in legend.values]
        return Classes(names, legend.palette, origins, legend.sources, legend.notes)

    @contextmanager
    def painter(self, example: Example) -> Iterator[Painter]:
        def paint(window: Window) -> np.ndarray:
            mask, outside = read(window)
            if not mask:
                return np.full(window.size, IGNORED, np.uint8)
            labels = mask.relabelled([self._legend.class_of[mark] for mark in mask.marks])
            if outside is not None:
                labels[outside] = IGNORED
            return labels

        with self._reading(example) as read:
            if example.orientation == 1:
                yield paint
            else:
                labels = paint(*self._windows(example))
                yield upright(labels, example.orientation if example.as_stored else 1).__getitem__
