"""Our exported files beside PyTorch's export of the stock networks, both in ONNX Runtime."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.baseline import build
from benchmarks.models import PAIRS
from benchmarks.timing import Row, take_turns
from mmseg_volo.deploy.export import export
from mmseg_volo.deploy.trained import Trained
from mmseg_volo.deploy.window import WindowModel
from mmseg_volo_lite import Predictor
from mmseg_volo_lite.parallel import cores

SIZE = (512, 512)
# Prints the seconds and megabytes that a new process needs to open a file. Linux only.
_LOAD = """
import sys, time
import onnxruntime
from mmseg_volo_lite import Predictor

def megabytes():
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    return int(status["VmRSS"].split()[0]) * 1024 / 1e6

opener = Predictor if sys.argv[2] == "Predictor" else onnxruntime.InferenceSession
before, start = megabytes(), time.perf_counter()
model = opener(sys.argv[1])
print(time.perf_counter() - start, megabytes() - before)
"""


class _FullSize(WindowModel):
    def forward(self, image: Tensor) -> Tensor:
        return F.interpolate(super().forward(image)[0], SIZE, mode="bilinear")


def export_stock(name: str, path: Path) -> None:
    """With the input and the output `logits` of our own files."""
    model = _FullSize(build(name, stock=True)).eval().requires_grad_(False)
    names: Any = dict(input_names=["image"], output_names=["logits"])
    example = (torch.zeros(1, 3, *SIZE),)
    torch.onnx.export(model, example, path, external_data=False, verbose=False, **names)


def export_ours(name: str, path: Path) -> None:
    """What `mmseg-volo export` writes for the same weights."""
    checkpoint = path.with_suffix(".pth")
    torch.save({"state_dict": build(name).state_dict()}, checkpoint)
    export(Trained.read(name, checkpoint), path, SIZE)


def _loading(path: Path, opener: str) -> list[float]:
    printed = subprocess.check_output([sys.executable, "-c", _LOAD, path, opener])
    return [float(word) for word in printed.split()]


def _session(path: Path) -> Any:
    """With the default settings, but kept to this process's cores and idle between turns."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = cores()
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])


def compare(name: str, stock: Path, ours: Path) -> Iterator[Row]:
    """File size, loading and speed: in a plain session, and through `Predictor`."""
    yield Row(f"file {name}", stock.stat().st_size / 1e6, ours.stat().st_size / 1e6, "MB")
    seconds, megabytes = zip(
        _loading(stock, "session"), _loading(ours, "session"), _loading(ours, "Predictor")
    )
    yield Row(f"load {name}", seconds[0], seconds[1], "s", f"{seconds[2]:.2f} in Predictor")
    remark = f"{megabytes[2]:.0f} in Predictor"
    yield Row(f"memory once loaded {name}", megabytes[0], megabytes[1], "MB", remark)

    photo = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)
    feed = {"image": np.ascontiguousarray(photo.transpose(2, 0, 1)[None], np.float32)}
    theirs, mine, predictor = _session(stock), _session(ours), Predictor(ours, device="cpu")
    want, got = (session.run(["logits"], feed)[0] for session in (theirs, mine))
    assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)
    times = take_turns(
        lambda: theirs.run(["logits"], feed),
        lambda: mine.run(["logits"], feed),
        lambda: torch.from_numpy(want).max(1),  # the quickest way that we know to their mask
        lambda: predictor(photo),
    )
    yield Row(f"image to logits {name}", times[0], times[1])
    yield Row(f"image to mask {name}", times[0] + times[2], times[3])


def exported() -> Iterator[Row]:
    for name in PAIRS:
        with tempfile.TemporaryDirectory() as folder:
            stock, ours = Path(folder, "stock.onnx"), Path(folder, "ours.onnx")
            export_stock(name, stock)
            export_ours(name, ours)
            yield from compare(name, stock, ours)
