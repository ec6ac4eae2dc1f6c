"""MMEngine's Runner, with our loops, loading and process groups."""

import platform
from contextlib import nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object, barrier, is_main_process, master_only
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS, RUNNERS
from mmengine.runner import Runner
from torch import nn

from mmseg_volo.compat import launching_on_cpus
from mmseg_volo.data.building import survey_labels
from mmseg_volo.engine.adoption import adopt
from mmseg_volo.engine.checkpoint_hook import SafeCheckpointHook
from mmseg_volo.engine.fine_tuning import adapt_for_fine_tuning
from mmseg_volo.engine.guard import guarded
from mmseg_volo.engine.locking import locked
from mmseg_volo.engine.progress import quieten, say
from mmseg_volo.engine.resume import check_resumable, newest_whole, resume_from
from mmseg_volo.engine.step import unwrapped
from mmseg_volo.models.acceleration import compile_blocks
from mmseg_volo.models.devices import avoid_waiting_for_gpu, pick_device
from mmseg_volo.recipes.fitting import without_downloads
from mmseg_volo.recipes.plain import plain_content
from mmseg_volo.recipes.recipe import OF_THE_MACHINE
from mmseg_volo.recipes.text import PlainConfig
from mmseg_volo.weights import DownloadError, load_weights, read_checkpoint, tensors_of
from mmseg_volo_lite.errors import UserError, blaming_config, listing
from mmseg_volo_lite.predict.spec import TrainedScale
from mmseg_volo_lite.scoring.testing import write_results
from mmseg_volo_lite.work_dir import (
    CONFIG,
    HISTORY,
    LAST,
    METRICS,
    REPORT,
    check_writable,
    checkpoints_in,
    find_checkpoint,
    folder_for_test_results,
)

OWN_RUN = "work_dir"  # as `resume`: continue the work dir's run, and take `load_from` as its start


@RUNNERS.register_module()
class SegRunner(Runner):
    """Also reads `amp` (True, "bfloat16" or "float16") from the config."""

    _training = False
    _resumed: tuple[str, dict] | None = None
    started: float | None = None  # when the command did, by `time.monotonic`
    split = "val"  # that `test` scores
    already_read: dict | None = None  # the content of `load_from`, if the caller has it

    @classmethod
    def from_cfg(cls, cfg: Any) -> "SegRunner":
        """Build a runner from a copy of `cfg`, with our parts in place of the stock ones."""
        cfg = PlainConfig(plain_content(cfg) if isinstance(cfg, Config) else deepcopy(cfg))
        pick_device()
        with blaming_config("the config"):
            adopt(cfg)
            return super().from_cfg(cfg)

    def setup_env(self, env_cfg: dict) -> None:
        """Also lets several ranks run on CPUs."""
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

    def build_model(self, model: Any) -> nn.Module:
        if isinstance(model, dict) and (self._load_from or checkpoints_in(Path(self.work_dir))):
            model = without_downloads(model)
        return super().build_model(model)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        """On CPUs, which the stock method cannot distribute over, SyncBN becomes BatchNorm."""
        if torch.cuda.is_available():
            avoid_waiting_for_gpu(model)
            return super().wrap_model(model_wrapper_cfg, model)
        model = revert_sync_batchnorm(model)  # it needs GPUs
        if not self.distributed:
            return model
        unused = self.cfg.get("find_unused_parameters", False)
        settings = model_wrapper_cfg or dict(broadcast_buffers=False, find_unused_parameters=unused)
        settings = {"type": "MMDistributedDataParallel", **settings}
        return MODEL_WRAPPERS.build(settings, default_args=dict(module=model))

    def build_train_loop(self, loop: Any) -> Any:
        with blaming_config("train_cfg or train_dataloader"):
            return self._checked(super().build_train_loop(loop))

    def build_val_loop(self, loop: Any) -> Any:
        with blaming_config("val_cfg, val_dataloader or val_evaluator"):
            return self._checked(super().build_val_loop(loop))

    def build_test_loop(self, loop: Any) -> Any:
        with blaming_config("test_cfg, test_dataloader or test_evaluator"):
            return self._checked(super().build_test_loop(loop))

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        with blaming_config("optim_wrapper"):
            return guarded(super().build_optim_wrapper(optim_wrapper))

    def build_param_scheduler(self, scheduler: Any) -> Any:
        with blaming_config("param_scheduler"):
            return super().build_param_scheduler(scheduler)

    def scale_lr(self, optim_wrapper: Any, auto_scale_lr: dict | None = None) -> None:
        """By the whole step's batch, which need not be the loader's."""
        per_rank = self.train_loop.batch_size / self.world_size
        self._train_dataloader: Any = {**self._train_dataloader, "batch_size": per_rank}
        with blaming_config("auto_scale_lr"):
            super().scale_lr(optim_wrapper, auto_scale_lr)

    def _checked(self, loop: Any) -> Any:
        classes = loop.dataloader.dataset.metainfo["classes"]
        if (count := unwrapped(self.model).num_classes) != len(classes):
            raise UserError(
                f"The model has {count} classes, but the data set has {len(classes)} "
                f"({listing(classes)}). Check --data-root and num_classes."
            )
        return loop

    def _check_same_numbering(self) -> None:
        """Validation may name its classes otherwise, but not give one name another number."""
        if self.val_loop is None:
            return
        loops = self.train_loop, self.val_loop
        trained, scored = (list(loop.dataloader.dataset.metainfo["classes"]) for loop in loops)
        if moved := [own for own, other in zip(scored, trained) if own != other and own in trained]:
            raise UserError(
                f"val_dataloader numbers {listing(moved)} otherwise than train_dataloader. Give "
                "both data sets the same metainfo."
            )

    def _check_same_plan(self) -> None:
        """Each rank has planned for its own machine."""
        own = {k: v for k, v in self.cfg.get("recipe", {}).items() if k not in OF_THE_MACHINE}
        for other in all_gather_object(own):
            if name := next((name for name in own if own[name] != other.get(name)), None):
                raise UserError(
                    f"The ranks' machines differ, so they planned recipe.{name} as {own[name]} and "
                    f"as {other.get(name)}. Choose one with --cfg-options."
                )

    def _init_model_weights(self) -> None:
        try:
            super()._init_model_weights()
        except DownloadError as error:
            raise UserError(
                f"{error}\nTo train without pretrained weights, pass --from-scratch. To use a "
                "copy, pass --cfg-options model.backbone.init_cfg.checkpoint=FILE."
            ) from error

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict:
        """Load the weights of a file, URL or work dir; for training, adapted to the data."""
        source, model = find_checkpoint(filename), unwrapped(self.model)
        checkpoint, self.already_read = self.already_read or read_checkpoint(source), None
        checkpoint["state_dict"] = tensors_of(checkpoint, source)
        if self._training:
            adapt_for_fine_tuning(
                model, checkpoint, self.train_dataloader.dataset.metainfo["classes"]
            )
        self._resume = False  # or EMAHook would carry on with the other run's average
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        load_weights(model, checkpoint["state_dict"], source)
        self._has_loaded = True
        say(f"Loaded {source}.")
        return checkpoint

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """For hooks. Their files must not spoil the run's own."""
        keepers = (hook for hook in self.hooks if isinstance(hook, SafeCheckpointHook))
        if not any(hook.claims(self, Path(out_dir, filename)) for hook in keepers):
            super().save_checkpoint(out_dir, filename, *args, **kwargs)

    def load_or_resume(self) -> None:
        """Continue the run that `train` has found, or else load `load_from`."""
        if self._resumed:
            resume_from(self, *self._resumed)
            self._resumed, self._has_loaded = None, True
        elif self._load_from and not self._has_loaded:
            self.load_checkpoint(self._load_from)

    def _find_run_to_resume(self, folder: Path) -> None:
        """The work dir's own checkpoint beats `load_from`, which only starts a run."""
        self._resumed = newest_whole(folder)
        if not self._resumed and self._load_from and self._resume and self._resume != OWN_RUN:
            source = find_checkpoint(self._load_from)  # as MMEngine reads these two settings
            self._resumed = source, read_checkpoint(source)
        if self._resumed:
            check_resumable(*self._resumed, self._randomness_cfg.get("seed"))
            # Before the loop is built, as its sampler takes the seed.
            self.set_randomness(
                **{**self._randomness_cfg, "seed": self._resumed[1]["meta"]["seed"]}
            )

    def _scale_of_images(self) -> TrainedScale | None:
        """A new run reads all its labels for this. A resumed one has done so."""
        if self._resumed:
            return TrainedScale.of(self._resumed[1]["meta"].get("spec", {}).get("trained"))
        loops = filter(None, (self.train_loop, self.val_loop))
        return survey_labels(*(loop.dataloader.dataset for loop in loops))

    def _maybe_compile(self, target: str) -> None:
        if options := self.cfg.get("compile"):
            options = options if isinstance(options, dict) else {}
            with blaming_config("the config's compile"):
                compile_blocks(unwrapped(self.model), **options)

    def train(self) -> nn.Module:
        """Lock and check the work dir, check the labels, and train."""
        folder = Path(self.work_dir)
        with locked(folder) if is_main_process() else nullcontext():
            if not self._resume and checkpoints_in(folder):
                raise UserError(
                    f"{folder} already holds a run. Continue it with --resume, or choose another "
                    "--work-dir."
                )
            check_writable(folder, CONFIG, HISTORY, LAST, METRICS, REPORT)
            if self._train_loop is None:
                raise UserError("The config has no train_cfg, train_dataloader and optim_wrapper.")
            barrier()
            self._check_same_plan()
            self._training = True
            self._find_run_to_resume(folder)
            self._check_same_numbering()
            self.trained_scale = self._scale_of_images()
            # `config.py` describes the run, not this start of it.
            self.cfg.update(resume=False, launcher="none")
            return super().train()

    def test(self) -> dict:
        """Score the test set, and write the results."""
        folder = folder_for_test_results(Path(self.work_dir), self.split)
        self._training = False
        self._maybe_compile("test_step")
        metrics, metric = super().test(), self.test_loop.metric
        if not metric.confusion:
            say("No labels were scored.")
        elif is_main_process():
            title, palette = Path(self._load_from or "test").name, self.test_loop.scheme.palette
            summary, worst = metric.summary(metrics), metric.worst_pictures()
            say(write_results(folder, title, metric.confusion, summary, palette, worst))
        return metrics
