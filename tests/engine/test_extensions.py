"""Hooks, samplers and pure-Python configs of a user's own, on a small stock model."""

import os
import signal

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import DATA_SAMPLERS, HOOKS

from mmseg_volo.recipes.loading import load_config
from mmseg_volo_lite.work_dir import checkpoints_in
from tests.engine.test_like_stock import on_the_cpu, write_config  # noqa: F401
from tests.running import run, same_weights

EPOCHS = """
train_cfg = dict(_delete_=True, by_epoch=True, max_epochs=2)
default_hooks = dict(checkpoint=dict(by_epoch=True, interval=1))
"""
SAMPLER = "train_dataloader = dict(sampler=dict(_delete_=True, type='GloballyShuffled'))\n"
actions = {}  # what `Acting` calls after each of these iterations


@HOOKS.register_module()
class Acting(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        actions.get(("before", runner.iter + 1), lambda *_: None)(data_batch)

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        actions.get(runner.iter + 1, lambda *_: None)(runner, outputs)


@DATA_SAMPLERS.register_module()
class GloballyShuffled(torch.utils.data.RandomSampler):
    def __init__(self, dataset, seed):
        super().__init__(dataset)


@pytest.fixture
def train(shapes, tmp_path):
    """Trains or resumes a child of the stock config, in which an epoch has four steps."""
    actions.clear()
    write_config("plain", shapes, tmp_path)

    def start(text="", folder="run"):
        hooks = "custom_hooks = [dict(type='Acting')]"
        (tmp_path / "child.py").write_text(f"_base_ = 'stock.py'\n{hooks}\n{text}")
        return run("train", tmp_path / "child.py", "--work-dir", tmp_path / folder, "--resume")

    return start


def test_a_hook_gets_each_steps_losses_as_tensors(train):
    losses = []
    actions.update(dict.fromkeys((1, 2), lambda _, outputs: losses.append(outputs["loss"])))
    actions["before", 2] = lambda batch: batch["inputs"].append(batch["inputs"].pop() * torch.nan)
    assert train() == 0
    assert [loss.isfinite().item() for loss in losses] == [True, False]


def test_a_hooks_own_checkpoint_is_kept_and_can_be_resumed(train, tmp_path):
    folder, text = tmp_path / "run", "default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))"
    actions[4] = lambda runner, _: runner.save_checkpoint(folder, "iter_4.pth", by_epoch=False)
    assert train(text) == 0
    (folder / "iter_6.pth").rename(tmp_path / "first.pth")
    assert max(checkpoints_in(folder)) == 4
    assert train(text) == 0
    assert same_weights(folder / "iter_6.pth", tmp_path / "first.pth")


def test_a_hook_that_saves_over_a_link_leaves_its_target_alone(train, tmp_path):
    folder = tmp_path / "run"
    actions[6] = lambda runner, _: runner.save_checkpoint(folder, "epoch_1.pth")
    assert train(EPOCHS + SAMPLER) == 0
    assert torch.load(folder / "iter_4.pth")["meta"]["iter"] == 4
    assert not (folder / "epoch_1.pth").samefile(folder / "iter_4.pth")


def test_stop_training_lets_the_epoch_finish(train, tmp_path):
    actions[2] = lambda runner, _: setattr(runner.train_loop, "stop_training", True)
    assert train(EPOCHS + SAMPLER) == 0
    assert {path.name for path in tmp_path.glob("run/*.pth")} == {"epoch_1.pth", "iter_4.pth"}


@pytest.mark.parametrize(
    "text", [EPOCHS, "train_cfg = dict(max_iters=8)\n"], ids=["epochs", "iters"]
)
def test_a_sampler_on_the_global_generator_resumes_in_its_order(text, train, tmp_path):
    assert train(text + SAMPLER, "whole") == 0
    actions[5] = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
    assert train(text + SAMPLER) == 128 + signal.SIGTERM
    assert train(text + SAMPLER) == 0
    assert same_weights(tmp_path / "run/iter_8.pth", tmp_path / "whole/iter_8.pth")


def test_a_resume_that_would_skip_epochs_is_refused(train, capsys):
    assert train(EPOCHS + SAMPLER) == 0
    longer = "train_cfg.update(max_epochs=9)\ntrain_dataloader.update(batch_size=6)"
    assert train(EPOCHS + SAMPLER + longer) == 2
    assert "an epoch now has 2" in capsys.readouterr().err


PURE_PYTHON = """
from math import pi

import torch
from mmengine.config import read_base
from mmengine.dataset import default_collate
from mmengine.hooks import CheckpointHook
from mmengine.optim import AmpOptimWrapper
from mmengine.runner import IterBasedTrainLoop
from mmseg.models import EncoderDecoder, FCNHead
from torch.optim import SGD

with read_base():
    from .stock import *

default_scope = None
model.update(type=EncoderDecoder)
model.decode_head.update(type=FCNHead, act_cfg=dict(type=torch.nn.ELU, alpha=pi))
train_cfg.update(type=IterBasedTrainLoop)
train_dataloader.update(collate_fn=default_collate)
default_hooks.checkpoint.update(type=CheckpointHook)
optim_wrapper.update(type=AmpOptimWrapper, dtype=torch.bfloat16)
optim_wrapper.optimizer.update(type=SGD)
"""
WITH_NAMES = """
model = dict(decode_head=dict(act_cfg=dict(type='ELU', alpha=3.141592653589793)))
optim_wrapper = dict(type='AmpOptimWrapper', dtype='bfloat16')
custom_hooks = [dict(type='Recorder')]
"""


def test_a_pure_python_config_trains_as_one_with_names(train, tmp_path):
    (tmp_path / "pure.py").write_text(PURE_PYTHON)
    assert run("train", tmp_path / "pure.py", "--work-dir", tmp_path / "pure") == 0
    assert train(WITH_NAMES) == 0
    assert same_weights(tmp_path / "pure/iter_6.pth", tmp_path / "run/iter_6.pth")
    assert load_config(tmp_path / "pure/config.py").model.decode_head.type == "FCNHead"
    assert run("test", tmp_path / "pure/config.py", tmp_path / "pure") == 0
