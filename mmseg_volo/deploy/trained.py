"""A config and a checkpoint, read together."""

import json
import warnings
from contextlib import suppress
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
from mmseg_volo.recipes.describing import describe_model
from mmseg_volo.recipes.draft import Draft, dataset_keys, describe, value_at
from mmseg_volo.recipes.fitting import without_downloads
from mmseg_volo.recipes.loading import load_config
from mmseg_volo.recipes.protocol import CHECKPOINT
from mmseg_volo.recipes.reading import as_draft, read_config
from mmseg_volo.weights import load_weights, read_checkpoint, tensors_of
from mmseg_volo.weights.stored_config import config_for_testing
from mmseg_volo_lite.errors import UserError, blaming_config
from mmseg_volo_lite.labels.scheme import Scheme
from mmseg_volo_lite.predict.spec import Spec
from mmseg_volo_lite.work_dir import CONFIG, find_checkpoint


def _own_config(content: dict, source: str) -> Draft:
    """Not the work dir's `config.py`: that is a program, which only the user may choose to run."""
    try:
        settings = config_for_testing(content, source)
    except UserError as refusal:
        config = Path(source).with_name(CONFIG)
        hint = f" Here that is `{config} {config.parent}`." if config.is_file() else ""
        raise UserError(f"{refusal}{hint}") from refusal
    for key in "work_dir", "adjustments":
        settings.pop(key, None)
    draft = as_draft(Config(settings), filename=source)
    for dataset in map(draft.get, dataset_keys(draft.cfg)):
        if dataset.get("type") == "DemoShapes":  # it would write where the checkpoint says
            dataset.type = "SegFolders"
    return draft


@dataclass(frozen=True)
class Trained:
    """A checkpoint's content, the file that it is from, and the config to test it with."""

    cfg: Config
    source: str
    checkpoint: dict
    stored_scheme: Scheme | None  # published checkpoints have none

    @classmethod
    def read(
        cls, model: str | Path, checkpoint: str | Path | None = None, **settings: Any
    ) -> "Trained":
        """`model` is a checkpoint or a work dir; or a config, if `checkpoint` is given too.

        `settings` are those of `load_config`. Classes and scaling come from the checkpoint.
        """
        if str(checkpoint or model).endswith(".py"):
            raise UserError(f"{checkpoint or model} is no checkpoint. Give one after the config.")
        draft = None
        if checkpoint:  # first, since it may import the classes that the checkpoint names
            with blaming_config(f"the config {model}"):
                draft = read_config(model)
        source = find_checkpoint(checkpoint or model)
        content = read_checkpoint(source)
        content.pop("optimizer", None)  # twice the size of the weights
        meta = content["meta"] if isinstance(content.get("meta"), dict) else {}
        data = meta.get("dataset_meta") or {}
        scheme = Scheme.from_meta(data, source) if "label_values" in data else None
        trained_as = None
        if not draft:
            draft = _own_config(content, source)
        elif "format_version" in meta:
            with suppress(UserError):  # then the config that was given is all that there is
                trained_as = Config(config_for_testing(content, source))
        cfg = load_config(draft, trained_on=scheme, trained_as=trained_as, testing=True, **settings)
        return cls(cfg, source, content, scheme)

    def spec(self, model: Any) -> Spec:
        """Of `self.model(...)`: the checkpoint's own, with any changes that the user has made."""
        meta = self.checkpoint.get("meta")
        stored = meta.get("spec") if isinstance(meta, dict) else None
        scale = Spec.from_dict(stored, self.source).trained if stored else None
        return describe_model(self.cfg, model, self.scheme(), scale)

    def spec_json(self) -> str:
        """The spec, as an exported file carries it."""
        return json.dumps(self.spec(self.model("cpu")).to_dict(), ensure_ascii=False)

    def notes(self) -> list[str]:
        """What was taken from the checkpoint in place of the config's own settings."""
        return [describe(entry) for entry in self.cfg.adjustments if entry["by"] == CHECKPOINT]

    def scheme(self) -> Scheme:
        """The checkpoint's classes, or else those of the config's data set."""
        tested_on = dataset_keys(self.cfg, "test", "val")[0]
        return self.stored_scheme or scheme_of(value_at(self.cfg, tested_on))

    def model(self, device: str | torch.device) -> Any:
        """A new segmentor with the checkpoint's weights, in evaluation mode."""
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
