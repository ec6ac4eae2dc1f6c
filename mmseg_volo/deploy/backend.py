"""`Predictor`'s backend for checkpoints."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose, pseudo_collate

from mmseg_volo.data.steps import ReadImage, reads_labels, use_our_steps
from mmseg_volo.deploy.trained import Trained
from mmseg_volo.deploy.window import WindowModel
from mmseg_volo.models.acceleration import autocast
from mmseg_volo.models.arithmetic import TorchArithmetic
from mmseg_volo.models.devices import pick_device
from mmseg_volo.models.segmentor import by_window
from mmseg_volo.models.views import merged_views, probabilities_of
from mmseg_volo.ops.conv import to_planes
from mmseg_volo.recipes.describing import steps_of_testing
from mmseg_volo_lite.errors import UserError, blaming_config
from mmseg_volo_lite.predict.arithmetic import Arithmetic, Array
from mmseg_volo_lite.predict.stitching import Band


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


class TorchBackend:
    """A `Backend` that runs a checkpoint. The arguments are those of `Predictor`."""

    def __init__(
        self,
        model: str | Path,
        checkpoint: str | Path | None,
        tta: bool,
        amp: bool,
        device: str | torch.device | None,
        options: Mapping[str, Any] | None,
    ) -> None:
        self.device = pick_device(device)
        trained = Trained.read(model, checkpoint, tta=tta, amp=amp, options=options)
        for note in trained.notes():
            logging.getLogger(__name__).warning(note)
        self.model, self._amp = trained.model(self.device), trained.cfg.get("amp")
        self._window = WindowModel(self.model)
        self.spec = trained.spec(self.model)
        self.arithmetic: Arithmetic = TorchArithmetic(self.device)
        if self.spec.obstacle:
            with blaming_config("the test pipeline"):
                self._pipeline = Compose(_without_labels(steps_of_testing(trained.cfg)))
            use_our_steps(self._pipeline, self.spec.scheme)

    @torch.no_grad()
    def run(self, windows: list[np.ndarray]) -> Array:
        """From windows of (H, W, bands) to their scores, (N, h, w, classes), or their queries."""
        images = to_planes(torch.from_numpy(np.stack(windows)).to(self.device))
        with autocast(self._amp, self.device):
            return by_window(self._window(images))

    def _batch_of(self, image: Path | np.ndarray) -> Any:
        if isinstance(image, Path):
            start: dict[str, Any] = dict(img_path=str(image))
        elif isinstance(self._pipeline.transforms[0], ReadImage):
            start = dict(img=image)
        else:
            raise UserError("The test pipeline has a loader of its own, so give it a file's path.")
        try:
            item = self._pipeline(start | dict(seg_fields=[]))
        except (OSError, AssertionError) as error:  # as the stock loader fails
            raise UserError(f"The test pipeline could not read {image}: {error}") from error
        if item is None:
            raise UserError(f"The test pipeline's loader could not read {image}.")
        return pseudo_collate([item])

    @torch.no_grad()
    def run_own_way(self, image: Path | np.ndarray, with_probabilities: bool) -> Band:
        """The whole answer, through the config's own pipeline and the model's `test_step`."""
        batch, model = self._batch_of(image), self.model
        has_views = isinstance(batch["inputs"][0], list | tuple)
        with autocast(self._amp, self.device):
            if has_views:
                (result,) = merged_views(model, model.test_step, batch, with_probabilities)
            else:
                (result,) = model.test_step(batch)
        mask = result.pred_sem_seg.data[0].byte().numpy(force=True)
        if not with_probabilities:
            return Band(mask, None)
        probabilities = result.probabilities if has_views else probabilities_of(model, result)
        return Band(mask, probabilities.float().numpy(force=True))
