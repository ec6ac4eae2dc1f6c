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
from torch import Tensor

from mmseg_volo import registration  # noqa: F401
from mmseg_volo.config import datasets_in, load_config
from mmseg_volo.data.datasets import scheme_of
from mmseg_volo.data.scheme import Scheme
from mmseg_volo.errors import UserError, blaming_config
from mmseg_volo.weights import load_weights, read_checkpoint, tensors_of
from mmseg_volo.work_dir import find_checkpoint


@dataclass(frozen=True)
class Trained:
    cfg: Config
    source: str
    tensors: dict[str, Tensor]
    stored_scheme: Scheme | None  # published checkpoints have none

    @classmethod
    def read(cls, config: str | Path, checkpoint: str | Path, **settings: Any) -> "Trained":
        """`settings` are those of `load_config`. Classes and scaling come from the checkpoint."""
        if str(checkpoint).endswith(".py"):
            raise UserError(f"{checkpoint} is no checkpoint. The config comes first, then that.")
        source = find_checkpoint(checkpoint)
        content = read_checkpoint(source)
        meta = (
            content["meta"].get("dataset_meta") if isinstance(content.get("meta"), dict) else None
        )
        scheme = Scheme.from_meta(meta, source) if meta and "label_values" in meta else None
        cfg = load_config(config, trained_on=scheme, **settings)
        return cls(cfg, source, tensors_of(content, source), scheme)

    def scheme(self) -> Scheme:
        return self.stored_scheme or scheme_of(dict(datasets_in(self.cfg))["test"])

    def model(self, device: str | torch.device) -> Any:
        init_default_scope(self.cfg.get("default_scope", "mmseg"))
        with blaming_config("the config's model"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="mmseg[.]")  # about its own defaults
            model = revert_sync_batchnorm(MODELS.build(self.cfg.model))
        load_weights(model, self.tensors, self.source)
        if model.num_classes != len(self.scheme().classes):
            raise UserError(
                f"{self.source} has {model.num_classes} classes, but the config's data set has "
                f"{len(self.scheme().classes)}. Use the config that it was trained with."
            )
        return model.to(device).eval()
