import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_every_kernel_compiles_for_both_cards_within_their_shared_memory():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.compile_kernels"]
    run = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("sm_80") == run.stdout.count("sm_90") == 9 * 3
