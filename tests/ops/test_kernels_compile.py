import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_every_kernel_compiles_for_every_card_within_its_shared_memory_and_without_wgmma():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.compile_kernels", "--quick"]
    run = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    for card in 80, 86, 89, 90, 100, 120:
        verdicts = [line.split()[-1] for line in run.stdout.splitlines() if f"sm_{card}" in line]
        assert verdicts == ["ok"] * 11 * 3  # kernels, number types
