"""What the engine does on GPUs, with stand-ins for the card."""

import os
from types import SimpleNamespace

import pytest
import torch
from mmengine.optim import OptimWrapper
from mmseg.models import SegDataPreProcessor
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mmseg_volo import UserError
from mmseg_volo.engine import step
from mmseg_volo.engine.guard import guarded
from mmseg_volo.engine.train_loop import Guarded
from mmseg_volo.models.devices import avoid_waiting_for_gpu, pick_device
from tests.running import ROOT, refusal


class Card(nn.Linear):
    """A model whose pass takes 100 bytes, and `each` for each image, of the card's 1,000."""

    def __init__(self, each, monkeypatch):
        super().__init__(1, 1)
        self.each, self.peak, self.tried = each, 0, []
        for name, fake in dict(
            reset_peak_memory_stats=lambda: None,
            max_memory_allocated=lambda: self.peak,
            memory_allocated=lambda: 100,
            memory_reserved=lambda: 100,
            mem_get_info=lambda: (900, 1000),
        ).items():
            monkeypatch.setattr(torch.cuda, name, fake)

    def train_step(self, batch, optim_wrapper):
        self.tried.append(count := len(batch["data_samples"]))
        self.peak = 100 + self.each(count)
        if self.peak > 1000:
            raise torch.OutOfMemoryError("out of memory")
        optim_wrapper.update_params(self.weight.sum())
        return {}

    def probe(self):
        wrapper = guarded(OptimWrapper(torch.optim.SGD(self.parameters(), 1.0)))
        wrapper.watch(self, None)
        return step.TrainStep(self, wrapper).probe_gpu(lambda n: dict(data_samples=[0] * n))


@pytest.mark.parametrize(
    ("each", "most", "tried"),
    [
        (lambda n: 100 * n, 6, [1, 2]),
        (lambda n: 600 * n, 1, [1]),
        (lambda n: 10 ** (2 * n), 1, [1, 2]),
    ],
    ids=["roomy", "one fits", "two fail unexpectedly"],
)
def test_the_batch_probe_finds_what_fits_and_leaves_no_trace(each, most, tried, monkeypatch):
    card = Card(each, monkeypatch)
    before = card.weight.clone()
    assert (card.probe(), card.tried) == (most, tried)
    assert card.weight.grad is None and torch.equal(card.weight, before)


def test_no_rank_tries_two_images_unless_all_have_room(monkeypatch):
    card = Card(lambda n: 100 * n, monkeypatch)
    monkeypatch.setattr(step, "all_gather_object", lambda own: [own, False])
    assert (card.probe(), card.tried) == (1, [1])


def test_syncbn_never_sees_a_filler():
    model = nn.Sequential(nn.SyncBatchNorm(2))
    runner = SimpleNamespace(world_size=4, model=model)
    loop = SimpleNamespace(runner=runner, batch_size=6, micro_batch_size=1)
    with pytest.raises(UserError, match="multiple of 4"):
        Guarded._plan_batch(loop)


@pytest.fixture
def idle_card(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho '| NVIDIA-SMI 550.54  Driver Version: 550.54  CUDA Version: 12.4 |'\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.usefixtures("idle_card")
def test_a_card_that_pytorch_cannot_use_stops_the_run(trained, tmp_path, capsys, monkeypatch):
    message = refusal(capsys, "train", trained / "config.py", "--work-dir", tmp_path)
    assert "CUDA 12.4" in message and "whl/cu126" in message
    assert "12.4" in refusal(capsys, "predict", "demo", trained, "a.png", "--out", tmp_path)
    assert pick_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device().type == "cpu"


def test_a_card_older_than_pytorchs_code_stops_the_run(monkeypatch):
    for name, answer in dict(
        is_available=True,
        get_arch_list=["sm_75", "sm_120", "compute_120"],
        get_device_capability=(6, 1),
        get_device_name="GTX 1080",
    ).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    with pytest.raises(UserError, match="GTX 1080"):
        pick_device()


def test_channels_are_swapped_without_sending_indices():
    class Operators(TorchDispatchMode):
        used = set()

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.used.add(op)
            return op(*args, **(kwargs or {}))

    settings = dict(mean=[1, 2, 3], std=[4, 5, 6], bgr_to_rgb=True)
    model = SimpleNamespace(data_preprocessor=SegDataPreProcessor(**settings))
    batch = dict(inputs=[torch.randint(255, (3, 5, 7))])
    want = model.data_preprocessor(batch)["inputs"]
    avoid_waiting_for_gpu(model)
    with Operators():
        assert torch.equal(model.data_preprocessor(batch)["inputs"], want)
    assert torch.ops.aten.index.Tensor not in Operators.used


def test_the_manuals_slurm_job_asks_for_gpus():
    (line,) = [x for x in (ROOT / "docs/training.md").read_text().splitlines() if "srun " in x]
    assert "--gpus-per-node=8" in line
