import os
import socket
from pathlib import Path

import hypothesis
import pytest
import torch

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime before our code does
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # or a GPU's convolutions round to ten bits

hypothesis.settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("MMSEG_VOLO_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip(f"real images may not be redistributed, and {folder} is absent")
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small prepared data set, with an odd number of validation images."""
    from mmseg_volo_lite.prepare.shapes import write_shapes

    root = tmp_path_factory.mktemp("data") / "shapes"
    write_shapes(root, train=11, val=3)
    return root


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A work dir with a short run of the demo on `shapes`."""
    from tests.running import run

    folder = tmp_path_factory.mktemp("run")
    assert run("train", "demo", "--data-root", shapes, "--work-dir", folder, "--iters", 20) == 0
    return folder


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
