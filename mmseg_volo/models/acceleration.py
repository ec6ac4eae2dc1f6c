"""`--amp` and `--compile`."""

import torch
from torch import nn
from torch.fx.experimental import _config as shapes_config

from mmseg_volo.backbones.base import Block
from mmseg_volo.ops.backend import cpu_has_bfloat16
from mmseg_volo_lite.errors import UserError


def half_dtype(amp: bool | str | None, device: torch.device) -> torch.dtype | None:
    """The type to compute in, or None for float32.

    `amp=True` is bfloat16. Without that, it is float16 on a GPU and float32 on a CPU.
    """
    if amp is True:
        if device.type == "cpu" and not cpu_has_bfloat16():
            return None
        old_gpu = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        return torch.float16 if old_gpu else torch.bfloat16
    if amp and amp not in ("bfloat16", "float16"):
        raise UserError(f"amp={amp!r} must be True, False, 'bfloat16' or 'float16'.")
    return getattr(torch, amp) if amp else None


def autocast(amp: bool | str | None, device: torch.device) -> torch.autocast:
    """The mixed-precision context for a config's `amp`. It is disabled if `amp` is unset."""
    dtype = half_dtype(amp, device)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def compile_blocks(model: nn.Module, **options: object) -> None:
    """Compile the backbone's blocks, for any image size. Those of one stage share a graph."""
    blocks: list[nn.Module] = [module for module in model.modules() if isinstance(module, Block)]
    # One graph for each stage, mode and batch of one or more: past the default limit of eight.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # By default hooks are not checked, so a block with one would run the graph of one without.
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    # By default equal sides share a symbol, so a square first image would make a square-only graph.
    shapes_config.use_duck_shape = False
    if blocks and not options.keys() & {"backend", "mode", "options"}:
        # The maps are channels-last already, and this pass fails on symbolic strides.
        options["options"] = dict(layout_optimization=False)
    for part in blocks or [model.get_submodule("backbone")]:
        part.compile(**{"dynamic": True, **options})
