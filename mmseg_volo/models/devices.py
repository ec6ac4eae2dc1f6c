"""Which device a model runs on."""

import os
import re
import shutil
import subprocess
from copy import copy
from typing import Any

import torch
from mmseg.models import SegDataPreProcessor
from torch import nn

from mmseg_volo_lite.errors import UserError

_ON_THE_CPU = "To use the CPU instead, set CUDA_VISIBLE_DEVICES= (to nothing)."


def _drivers_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver runs, if this process may use a card."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0") in ("", "-1", "NoDevFiles"):
        return None
    if not (program := shutil.which("nvidia-smi")):
        return None
    report = subprocess.run([program], capture_output=True, text=True, errors="replace")
    version = re.search(r"CUDA (?:\w+ )?Version: *(\d+)\.(\d+)", report.stdout)
    return (int(version[1]), int(version[2])) if version and not report.returncode else None


def _reinstall(cuda: str) -> str:
    index = f"https://download.pytorch.org/whl/{cuda}"
    return f"pip install --force-reinstall torch --index-url {index}"


def _check_no_card_lies_idle() -> None:
    if not (driver := _drivers_cuda()):
        return
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    if driver >= (13, 0):
        build = "cu130"
    elif driver >= (12, 8):
        build = "cu128"
    else:
        build = "cu126"
    fix = f"Run `{_reinstall(build)}`." if driver >= (12, 0) else "Update the NVIDIA driver."
    raise UserError(
        f"This machine has a GPU, but PyTorch cannot use it: it is built for {built_for}, and the "
        f"driver runs CUDA {driver[0]}.{driver[1]} at most. {fix} {_ON_THE_CPU}"
    )


def _check_card_is_supported() -> None:
    architectures = " ".join(torch.cuda.get_arch_list())
    built = [int(number) for number in re.findall(r"sm_(\d+)", architectures)]
    major, minor = torch.cuda.get_device_capability()
    if built and 10 * major + minor < min(built):
        raise UserError(
            f"This PyTorch has no code for the {torch.cuda.get_device_name()} (sm_{major}{minor}). "
            f"Run `{_reinstall('cu126')}`. {_ON_THE_CPU}"
        )


def pick_device(wanted: str | torch.device | None = None) -> torch.device:
    """`wanted`, or else the GPU if there is one. A GPU that PyTorch cannot use is an error."""
    if wanted and torch.device(wanted).type != "cuda":
        return torch.device(wanted)
    if torch.cuda.is_available():
        _check_card_is_supported()
        return torch.device(wanted or "cuda")
    _check_no_card_lies_idle()
    if wanted:
        raise UserError(f"device={wanted!r}, but PyTorch finds no GPU. Use 'cpu'.")
    return torch.device("cpu")


class UnblockingPreProcessor(SegDataPreProcessor):
    """`SegDataPreProcessor` that swaps BGR and RGB without making the CPU wait for the GPU.

    The stock one swaps by a list of indices, and waits while that list is sent to the device.
    """

    def forward(self, data: dict, training: bool = False) -> dict[str, Any]:
        if not (self.channel_conversion and len(data["inputs"][0]) == 3):
            return super().forward(data, training)
        swapped = [image.flip(0) for image in self.cast_data(data["inputs"])]
        rest = copy(self)  # other threads may be using `self`
        rest.channel_conversion = False
        return SegDataPreProcessor.forward(rest, {**data, "inputs": swapped}, training)


def avoid_waiting_for_gpu(model: nn.Module) -> None:
    """Let a segmentor's preprocessor queue its copies to the GPU, and not wait for them."""
    preprocessor: Any = model.data_preprocessor
    preprocessor._non_blocking = True
    if type(preprocessor) is SegDataPreProcessor:
        preprocessor.__class__ = UnblockingPreProcessor
