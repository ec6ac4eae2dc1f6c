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

from mmseg_volo.acceleration import autocast
from mmseg_volo.config import datasets_in
from mmseg_volo.data.images import read_image, viewable
from mmseg_volo.errors import UserError, blaming_config
from mmseg_volo.evaluation.pictures import write_overlay
from mmseg_volo.files import check_replaceable, distinct_stems, image_files, is_image_name
from mmseg_volo.parallel import progress
from mmseg_volo.segmentor import segment
from mmseg_volo.trained import Trained


def _expand(inputs: Iterable[str | Path], out: Path) -> tuple[list[Path], list[str]]:
    """The files that these files, folders and globs mean, and the inputs that mean none."""
    files: dict[str, Path] = {}
    faults = []
    ours = (out.resolve() / "masks", out.resolve() / "overlays")
    for given in map(str, inputs):
        names = [given] if os.path.exists(given) else sorted(glob.glob(given, recursive=True))
        found = []
        for path in map(Path, names):
            if path.is_dir():
                found += image_files(path)
            elif names == [given] or is_image_name(path.name):
                found.append(path)
        found = [path for path in found if not any(map(path.resolve().is_relative_to, ours))]
        if not found:
            faults.append(f"{given} names no image, or only ones in the output folders.")
        files |= {os.path.abspath(path): path for path in found}
    return list(files.values()), faults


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
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise UserError(f"device={device!r}, but PyTorch finds no GPU. Use 'cpu'.")
        self.model = trained.model(self.device)
        self._scheme, self._amp = trained.scheme(), amp
        self.classes: tuple[str, ...] = self._scheme.classes
        steps = dict(datasets_in(trained.cfg))["test"].pipeline
        with blaming_config("the test pipeline"):
            self._pipeline = Compose([s for s in steps if not s["type"].startswith("Load")])

    def _segment(self, image: np.ndarray) -> np.ndarray:
        size = image.shape[:2]
        item = self._pipeline(dict(img=image, img_shape=size, ori_shape=size))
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
        source = image if isinstance(image, np.ndarray) else Path(image)
        return self._segment(read_image(source, self._scheme.image_format))

    def _save(self, out: Path, name: str, image: np.ndarray, mask: np.ndarray) -> None:
        self._scheme.write_mask(out / "masks" / f"{name}.png", mask, predicted=True)
        rgb = viewable(image, self._scheme.image_format)
        write_overlay(out / "overlays" / f"{name}.jpg", rgb, mask, self._scheme)

    def write(
        self, inputs: str | Path | Iterable[str | Path], out: str | Path
    ) -> tuple[int, list[str]]:
        """Write `out/masks` and `out/overlays` for files, folders and globs.

        Returns:
            How many images were done, and a message for each input that was not.
        """
        files, faults = _expand([inputs] if isinstance(inputs, str | Path) else inputs, Path(out))
        names = distinct_stems(files)
        for name in names:
            check_replaceable(Path(out, "masks", f"{name}.png"))
            check_replaceable(Path(out, "overlays", f"{name}.jpg"))
        done, saving = 0, Future[None]()
        saving.set_result(None)
        with ThreadPoolExecutor(1) as writer:  # one image is encoded while the next is computed
            for path, name in progress(zip(files, names), "predicting", len(files)):
                try:
                    image = read_image(path, self._scheme.image_format)
                    mask = self._segment(image)
                except UserError as fault:
                    faults.append(str(fault) if str(path) in str(fault) else f"{path}: {fault}")
                    continue
                saving.result()
                done, saving = done + 1, writer.submit(self._save, Path(out), name, image, mask)
            saving.result()
        return done, faults
