"""Compile every Triton kernel for sm_80 and sm_90, with no GPU, and print what it takes."""

import os
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from mmseg_volo.ops import aggregated_triton, argmax_triton, cross_entropy_triton, outlook_triton
from mmseg_volo.ops.resample import bilinear_map
from mmseg_volo.tables import table_text

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}  # per block, on an A100 and an H100
_TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
}


def launches(dtype: torch.dtype) -> list[tuple[Any, dict]]:
    """Each kernel with the arguments that the operators give it, on maps as wide as stage 1's."""
    seen = []

    def record(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **named: Any) -> None:
        seen.append((kernel, dict(zip(kernel.arg_names, arguments)) | named))

    def make(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, requires_grad=dtype.is_floating_point)

    single = dict(dtype=torch.float32)
    tokens = [
        *(make(1, 8, 128, 3, 24) for _ in range(3)),
        make(1, 16, 3, 24, **single),
        make(1, 16, 3, 24),
    ]
    shapes = (3, 24), (3,), (3, 9), (3, 24, 9), (3, 9), (3, 8, 128, 16)
    taps = [make(8, 1, 1, dtype=torch.int64), torch.zeros(8, 1, 1)]
    with patch.object(triton.JITFunction, "run", record):
        for out in (
            outlook_triton.outlook(make(1, 4, 4, 6, 32), make(1, 2, 2, 6, 9, 9, **single)),
            aggregated_triton.aggregate(
                [*tokens, *(make(*shape, **single) for shape in shapes), *taps]
            )[0],
            cross_entropy_triton.cross_entropy(
                make(1, 4, 4, 150),
                make(1, 16, 16, dtype=torch.int64),
                torch.zeros(1, 16, 16),
                False,
            )[0],
        ):
            out.sum().backward()
        argmax_triton.argmax(
            make(4, 4, 150).detach(), *bilinear_map(4, 16, False).taps(torch.device("cpu"))
        )
    return seen


def resources(kernel: Any, arguments: dict, arch: int) -> tuple[int, int, int]:
    """Registers per thread, spilled bytes and shared bytes."""
    options = {key: value for key, value in arguments.items() if key not in kernel.arg_names}
    # At a launch, Triton also makes a constant of each integer that is 1.
    ones = {name for name, value in arguments.items() if type(value) is int and value == 1}
    constants = {
        p.name: arguments[p.name] for p in kernel.params if p.is_constexpr or p.name in ones
    }

    def kind(name: str) -> str:
        value = arguments[name]
        if isinstance(value, torch.Tensor):
            return f"*{_TYPES[value.dtype]}"
        return "constexpr" if name in constants else "fp32" if isinstance(value, float) else "i32"

    # And it notes which addresses and integers are multiples of 16.
    aligned = {
        (place,): [["tt.divisibility", 16]]
        for place, name in enumerate(kernel.arg_names)
        if kind(name).startswith("*") or (kind(name) == "i32" and arguments[name] % 16 == 0)
    }
    source = ASTSource(kernel, {name: kind(name) for name in kernel.arg_names}, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    with tempfile.TemporaryDirectory() as folder:
        (ptx := Path(folder, "kernel.ptx")).write_text(compiled.asm["ptx"])
        command = [
            get_ptxas(arch).path,
            "-v",
            f"--gpu-name=sm_{arch}{'a' * (arch == 90)}",
            ptx,
            "-o",
            os.devnull,
        ]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    registers, spills = (
        int(re.findall(p, log)[0]) for p in (r"Used (\d+) reg", r"(\d+) bytes spill stores")
    )
    return registers, spills, compiled.metadata.shared


def main() -> int:
    rows, fits = [], True
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        for (kernel, arguments), arch in product(launches(dtype), SHARED_BYTES):
            used = resources(kernel, arguments, arch)
            name = f"{kernel.__module__.split('.')[-1].split('_')[0]} {kernel.__name__}"
            rows.append(
                (
                    name + " adjoint" * arguments.get("ADJOINT", False),
                    _TYPES[dtype],
                    f"sm_{arch}",
                    *used,
                )
            )
            fits &= used[2] <= SHARED_BYTES[arch]
    header = ("kernel", "type", "target", "registers", "spilled bytes", "shared bytes")
    print(table_text(header, sorted(rows), "<<<>>>"))
    return int(not fits)


if __name__ == "__main__":
    sys.exit(main())
