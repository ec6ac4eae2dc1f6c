"""Masks for new images."""

import logging
import math
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mmseg_volo_lite.errors import UserError, import_full_package
from mmseg_volo_lite.files import WriteError, distinct_stems, is_video_name
from mmseg_volo_lite.images.decoding import MAX_VALUES
from mmseg_volo_lite.images.pictures import Picture, opened_picture
from mmseg_volo_lite.images.reading import conform_array
from mmseg_volo_lite.images.video import Video, writing_video
from mmseg_volo_lite.labels.formats.tracing import Prediction
from mmseg_volo_lite.parallel import long_progress, progress
from mmseg_volo_lite.predict.annotating import AnnotationWriter
from mmseg_volo_lite.predict.backend import Backend, OnnxBackend
from mmseg_volo_lite.predict.inputs import expand
from mmseg_volo_lite.predict.scaling import SCALES, check_unambiguous, plan_scaling
from mmseg_volo_lite.predict.stitching import Band
from mmseg_volo_lite.predict.views import answer
from mmseg_volo_lite.predict.writers import LARGEST_PHOTO, Outputs, Strip, in_strips
from mmseg_volo_lite.provenance import check_replaceable, prediction_note
from mmseg_volo_lite.scoring.drawing import overlaid

AnyImage = str | Path | np.ndarray | Image.Image
_MOST_VALUES_IN_MEMORY = 2**26
_log = logging.getLogger(__name__)


def is_exported(model: str | Path) -> bool:
    """Whether `model` names an ONNX file."""
    return str(model).lower().endswith(".onnx")


def _as_path_or_array(image: AnyImage) -> Path | np.ndarray:
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        holds_values = image.mode.startswith(("I", "F")) or image.mode in ("L", "LA", "RGBA")
        return np.asarray(image if holds_values else image.convert("RGB"))
    if not isinstance(image, str | os.PathLike | np.ndarray):
        raise UserError(f"Give a path, a NumPy array or a PIL image, not a {type(image).__name__}.")
    return image if isinstance(image, np.ndarray) else Path(image)


def _fault_in(path: Path, error: Exception) -> str:
    """The error's message, which is made to name the input."""
    return str(error) if str(path) in str(error) else f"{path}: {error}"


def _count_done(
    results: Iterable[tuple[Path, BaseException | None]], total: int, faults: list[str]
) -> int:
    """Adds a message to `faults` for each error. A failed write ends the work."""
    done = 0
    for tried, (path, error) in enumerate(results, 1):
        if error is None:
            done += 1
            continue
        if not isinstance(error, UserError | OSError):
            raise error
        faults.append(_fault_in(path, error))
        if isinstance(error, WriteError) and tried < total:
            faults.append(f"Stopped there, at input {tried} of {total}.")
            break
    return done


class Predictor:
    """A trained model, loaded once.

    Args:
        model: a work dir, a checkpoint or an exported `.onnx` file; or a config, with `checkpoint`.
        checkpoint: a file, a URL or a work dir.
        scale: "keep" if objects have the size in pixels that they had in training, or "fit" if an
            image shows as much as a training image did. Needed only for sizes far from those.
        tta: average over the model's scales and flips.
        amp: compute in half precision.
        device: the GPU if there is one, by default.
        options: changes to the config, as `--cfg-options` takes them.
    """

    def __init__(
        self,
        model: str | Path,
        checkpoint: str | Path | None = None,
        *,
        scale: str | None = None,
        tta: bool = False,
        amp: bool = False,
        device: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if scale not in (None, *SCALES):
            raise UserError(f"scale={scale!r} must be 'keep' or 'fit'.")
        self._backend: Backend
        if is_exported(checkpoint or model):
            if checkpoint or amp or options:
                raise UserError(
                    f"{checkpoint or model} is fixed as it was exported, so it takes no config, "
                    "--cfg-options or --amp."
                )
            self._backend = OnnxBackend(Path(model), device and str(device), tta)
        else:
            full = import_full_package("deploy.backend", f"The checkpoint {checkpoint or model}")
            self._backend = full.TorchBackend(model, checkpoint, tta, amp, device, options)
        self.spec, self._scale, self._tta = self._backend.spec, scale, tta
        self.mean_confidence: dict[Path, float] = {}  # of the last `write`'s images, from 0 to 1
        self.classes: tuple[str, ...] = self.spec.scheme.classes
        if self.spec.obstacle and scale == "keep":
            raise UserError(
                f"--scale keep cannot be applied, as the model has {self.spec.obstacle}. Cut the "
                "image into tiles of the trained size, or pass --scale fit to run it as it is."
            )

    @contextmanager
    def _opened(self, image: Path | np.ndarray) -> Iterator[Picture]:
        wanted = self.spec.scheme.image_format
        if isinstance(image, np.ndarray):
            yield Picture(*conform_array(image, wanted))
            return
        # A model that resizes by its rule alone gets the very pixels that validation would give it.
        is_by_rule = not self.spec.trained and self._scale != "keep"
        most_values = MAX_VALUES if is_by_rule else _MOST_VALUES_IN_MEMORY
        with opened_picture(image, wanted, most_values) as picture:
            yield picture

    @contextmanager
    def _answering_own_way(
        self, image: Path | np.ndarray, name: object, with_probabilities: bool
    ) -> Iterator[tuple[Picture, Iterator[Band]]]:
        band = self._backend.run_own_way(image, with_probabilities)
        if not self._scale:
            check_unambiguous(self.spec.trained, band.mask.shape, name)
        with ExitStack() as stack:
            try:
                picture = stack.enter_context(self._opened(image))
            except UserError:
                picture = None  # only the model's own loader can read it
            if not picture or picture.size != band.mask.shape:
                mean = np.array(self.spec.scheme.image_format.mean, np.float32)
                picture = Picture(np.broadcast_to(mean, (*band.mask.shape, len(mean))))
            yield picture, iter([band])

    @contextmanager
    def _answering(
        self,
        image: Path | np.ndarray,
        with_probabilities: bool,
        name: object = None,
        *,
        quiet: bool = False,
    ) -> Iterator[tuple[Picture, Iterator[Band]]]:
        """The picture, and the bands of its answer, which are computed as they are asked for."""
        name = name or (image if isinstance(image, Path) else "The image")
        if self.spec.obstacle:
            with self._answering_own_way(image, name, with_probabilities) as both:
                yield both
            return
        with self._opened(image) as picture:
            ratios = self.spec.ratios if self._tta else [1.0]
            resolution = picture.place.resolution if picture.place else None
            scaling = plan_scaling(self.spec, picture.size, resolution, self._scale, ratios, name)
            if scaling.is_scene and not quiet:
                height, width = self.spec.window
                _log.warning(
                    f"This model sees its images whole, but {name} is a larger scene, so windows "
                    f"of {width}x{height} slide over it."
                )
            yield picture, answer(self._backend, picture, scaling, self._tta, with_probabilities)

    def __call__(self, image: AnyImage) -> np.ndarray:
        """(H, W) uint8 indices into `classes`. An array is (H, W) or (H, W, bands), RGB."""
        with self._answering(_as_path_or_array(image), False) as (_, bands):
            return np.vstack([band.mask for band in bands])

    def probabilities(self, image: AnyImage) -> np.ndarray:
        """(classes, H, W) float32, which sum to 1 for each pixel."""
        with self._answering(_as_path_or_array(image), True) as (_, bands):
            return np.hstack([np.moveaxis(np.asarray(band.probabilities), 2, 0) for band in bands])

    def _write_image(
        self, outputs: Outputs, writer: ThreadPoolExecutor, shapes: AnnotationWriter | None
    ) -> Future | None:
        """A photo's files are left to `writer`, so that the next one is computed meanwhile."""
        with self._answering(outputs.source, outputs.with_confidence) as (picture, bands):
            outputs.check_replaceable(".tif" if picture.place else ".png")
            check_replaceable(outputs.path("overlays", ".jpg"), outputs.source)
            strips = in_strips(bands)
            strips = long_progress(
                strips, outputs.source.name, picture.size[0], lambda x: len(x.mask)
            )
            is_photo = picture.pixels is not None and math.prod(picture.size) <= LARGEST_PHOTO
            mask = outputs.path("masks", ".tif" if picture.place else ".png")

            def write(strips: Iterable[Strip]) -> None:
                outputs.write(picture, strips)
                if shapes:
                    shapes.add(Prediction(outputs.source, outputs.name, mask, outputs.scheme))

            if is_photo and not picture.place:
                return writer.submit(write, list(strips))
            write(strips)
        return None

    def _write_video(self, outputs: Outputs) -> None:
        source, done = outputs.source, 0
        check_replaceable(outputs.path("overlays", ".mp4"), source)
        video, note = Video(source), prediction_note(source)
        with writing_video(outputs.path("overlays", ".mp4"), video.rate, note) as overlay:
            for frame in long_progress(video, source.name, video.frames, lambda frame: 1):
                own = outputs.of_frame(done)
                own.check_replaceable(".png")
                answering = self._answering(frame, own.with_confidence, source, quiet=done > 0)
                with answering as (picture, bands):
                    photo, mask = own.write_maps(picture, in_strips(bands), note)
                overlay.add(overlaid(photo, mask, outputs.scheme))
                done += 1
        outputs.remove_frames_from(done)

    def _write_each(
        self, jobs: list[Outputs], shapes: AnnotationWriter | None
    ) -> Generator[tuple[Path, BaseException | None]]:
        """Each input once its files are written, with the error that stopped it, if any."""
        saving: dict[Path, Future] = {}
        with ThreadPoolExecutor(1) as writer:
            for outputs in progress(jobs, "predicting", len(jobs)):
                future, error = None, None
                try:
                    if is_video_name(outputs.source.name) and shapes:
                        raise UserError("--format is for images. Save the video's frames first.")
                    if is_video_name(outputs.source.name):
                        self._write_video(outputs)
                    else:
                        future = self._write_image(outputs, writer, shapes)
                except (UserError, OSError) as fault:
                    error = fault
                yield from ((path, earlier.exception()) for path, earlier in saving.items())
                saving = {outputs.source: future} if future else {}
                if not future:
                    yield outputs.source, error
            yield from ((path, last.exception()) for path, last in saving.items())

    def write(
        self,
        inputs: str | Path | Iterable[str | Path],
        out: str | Path,
        *,
        confidence: bool = False,
        format: str | None = None,
    ) -> tuple[int, list[str]]:
        """Write `out/masks`, `out/overlays` and, if asked, `out/confidence`.

        Args:
            inputs: images, videos, folders and globs.
            format: also write `out/<format>`, for an annotation tool: see `annotating.FORMATS`.

        Returns:
            How many files were done, and a message for each input that was not. A failed
            write ends the work, and the last message says so.
        """
        inputs = [inputs] if isinstance(inputs, str | Path) else inputs
        files, faults = expand(inputs, Path(out), any_format=bool(self.spec.obstacle))
        jobs = [
            Outputs(path, Path(out), name, self.spec.scheme, confidence)
            for path, name in zip(files, distinct_stems(files))
        ]
        names = [job.name for job in jobs]
        shapes = AnnotationWriter(format, Path(out), self.spec.scheme, names) if format else None
        with ExitStack() as stack:
            if shapes:
                stack.callback(shapes.close)
            done = _count_done(
                stack.enter_context(closing(self._write_each(jobs, shapes))), len(jobs), faults
            )
        self.mean_confidence = {job.source: x for job in jobs for x in job.mean_confidence}
        return done, faults
