"""Which form of an op runs."""

import platform

import torch
from torch import Tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def exporting() -> bool:
    """Whether the model is being recorded for another runtime, which knows only plain operators."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def tuned_for_cpu(x: Tensor) -> bool:
    """Whether to take the forms that pay only in float32 on an x86 CPU."""
    return (
        _HAS_ONEDNN
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not exporting()
    )


def chunk_elements(x: Tensor, on_cpu: int) -> int:
    """How large a temporary may be: cache-sized on a CPU, merely bounded elsewhere."""
    return on_cpu if x.is_cpu else 2**27


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a matrix product of `x` would run in."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
