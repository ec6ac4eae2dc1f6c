"""A config and a checkpoint, read together."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmseg.registry import MODELS

from mmseg_volo.data.datasets import scheme_of
from mmseg_volo.models.devices import avoid_waiting_for_gpu
from mmseg_volo.models.work_dir import find_checkpoint
from mmseg_volo.recipes.draft import dataset_keys, describe, value_at
from mmseg_volo.recipes.fitting import without_downloads
from mmseg_volo.recipes.loading import load_config
from mmseg_volo.recipes.protocol import CHECKPOINT
from mmseg_volo.weights import load_weights, read_checkpoint, tensors_of
from mmseg_volo_lite.errors import UserError, blaming_config
from mmseg_volo_lite.labels.scheme import Scheme


@dataclass(frozen=True)
class Trained:
    cfg: Config
    source: str
    checkpoint: dict
    stored_scheme: Scheme | None  # published checkpoints have none

    @classmethod
    def read(cls, config: str | Path, checkpoint: str | Path, **settings: Any) -> "Trained":
        """`settings` are those of `load_config`. Classes and scaling come from the checkpoint."""
        if str(checkpoint).endswith(".py"):
            raise UserError(f"{checkpoint} is no checkpoint. The config comes first, then that.")
        source = find_checkpoint(checkpoint)
        content = read_checkpoint(source)
        content.pop("optimizer", None)  # twice the size of the weights
        meta = content["meta"] if isinstance(content.get("meta"), dict) else {}
        data = meta.get("dataset_meta") or {}
        scheme = Scheme.from_meta(data, source) if "label_values" in data else None
        text = meta.get("cfg") if "format_version" in meta else None
        trained_as = Config.fromstring(text, ".py") if text else None
        cfg = load_config(
            config, trained_on=scheme, trained_as=trained_as, testing=True, **settings
        )
        return cls(cfg, source, content, scheme)

    def notes(self) -> list[str]:
        """What was taken from the checkpoint in place of the config's own settings."""
        return [describe(entry) for entry in self.cfg.adjustments if entry["by"] == CHECKPOINT]

    def scheme(self) -> Scheme:
        tested_on = dataset_keys(self.cfg, "test", "val")[0]
        return self.stored_scheme or scheme_of(value_at(self.cfg, tested_on))

    def model(self, device: str | torch.device) -> Any:
        init_default_scope(self.cfg.get("default_scope", "mmseg"))
        with blaming_config("the config's model"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="mmseg[.]")  # about its own defaults
            model = revert_sync_batchnorm(MODELS.build(without_downloads(self.cfg.model)))
        load_weights(model, tensors_of(self.checkpoint, self.source), self.source)
        if model.num_classes != len(self.scheme().classes):
            raise UserError(
                f"{self.source} has {model.num_classes} classes, but the config's data set has "
                f"{len(self.scheme().classes)}. Use the config that it was trained with."
            )
        if torch.device(device).type == "cuda":
            avoid_waiting_for_gpu(model)
        return model.to(device).eval()
