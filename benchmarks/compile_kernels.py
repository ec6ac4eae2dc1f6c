"""Compile every Triton kernel for each supported card, with no GPU, and print what it takes."""

import argparse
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

from mmseg_volo.ops.gpu import aggregated as aggregated_triton
from mmseg_volo.ops.gpu import argmax as argmax_triton
from mmseg_volo.ops.gpu import cross_entropy as cross_entropy_triton
from mmseg_volo.ops.gpu import deformable as deformable_triton
from mmseg_volo.ops.gpu import outlook as outlook_triton
from mmseg_volo.ops.resample import bilinear_map
from mmseg_volo_lite.tables import table_text

# What one block may use, by compute capability.
SHARED_BYTES = {
    80: 163 * 1024,  # A100
    86: 99 * 1024,  # RTX 30, A10
    89: 99 * 1024,  # RTX 40, L4
    90: 227 * 1024,  # H100
    100: 227 * 1024,  # B200
    120: 99 * 1024,  # RTX 50
}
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
            deformable_triton.weighted_samples(
                make(1, 21, 8, 32),
                make(1, 21, 8, 3, 4, 2, **single),
                make(1, 21, 8, 12, **single),
                [1, 1, 2, 2, 4, 4],
            ),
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


def compile_for(kernel: Any, arguments: dict, arch: int) -> Any:
    """The kernel as a launch with these arguments would compile it on that card."""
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
    return triton.compile(source, GPUTarget("cuda", arch, 32), options)


def registers_and_spills(ptx: str, arch: int) -> tuple[int, int]:
    """Registers per thread and spilled bytes, as `ptxas` reports them."""
    target = re.findall(r"\.target (sm_\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.ptx")).write_text(ptx)
        command = [get_ptxas(arch).path, "-v", f"--gpu-name={target}", path, "-o", os.devnull]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    registers = re.findall(r"Used (\d+) reg", log)[0]
    spills = re.findall(r"(\d+) bytes spill stores", log)[0]
    return int(registers), int(spills)


def faults_of(compiled: Any, arch: int) -> list[str]:
    faults = []
    if compiled.metadata.shared > SHARED_BYTES[arch]:
        faults.append("too much shared memory")
    if "wgmma" in compiled.asm["ptx"]:  # Triton is reported to miscompile it
        faults.append("uses wgmma")
    return faults


def main() -> int:
    types = {_TYPES[dtype]: dtype for dtype in (torch.float32, torch.float16, torch.bfloat16)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=types, default=list(types))
    parser.add_argument("--targets", nargs="+", type=int, choices=SHARED_BYTES)
    parser.add_argument("--quick", action="store_true", help="count no registers or spills")
    options = parser.parse_args()

    rows = []
    for type_name, arch in product(options.types, options.targets or SHARED_BYTES):
        for kernel, arguments in launches(types[type_name]):
            compiled = compile_for(kernel, arguments, arch)
            op = kernel.__module__.split(".")[-1].split("_")[0]
            name = f"{op} {kernel.__name__}" + " adjoint" * arguments.get("ADJOINT", False)
            used = ("-", "-") if options.quick else registers_and_spills(compiled.asm["ptx"], arch)
            verdict = ", ".join(faults_of(compiled, arch)) or "ok"
            rows.append((name, type_name, f"sm_{arch}", *used, compiled.metadata.shared, verdict))
    header = ("kernel", "type", "target", "registers", "spilled bytes", "shared bytes", "verdict")
    print(table_text(header, sorted(rows), "<<<>>><"))
    return int(any(row[-1] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
