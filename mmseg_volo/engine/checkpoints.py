"""What a checkpoint holds, and how it is written."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmseg_volo.engine.step import unwrapped
from mmseg_volo.recipes.describing import describe_model
from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.files import replacing
from mmseg_volo_lite.labels.scheme import Scheme

FORMAT_VERSION = 1


def _on_host(content: Any) -> Any:
    """Only tensors and built-in containers, so that a plain `torch.load` reads the file."""
    if isinstance(content, dict):
        return {key: _on_host(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return (list if isinstance(content, list) else tuple)(map(_on_host, content))
    if isinstance(content, np.generic):
        return content.item()
    return content.detach().cpu() if isinstance(content, torch.Tensor) else content


def checkpoint_of(runner: Any, done: int) -> dict:
    """In MMEngine's layout, plus the loop's own state."""
    loop, hub = runner.train_loop, runner.message_hub
    # What hooks have stored in the hub to find after a resume.
    resumed = {k: v for k, v in hub.runtime_info.items() if hub._resumed_keys.get(k, True)}
    notes = {k: v for k, v in resumed.items() if type(v) in (bool, int, float, str)}
    meta = dict(
        format_version=FORMAT_VERSION,
        iter=done,
        epoch=done // loop.iteration_of(1) if loop.by_epoch else 0,
        seed=loop.seed,
        experiment_name=runner.experiment_name,
        cfg=runner.cfg.pretty_text,
        dataset_meta=runner.train_dataloader.dataset.metainfo,
    )
    scheme, scale = Scheme.from_meta(meta["dataset_meta"]), getattr(runner, "trained_scale", None)
    meta["spec"] = describe_model(runner.cfg, unwrapped(runner.model), scheme, scale).to_dict()
    checkpoint = dict(
        meta=meta,
        state_dict=unwrapped(runner.model).state_dict(),
        optimizer=runner.optim_wrapper.state_dict(),
        param_schedulers=[scheduler.state_dict() for scheduler in runner.param_schedulers or []],
        message_hub=dict(
            log_scalars={}, runtime_info=notes | dict(cfg=meta["cfg"]), resumed_keys={}
        ),
        loop=loop.state_dict(),
    )
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    return _on_host(checkpoint)


def write_checkpoint(checkpoint: dict, path: Path, left_out: list[str]) -> None:
    """Write it whole or not at all, without the parts `left_out`. Its numbers must be finite."""
    moments = checkpoint["optimizer"]["state"].values()
    tensors = [*checkpoint["state_dict"].values(), *(t for m in moments for t in m.values())]
    if not all(t.isfinite().all() for t in tensors if isinstance(t, torch.Tensor)):
        raise UserError(
            f"The weights overflowed by iteration {checkpoint['meta']['iter']}, so they are not "
            "saved and the run stops. Earlier checkpoints are intact. Lower the learning rate."
        )
    with replacing(path) as file:
        torch.save({part: x for part, x in checkpoint.items() if part not in left_out}, file)
