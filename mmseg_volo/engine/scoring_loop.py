"""Validation and test: each image once, on exactly one rank."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import broadcast
from mmengine.evaluator import Evaluator
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop
from mmengine.structures import PixelData
from torch.utils.data import DataLoader

from mmseg_volo.acceleration import autocast
from mmseg_volo.data.images import read_image, viewable
from mmseg_volo.data.scheme import Scheme
from mmseg_volo.engine.batches import Images, build_dataset, load
from mmseg_volo.engine.step import device_of, unwrapped
from mmseg_volo.evaluation.metric import ExactIoUMetric
from mmseg_volo.evaluation.pictures import write_overlay
from mmseg_volo.files import check_replaceable, distinct_stems
from mmseg_volo.parallel import progress
from mmseg_volo.segmentor import segment


@LOOPS.register_module()
class ScoringLoop(BaseLoop):
    """Serves as `val_cfg` and as `test_cfg`.

    Args:
        out: a folder for the masks.
        show_dir: a folder for the overlays.
        show: display each overlay for this many seconds.
    """

    def __init__(
        self,
        runner: Any,
        dataloader: dict,
        evaluator: Any,
        out: str | None = None,
        show_dir: str | None = None,
        show: float | None = None,
    ) -> None:
        self.loader_cfg, self.images = dataloader, Images(build_dataset(dataloader))
        super().__init__(runner, DataLoader(self.images))
        self.evaluator: Evaluator = runner.build_evaluator(evaluator)
        self.others = [m for m in self.evaluator.metrics if not isinstance(m, ExactIoUMetric)]
        self.metric = ExactIoUMetric()
        self.evaluator.metrics = [*self.others, self.metric]
        self.evaluator.dataset_meta = runner.visualizer.dataset_meta = self.images.metainfo
        self.scheme = Scheme.from_meta(self.images.metainfo)
        self.out, self.show_dir, self.show = out, show_dir, show
        self.mode = "val"
        self.names: list[str] = []
        if out or show_dir:
            files = [self.images.source.get_data_info(i) for i in range(len(self.images))]
            self.names = distinct_stems([Path(file["img_path"]) for file in files])
            for folder, suffix in (out, "png"), (show_dir, "jpg"):
                for name in self.names if folder else []:
                    check_replaceable(Path(f"{folder}/{name}.{suffix}"))

    def _write(self, index: int, path: str, mask: np.ndarray) -> None:
        if self.out:
            self.scheme.write_mask(Path(self.out, f"{self.names[index]}.png"), mask, predicted=True)
        if self.show_dir or self.show is not None:
            rgb = viewable(
                read_image(Path(path), self.scheme.image_format), self.scheme.image_format
            )
            if self.show_dir:
                write_overlay(
                    Path(self.show_dir, f"{self.names[index]}.jpg"), rgb, mask, self.scheme
                )
            if self.show is not None:
                self.runner.visualizer.show(
                    rgb // 2 + self.scheme.paint(mask) // 2, path, self.show
                )

    def _score(self, model: Any, index: int, item: dict) -> None:
        runner = self.runner
        runner.call_hook(f"before_{self.mode}_iter", batch_idx=index, data_batch=item)
        sample = item.get("views", [item])[0]["data_samples"]
        if (labels := sample.get("gt_sem_seg")) is not None:
            del sample.gt_sem_seg  # so that they stay on the host
        with autocast(runner.cfg.get("amp"), device_of(model)):
            mask = segment(model, item).cpu()
        sample.pred_sem_seg = PixelData(data=mask[None].long())
        if labels is not None:
            sample.gt_sem_seg = labels
            self.metric.add(
                labels.data[0].numpy(), mask.numpy(), sample.img_path, sample.seg_map_path
            )
        for metric in self.others:
            metric.process(item, [sample.to_dict()])
        self._write(index, sample.img_path, mask.numpy())
        runner.call_hook(
            f"after_{self.mode}_iter", batch_idx=index, data_batch=item, outputs=[sample]
        )

    @torch.no_grad()
    def run(self) -> dict:
        runner, model = self.runner, unwrapped(self.runner.model).eval()
        runner.call_hook(f"before_{self.mode}")
        runner.call_hook(f"before_{self.mode}_epoch")
        for buffer in model.buffers():
            broadcast(buffer)  # without SyncBN each rank has its own; the checkpoint has rank 0's
        own = range(runner.rank, len(self.images), runner.world_size)
        with closing(load(self.images, own, self.loader_cfg, device_of(model))) as items:
            for index, item in progress(zip(own, items), "scoring", len(own), show=not runner.rank):
                self._score(model, index, item)
        metrics: dict = {}
        for metric in self.evaluator.metrics:
            metrics |= metric.evaluate(len(self.images))
        metrics.pop("IoU", None)
        runner.call_hook(f"after_{self.mode}_epoch", metrics=metrics)
        runner.call_hook(f"after_{self.mode}")
        return metrics
