"""Validation and test: each image once, on exactly one rank."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dataset import BaseDataset
from mmengine.dist import broadcast
from mmengine.evaluator import Evaluator
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop
from mmengine.runner.loops import _parse_losses, _update_losses
from mmseg.registry import MODELS

from mmseg_volo.data.building import build_dataset
from mmseg_volo.engine.loading import Draw, loader_settings, read_ahead
from mmseg_volo.engine.metric import ExactIoUMetric
from mmseg_volo.engine.progress import say
from mmseg_volo.engine.step import device_of, samples_in, unwrapped
from mmseg_volo.models.acceleration import autocast
from mmseg_volo.models.views import merged_views
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import distinct_stems
from mmseg_volo_lite.labels.scheme import IGNORED, Scheme
from mmseg_volo_lite.parallel import progress
from mmseg_volo_lite.prepare.measuring import evenly_spread
from mmseg_volo_lite.provenance import check_replaceable, prediction_note
from mmseg_volo_lite.scoring.drawing import overlaid, photo_of, write_overlay


def ignored_labels(runner: Any) -> set[int]:
    """The `ignore_index` of each of the model's heads and losses."""
    found = (getattr(module, "ignore_index", None) for module in runner.model.modules())
    return {number for number in found if isinstance(number, int)}


@LOOPS.register_module()
class ScoringLoop(BaseLoop):
    """Serves as `val_cfg` and as `test_cfg`.

    Args:
        fp16: compute in half precision, as under the stock loops.
        out: a folder for the masks.
        show_dir: a folder for the overlays.
        show: display each overlay for this many seconds.
        most_images: score no more than these, taken evenly from the data set.
    """

    def __init__(
        self,
        runner: Any,
        dataloader: dict,
        evaluator: Any,
        fp16: bool = False,
        out: str | None = None,
        show_dir: str | None = None,
        show: float | None = None,
        most_images: int | None = None,
    ) -> None:
        self.most_images = most_images
        self.evaluator: Evaluator = runner.build_evaluator(evaluator)
        exact = [metric for metric in self.evaluator.metrics if isinstance(metric, ExactIoUMetric)]
        self.metric = exact[0] if exact else ExactIoUMetric()  # the report is made from it
        self._is_own_metric = not exact
        super().__init__(runner, self._build_loader(runner, dataloader))
        self.dataset: Any = self.dataloader.dataset
        meta = self.dataset.metainfo
        self.evaluator.dataset_meta = self.metric.dataset_meta = meta
        runner.visualizer.dataset_meta = meta
        self.scheme = Scheme.from_meta(meta)
        self.fp16, self.out, self.show_dir, self.show = fp16, out, show_dir, show
        self.names: dict[str, str] = {}
        self._losses: dict = {}
        if out or show_dir:
            self._name_outputs()

    def _build_loader(self, runner: Any, cfg: dict) -> Any:
        sampler = (cfg.get("sampler") or {}).get("type", "DefaultSampler")
        is_default = getattr(sampler, "__name__", sampler).endswith("DefaultSampler")
        if not is_default or cfg.get("batch_sampler") or cfg.get("drop_last"):
            raise UserError(
                "Scoring takes each image once, so val_dataloader and test_dataloader take only "
                "DefaultSampler, with no batch_sampler or drop_last. For a part of the data set, "
                "set its `indices`."
            )
        ignored = ignored_labels(runner) | {self.metric.ignore_index}
        # An ignored class keeps its number: other metrics may want it.
        is_class = self.metric.ignore_index < getattr(unwrapped(runner.model), "num_classes", 0)
        mark = IGNORED if is_class else self.metric.ignore_index
        dataset = build_dataset(cfg["dataset"], ignored, mark)
        if (
            self.most_images
            and len(dataset) > self.most_images
            and isinstance(dataset, BaseDataset)
        ):
            say(f"Validating on {self.most_images} of {len(dataset)} images. `test` scores all.")
            dataset.get_subset_(evenly_spread(len(dataset), self.most_images))
        settings = loader_settings(cfg) | dict(
            dataset=dataset, sampler=dict(type="DefaultSampler", shuffle=False, round_up=False)
        )
        return runner.build_dataloader(dict(batch_size=1) | settings, seed=runner.seed)

    def _name_outputs(self) -> None:
        infos = map(self.dataset.get_data_info, range(len(self.dataset)))
        images = list(dict.fromkeys(info["img_path"] for info in infos))
        self.names = dict(zip(images, distinct_stems([*map(Path, images)])))
        for folder, suffix in (self.out, "png"), (self.show_dir, "jpg"):
            for image, name in self.names.items() if folder else []:
                check_replaceable(Path(f"{folder}/{name}.{suffix}"), Path(image))

    @property
    def mode(self) -> str:
        return "test" if self.runner._test_loop is self else "val"

    def _write(self, image: str, mask: np.ndarray) -> None:
        note = prediction_note(Path(image))
        if self.out:
            self.scheme.write_mask(Path(self.out, f"{self.names[image]}.png"), mask, note=note)
        if self.show_dir or self.show is not None:
            rgb = photo_of(Path(image), self.scheme.image_format, mask.shape)
            if self.show_dir:
                path = Path(self.show_dir, f"{self.names[image]}.jpg")
                write_overlay(path, rgb, mask, self.scheme, note)
            if self.show is not None:
                self.runner.visualizer.show(overlaid(rgb, mask, self.scheme), image, self.show)

    def _predict(self, batch: dict) -> list:
        model = unwrapped(self.runner.model)
        step = getattr(model, f"{self.mode}_step")
        if not isinstance(samples_in(batch)[0], list | tuple):
            return step(batch)
        own = self.runner.cfg.get("tta_model") or {}  # the pipeline has made several views
        if own.get("type", "SegTTAModel") != "SegTTAModel":
            return MODELS.build(own, default_args=dict(module=model)).test_step(batch)
        return merged_views(model, step, batch)

    def run_iter(self, idx: int, data_batch: dict) -> None:
        runner, device = self.runner, device_of(self.runner.model)
        runner.call_hook(f"before_{self.mode}_iter", batch_idx=idx, data_batch=data_batch)
        half = self.fp16 and ("float16" if device.type == "cuda" else True)
        with autocast(half or runner.cfg.get("amp"), device):
            outputs = self._predict(data_batch)
        outputs, self._losses = _update_losses(outputs, self._losses)
        evaluator = self.evaluator
        if type(evaluator) is Evaluator and {*map(type, evaluator.metrics)} == {ExactIoUMetric}:
            for metric in evaluator.metrics:  # the evaluator would build the full-size logits
                metric.process(data_batch, outputs)
        else:
            evaluator.process(data_samples=outputs, data_batch=data_batch)
        if self._is_own_metric:
            self.metric.process(data_batch, outputs)
        for sample in outputs if self.names or self.show is not None else ():
            self._write(sample.img_path, sample.pred_sem_seg.data[0].byte().cpu().numpy())
        runner.call_hook(
            f"after_{self.mode}_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs
        )

    @torch.no_grad()
    def run(self) -> dict:
        runner, loader = self.runner, self.dataloader
        runner.call_hook(f"before_{self.mode}")
        runner.call_hook(f"before_{self.mode}_epoch")
        for buffer in runner.model.eval().buffers():
            broadcast(buffer)  # without SyncBN each rank has its own; the checkpoint has rank 0's
        self._losses = {}
        draws = ([*map(Draw, numbers)] for numbers in loader.batch_sampler)
        with closing(read_ahead(loader, draws)) as batches:
            shown = progress(batches, "scoring", len(loader), show=not runner.rank)
            for index, batch in enumerate(shown):
                self.run_iter(index, batch)
        metrics = self.evaluator.evaluate(len(self.dataset))
        if self._is_own_metric:
            metrics |= self.metric.evaluate(len(self.dataset)) | metrics
        if self._losses:
            metrics |= _parse_losses(self._losses, self.mode)
        runner.call_hook(f"after_{self.mode}_epoch", metrics=metrics)
        runner.call_hook(f"after_{self.mode}")
        return metrics
