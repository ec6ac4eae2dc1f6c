"""Masks for new images."""

import glob
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose
from PIL import Image, ImageOps

from mmseg_volo.data.steps import ReadImage, reads_labels, use_our_steps
from mmseg_volo.deploy.trained import Trained
from mmseg_volo.models.acceleration import autocast
from mmseg_volo.models.devices import pick_device
from mmseg_volo.models.segmentor import segment
from mmseg_volo.recipes.draft import dataset_keys, value_at
from mmseg_volo_lite.errors import UserError, blaming_config
from mmseg_volo_lite.files import (
    distinct_stems,
    image_files,
    is_image_name,
    is_unread_image_name,
    passed_over,
    unread_images,
)
from mmseg_volo_lite.parallel import progress
from mmseg_volo_lite.provenance import check_replaceable, prediction_note
from mmseg_volo_lite.scoring.pictures import photo_of, write_overlay


def _expand(inputs: Iterable[str | Path], out: Path) -> tuple[list[Path], list[str]]:
    """The files that these files, folders and globs mean, and the inputs that mean none."""
    files: dict[str, Path] = {}
    faults, unread = [], []
    ours = (out.resolve() / "masks", out.resolve() / "overlays")
    for given in map(str, inputs):
        names = [given] if os.path.exists(given) else sorted(glob.glob(given, recursive=True))
        found = []
        for path in map(Path, names):
            if path.is_dir():
                found += image_files(path)
                unread += unread_images(path)
            elif names == [given] or is_image_name(path.name):
                found.append(path)
            elif is_unread_image_name(path.name):
                unread.append(path)
        found = [path for path in found if not any(map(path.resolve().is_relative_to, ours))]
        if not found:
            faults.append(f"{given} names no image, or only ones in the output folders.")
        files |= {os.path.abspath(path): path for path in found}
    return list(files.values()), faults + [passed_over(unread)] * bool(unread)


def _without_labels(steps: list) -> list:
    """A pipeline's config without its label loaders, also inside `TestTimeAug`."""
    kept = []
    for step in steps:
        if step["type"] == "TestTimeAug":
            choices = filter(None, map(_without_labels, step["transforms"]))
            kept.append({**step, "transforms": list(choices)})
        elif not reads_labels(step):
            kept.append(step)
    return kept


class Predictor:
    """A trained model, loaded once.

    Args:
        config: a file or a shipped name.
        checkpoint: a file, a URL or a work dir.
        tta: average over the config's scales and flips.
        amp: compute in half precision.
        device: the GPU if there is one, by default.
        options: changes to the config, as `--cfg-options` takes them.
    """

    def __init__(
        self,
        config: str | Path,
        checkpoint: str | Path,
        *,
        tta: bool = False,
        amp: bool = False,
        device: str | torch.device | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        trained = Trained.read(config, checkpoint, tta=tta, options=options)
        self.device = pick_device(device)
        self.model = trained.model(self.device)
        self._scheme, self._amp = trained.scheme(), amp or trained.cfg.get("amp")
        self.classes: tuple[str, ...] = self._scheme.classes
        dataset = value_at(trained.cfg, dataset_keys(trained.cfg, "test", "val")[0])
        with blaming_config("the test pipeline"):
            self._pipeline = Compose(_without_labels(dataset.pipeline))
        use_our_steps(self._pipeline, self._scheme)
        self.notes: list[str] = trained.notes()

    def _segment(self, source: Path | np.ndarray) -> np.ndarray:
        if isinstance(source, Path):
            start: dict[str, Any] = dict(img_path=str(source))
        elif isinstance(self._pipeline.transforms[0], ReadImage):
            start = dict(img=source)
        else:
            raise UserError("The test pipeline has a loader of its own, so give it a file's path.")
        item = self._pipeline(start | dict(seg_fields=[]))
        if item is None:
            raise UserError(f"The test pipeline's loader could not read {source}.")
        with autocast(self._amp, self.device):
            return segment(self.model, item).cpu().numpy()

    def __call__(self, image: str | Path | np.ndarray | Image.Image) -> np.ndarray:
        """(H, W) uint8 indices into `classes`. An array is (H, W) or (H, W, bands), RGB."""
        if isinstance(image, Image.Image):
            image = ImageOps.exif_transpose(image)
            image = np.asarray(image if image.mode[0] in "IF" else image.convert("RGB"))
        if not isinstance(image, str | os.PathLike | np.ndarray):
            raise UserError(
                f"Give a path, a NumPy array or a PIL image, not a {type(image).__name__}."
            )
        return self._segment(image if isinstance(image, np.ndarray) else Path(image))

    def _save(self, out: Path, name: str, image: Path, mask: np.ndarray) -> None:
        note = prediction_note(image)
        self._scheme.write_mask(out / "masks" / f"{name}.png", mask, note=note)
        rgb = photo_of(image, self._scheme.image_format, mask.shape)
        write_overlay(out / "overlays" / f"{name}.jpg", rgb, mask, self._scheme, note)

    def write(
        self, inputs: str | Path | Iterable[str | Path], out: str | Path
    ) -> tuple[int, list[str]]:
        """Write `out/masks` and `out/overlays` for files, folders and globs.

        Returns:
            How many images were done, and a message for each input that was not.
        """
        files, faults = _expand([inputs] if isinstance(inputs, str | Path) else inputs, Path(out))
        names = distinct_stems(files)
        for path, name in zip(files, names):
            check_replaceable(Path(out, "masks", f"{name}.png"), path)
            check_replaceable(Path(out, "overlays", f"{name}.jpg"), path)
        done, saving = 0, Future[None]()
        saving.set_result(None)
        with ThreadPoolExecutor(1) as writer:  # one image is encoded while the next is computed
            for path, name in progress(zip(files, names), "predicting", len(files)):
                try:
                    mask = self._segment(path)
                except UserError as fault:
                    faults.append(str(fault) if str(path) in str(fault) else f"{path}: {fault}")
                    continue
                saving.result()
                done, saving = done + 1, writer.submit(self._save, Path(out), name, path, mask)
            saving.result()
        return done, faults
