"""Which form of an op runs."""

import os
import platform
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from mmseg_volo_lite.errors import UserError

_HAS_TRITON = find_spec("triton") is not None
_IS_X86 = platform.machine() in ("x86_64", "AMD64")


@cache
def cpu_has_bfloat16() -> bool:
    """Whether the CPU multiplies in bfloat16 itself. Emulating it is slower than float32."""
    if not torch.backends.mkldnn.is_available() or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    return not _IS_X86 or torch.cpu._is_avx512_bf16_supported()


_TUNED_TYPES: list[torch.dtype] = []
if _IS_X86 and torch.backends.mkldnn.is_available():
    _TUNED_TYPES = [torch.float32, torch.bfloat16] if cpu_has_bfloat16() else [torch.float32]


def exporting() -> bool:
    """Whether the model is being recorded for another runtime, which knows only plain operators."""
    # Before PyTorch 2.12, `torch.compiler.is_exporting()` is also true under `torch.compile`.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def tracing() -> bool:
    """Whether the compiler or an exporter is following the model's steps."""
    return torch.compiler.is_compiling() or exporting()


def chosen_backend() -> str:
    """The value of `MMSEG_VOLO_BACKEND`."""
    choice = os.environ.get("MMSEG_VOLO_BACKEND") or "auto"
    if choice not in ("auto", "torch", "triton", "plain"):
        raise UserError(f"MMSEG_VOLO_BACKEND={choice} must be auto, torch, triton or plain.")
    return choice


def _operators_are_intercepted() -> bool:
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    modes = torch.overrides._get_current_function_mode_stack()
    return any(not isinstance(mode, DeviceContext) for mode in modes)  # that is a default device


def inspected() -> bool:
    """Whether only the plain definitions will do, because something follows each operator.

    That is a FLOP counter, `torch.jit.trace`, a `torch.func` transform or the user's own request.
    The compiler and `torch.export` are not: the fast forms are written for them too.
    """
    if chosen_backend() == "plain":
        return True
    if torch.compiler.is_compiling():
        return False
    return torch.jit.is_tracing() or _operators_are_intercepted()


@cache
def _suits_the_kernels(device: torch.device) -> bool:
    """An NVIDIA card from Ampere on, and the C compiler that Triton builds its launcher with."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    recent = torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(_HAS_TRITON and compiler and headers and recent)


@torch.compiler.assume_constant_result
def _auto_picks_triton(device: torch.device) -> bool:
    # The kernels' atomic sums come in no fixed order.
    repeatable = torch.are_deterministic_algorithms_enabled()
    return device.type == "cuda" and not repeatable and _suits_the_kernels(device)


def uses_triton(x: Tensor) -> bool:
    """What `MMSEG_VOLO_BACKEND` asks for."""
    if (choice := chosen_backend()) in ("torch", "plain") or exporting():
        return False
    if choice == "auto":
        return x.dtype != torch.float64 and _auto_picks_triton(x.device)
    runs_here = x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    if not _HAS_TRITON or not runs_here or x.dtype == torch.float64:
        raise UserError(
            "MMSEG_VOLO_BACKEND=triton needs Triton, a GPU (or TRITON_INTERPRET=1) and floats of "
            f"32 bits or fewer, but the model runs on {x.device} in {x.dtype}. Use auto."
        )
    return True


def tuned_for_cpu(x: Tensor) -> bool:
    """Whether to take the forms that pay only on an x86 CPU, in a type that it multiplies fast."""
    return x.is_cpu and compute_dtype(x) in _TUNED_TYPES and not exporting()


def eager_on_cpu(x: Tensor) -> bool:
    """`tuned_for_cpu`, for forms that the compiler cannot trace or does better itself."""
    return not torch.compiler.is_compiling() and tuned_for_cpu(x)


def chunk_elements(x: Tensor, on_cpu: int) -> int:
    """How large a temporary may be: cache-sized on a CPU, merely bounded elsewhere."""
    return on_cpu if x.is_cpu else 2**27


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an operator on these tensors."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a matrix product of `x` would run in."""
    device = "cpu" if x.is_cpu else x.device.type  # the name takes longer than all the rest
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return x.dtype


def at_least_float32(x: Tensor) -> Tensor:
    """`x` itself, unless it is of a half type."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
