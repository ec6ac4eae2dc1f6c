"""MMEngine's Runner, with our loops, loading and process groups."""

import platform
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine.config import Config
from mmengine.dist import barrier, is_main_process
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import nn

from mmseg_volo.acceleration import compile_blocks
from mmseg_volo.compat import launching_on_cpus
from mmseg_volo.config import schedulers_in
from mmseg_volo.config_text import PlainConfig
from mmseg_volo.engine.progress import quieten, say
from mmseg_volo.engine.resume import newest_whole, resume_from
from mmseg_volo.engine.step import unwrapped
from mmseg_volo.errors import UserError, blaming_config, listing
from mmseg_volo.evaluation.report import write_report
from mmseg_volo.files import write_json
from mmseg_volo.weights import (
    DownloadError,
    adapt_for_fine_tuning,
    load_weights,
    read_checkpoint,
    tensors_of,
)
from mmseg_volo.work_dir import METRICS, REPORT, checkpoints_in, find_checkpoint, locked


def _adopt(cfg: Config) -> None:
    """Swap a stock config's loops, hooks and metric for ours, which take the same settings."""
    if train := cfg.get("train_cfg"):
        if train.pop("by_epoch", False) or train.get("type") == "EpochBasedTrainLoop":
            raise UserError("train_cfg must count iterations, not epochs.")
        if train.get("type", "IterBasedTrainLoop") == "IterBasedTrainLoop":
            train.type = "GuardedTrainLoop"
        for scheduler in schedulers_in(cfg):
            if scheduler.type == "WarmupPolyLR":  # or further steps would be at a rate of zero
                scheduler.end = max(scheduler.get("end", 0), train.max_iters)
        wrapper = cfg.optim_wrapper
        if wrapper.get("accumulative_counts", 1) != 1:
            raise UserError(
                "optim_wrapper.accumulative_counts is not used. Set the whole batch in "
                "train_cfg.batch_size, and what a device takes in train_cfg.micro_batch_size."
            )
        if wrapper.get("type") == "AmpOptimWrapper":
            wrapper.type, cfg.amp = "OptimWrapper", wrapper.pop("dtype", None) or True
            wrapper.pop("loss_scale", None)
        wrapper.setdefault("constructor", "MergedGroupsConstructor")
    for split in "val", "test":
        if (loop := cfg.get(f"{split}_cfg")) is not None:
            loop.type = "ScoringLoop"
            if cfg[f"{split}_evaluator"] == dict(type="IoUMetric", iou_metrics=["mIoU"]):
                cfg[f"{split}_evaluator"] = dict(type="ExactIoUMetric")
    hooks = cfg.setdefault("default_hooks", {})
    for name, ours in ("logger", "ProgressHook"), ("checkpoint", "SafeCheckpointHook"):
        if (hook := hooks.get(name) or {}).get("type") in (None, "LoggerHook", "CheckpointHook"):
            # The best checkpoint by mIoU is always kept.
            kept = {key: value for key, value in hook.items() if key not in ("save_best", "rule")}
            hooks[name] = kept | dict(type=ours)


@RUNNERS.register_module()
class SegRunner(Runner):
    """Also reads `amp` (True, "bfloat16" or "float16") from the config."""

    _training = False

    @classmethod
    def from_cfg(cls, cfg: Any) -> "SegRunner":
        cfg = PlainConfig(deepcopy(cfg.to_dict() if isinstance(cfg, Config) else cfg))
        with blaming_config("the config"):
            _adopt(cfg)
            return super().from_cfg(cfg)

    def setup_env(self, env_cfg: dict) -> None:
        on_gpu = torch.cuda.is_available()
        dist_cfg = dict(env_cfg.get("dist_cfg", {}), **({} if on_gpu else dict(backend="gloo")))
        with nullcontext() if on_gpu else launching_on_cpus():
            super().setup_env({**env_cfg, "dist_cfg": dist_cfg})

    def build_logger(self, *args: Any, **kwargs: Any) -> Any:
        quieten(logger := super().build_logger(*args, **kwargs))
        return logger

    def build_visualizer(self, visualizer: Any = None) -> Any:
        """Visualizers are shared by name, so a second run would write to the first's folder."""
        if isinstance(visualizer, dict):
            visualizer = dict(visualizer, name=uuid4().hex)
        return super().build_visualizer(visualizer)

    def _log_env(self, env_cfg: dict) -> None:
        """The stock survey starts compilers to ask for their versions."""
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
        self.logger.info(f"Python {platform.python_version()}, torch {torch.__version__}, {device}")

    def dump_config(self) -> None:
        """The checkpoint hook does it, once the work dir is known to be this run's."""

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if torch.cuda.is_available():
            model.data_preprocessor._non_blocking = True  # type: ignore[union-attr, assignment]
            return super().wrap_model(model_wrapper_cfg, model)
        model = revert_sync_batchnorm(model)  # it needs GPUs
        if not self.distributed:
            return model
        unused = self.cfg.get("find_unused_parameters", False)
        return MMDistributedDataParallel(
            model, broadcast_buffers=False, find_unused_parameters=unused
        )

    def build_train_loop(self, loop: Any) -> Any:
        with blaming_config("train_cfg or train_dataloader"):
            return self._checked(super().build_train_loop(loop))

    def build_val_loop(self, loop: Any) -> Any:
        with blaming_config("val_cfg or val_dataloader"):
            return self._checked(super().build_val_loop(loop))

    def build_test_loop(self, loop: Any) -> Any:
        with blaming_config("test_cfg or test_dataloader"):
            loop = self._checked(super().build_test_loop(loop))
        loop.mode = "test"
        return loop

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        with blaming_config("optim_wrapper"):
            return super().build_optim_wrapper(optim_wrapper)

    def _checked(self, loop: Any) -> Any:
        classes = loop.dataloader.dataset.metainfo["classes"]
        if (count := unwrapped(self.model).num_classes) != len(classes):
            raise UserError(
                f"The model has {count} classes, but the data set has {len(classes)} "
                f"({listing(classes)}). Check --data-root and num_classes."
            )
        return loop

    def _init_model_weights(self) -> None:
        if self._load_from or checkpoints_in(Path(self.work_dir)):
            # All of the backbone is about to be replaced, so nothing need be downloaded.
            unwrapped(self.model).backbone.init_cfg = None
        try:
            super()._init_model_weights()
        except DownloadError as error:
            raise UserError(
                f"{error}\nTo train without pretrained weights, pass --from-scratch. To use a "
                "copy, pass --cfg-options model.backbone.init_cfg.checkpoint=FILE."
            ) from error

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict:
        checkpoint = read_checkpoint(source := find_checkpoint(filename))
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        self.load_tensors(tensors_of(checkpoint, source), source)
        say(f"Loaded {source}.")
        return checkpoint

    def load_tensors(self, tensors: dict[str, torch.Tensor], source: str) -> None:
        model = unwrapped(self.model)
        if self._training:
            adapt_for_fine_tuning(model, tensors)
        load_weights(model, tensors, source)
        self._has_loaded = True

    def load_or_resume(self) -> None:
        """The work dir's own checkpoint beats `load_from`, which only starts a run."""
        if self._training and (found := newest_whole(Path(self.work_dir))):
            resume_from(self, *found)
            self._has_loaded = True
        elif self._load_from and not self._has_loaded:
            self.load_checkpoint(self._load_from)

    def _maybe_compile(self, target: str) -> None:
        if options := self.cfg.get("compile"):
            compile_blocks(unwrapped(self.model), **(options if isinstance(options, dict) else {}))

    def train(self) -> nn.Module:
        folder = Path(self.work_dir)
        with locked(folder) if is_main_process() else nullcontext():
            if not self._resume and checkpoints_in(folder):
                raise UserError(
                    f"{folder} already holds a run. Continue it with --resume, or choose another "
                    "--work-dir."
                )
            barrier()
            self._training = True
            # `config.py` describes the run, not this start of it.
            self.cfg.update(resume=False, launcher="none")
            return super().train()

    def test(self) -> dict:
        self._training = False
        self._maybe_compile("test_step")
        metrics, folder = super().test(), Path(self.work_dir)
        metric = self.test_loop.metric
        if not metric.confusion:
            say("The images have no labels, so there is no score.")
        elif is_main_process():
            if checkpoints_in(folder):  # training's own results stay
                folder /= "test"
            write_json(folder / METRICS, metric.confusion.metrics())
            title, palette = (
                Path(self.cfg.get("load_from") or "test").name,
                self.test_loop.scheme.palette,
            )
            write_report(
                folder / REPORT, title, metric.confusion, palette, metric.worst_pictures(), {}
            )
            say(f"{metric.confusion}\nWrote {METRICS} and {REPORT} to {folder}.")
        return metrics
