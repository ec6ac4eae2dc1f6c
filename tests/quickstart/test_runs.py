"""`train quickstart`, from the command line."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from mmseg_volo import Predictor, UserError
from mmseg_volo.engine import timed_loop
from mmseg_volo.recipes.loading import load_config
from mmseg_volo.recipes.machine import Machine
from mmseg_volo.recipes.planning import Request
from mmseg_volo_lite import cli
from mmseg_volo_lite.prepare.shapes import write_shapes
from tests.running import metrics, refusal, run, same_weights, weights

SMALL = ("recipe.crop=64", "recipe.batch=2", "recipe.workers=0", "randomness.seed=0")


def command(shapes, folder, *words):
    where = ("--data-root", shapes, "--work-dir", folder)
    return ("train", "quickstart", "--from-scratch", *where, "--cfg-options", *SMALL, *words)


@pytest.mark.parametrize("backbone", ["convnet_pico", "volo_pico", "transnext_pico", "resnet10t"])
def test_validation_test_predict_and_the_exported_file_agree(backbone, shapes, tmp_path):
    folder, file = tmp_path / "run", tmp_path / "model.onnx"
    assert (
        run(*command(shapes, folder, "recipe.scale=0.7", "--iters", 8, "--backbone", backbone)) == 0
    )
    assert (
        run("test", "quickstart", folder, "--data-root", shapes, "--work-dir", tmp_path / "a") == 0
    )
    assert run("export", folder, "--out", file) == 0
    assert run("test", file, "--data-root", shapes, "--work-dir", tmp_path / "b") == 0
    for other in "ab":
        assert metrics(tmp_path / other)["mIoU"] == pytest.approx(metrics(folder)["mIoU"], abs=0.02)
    odd = np.random.default_rng(0).integers(256, size=(53, 171, 3), dtype=np.uint8)
    ours, exported = (Predictor(model, scale="keep").probabilities(odd) for model in (folder, file))
    assert np.allclose(ours, exported, atol=1e-3)


def test_a_run_resumes_bit_for_bit_on_another_machine(shapes, tmp_path, monkeypatch):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert run(*command(shapes, whole, "--iters", 12)) == 0
    shutil.copytree(whole, cut)
    (cut / "iter_12.pth").unlink()
    monkeypatch.setattr(Machine, "detected", lambda _: Machine(cores=64, memory=1))
    assert run(*command(shapes, cut, "--iters", 12, "--resume")) == 0
    assert same_weights(whole / "iter_12.pth", cut / "iter_12.pth")
    assert run("train", cut / "config.py", "--resume", "--iters", 14) == 0
    assert (cut / "iter_14.pth").is_file()


CLOCK = SimpleNamespace(now=0.0, rates=[], stop_at=None)


@HOOKS.register_module(force=True)
class PassingTime(Hook):
    """Steps take a second, and two after the first minute. A validation takes eight."""

    def before_train_iter(self, runner, **_):
        CLOCK.rates.append(runner.optim_wrapper.get_lr()["lr"][0])
        CLOCK.now += 1 + (CLOCK.now > 60)
        if runner.iter == CLOCK.stop_at:
            runner.train_loop._signal.number = 15

    def after_val(self, runner):
        CLOCK.now += 8


@pytest.mark.parametrize("stop_at", [None, 20, 70])
def test_minutes_are_kept_with_a_whole_schedule(stop_at, shapes, tmp_path, monkeypatch):
    for module in timed_loop, cli:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: CLOCK.now))
    CLOCK.now, CLOCK.rates, CLOCK.stop_at = 0.0, [], stop_at
    hook = "custom_hooks=[{'type':'PassingTime'}]"
    (tmp_path / "own.py").write_text(f"_base_ = 'mmseg_volo::quickstart.py'\n{hook}")
    _, _, *words = command(shapes, tmp_path / "run", "--minutes", 2.5, "--resume")
    if stop_at:
        assert run("train", tmp_path / "own.py", *words) == 143
    assert run("train", tmp_path / "own.py", *words) == 0
    assert 145 < CLOCK.now <= 150
    peak = int(np.argmax(CLOCK.rates))
    assert (np.diff(CLOCK.rates[peak:]) < 0).all() and CLOCK.rates[-1] < 0.03 * CLOCK.rates[peak]
    assert (
        1 < peak < 0.15 * len(CLOCK.rates)
        and np.diff(CLOCK.rates).min() > -0.05 * CLOCK.rates[peak]
    )
    scores = json.loads((tmp_path / "run/history.json").read_text())["mIoU"]
    assert len(scores) == 2 and scores[-1][0] == len(CLOCK.rates)
    assert run("train", tmp_path / "own.py", *words) == 0  # no time is left
    assert scores[-1][0] == len(CLOCK.rates)


def plan(folder, data, text="", options=None, source=None, **parts):
    (folder / "own.py").write_text(f"_base_ = 'mmseg_volo::quickstart.py'\n{text}")
    request = Request(machine=Machine(cores=2, memory=8), parts=parts)
    return load_config(
        source or folder / "own.py", data_root=data, planned_for=request, options=options
    )


def test_the_users_own_settings_beat_the_plan(shapes, tmp_path):
    usual = plan(tmp_path, shapes, pretrained=False)
    assert usual.optim_wrapper.optimizer.type != "AdamW" and usual.train_cfg.batch_size != 4
    text = "optim_wrapper = dict(optimizer=dict(type='AdamW'))\ntrain_cfg = dict(batch_size=4)"
    own = plan(tmp_path, shapes, text, pretrained=False)  # these are the base's values too
    assert own.optim_wrapper.optimizer.type == "AdamW" and own.train_cfg.batch_size == 4
    assert "momentum" not in own.optim_wrapper.optimizer
    assert plan(tmp_path, shapes, "recipe = dict(crop=224)").train_pipeline[2].crop_size == (
        224,
        224,
    )
    head = plan(
        tmp_path, shapes, "model = dict(decode_head=dict(type='FusedUPerHead'))", pretrained=False
    )
    assert "strides" not in head.model.decode_head and head.model.backbone.type == "TransNeXt"
    text += (
        "\nmodel = dict(backbone=dict(with_cp=True))\ndefault_hooks = dict(logger=dict(interval=7))"
    )
    small = plan(tmp_path, shapes, text, pretrained=False)
    assert small.model.backbone == dict(usual.model.backbone, with_cp=True)
    assert small.default_hooks.logger.interval == 7 != usual.default_hooks.logger.interval
    with pytest.raises(UserError, match=r"recipe\.batch cannot take effect"):
        plan(tmp_path, shapes, text, batch=8)


def test_the_released_options_for_size_still_work(shapes, tmp_path):
    options = {f"{step}.scale": (4096, 1024) for step in ("train_pipeline.2", "test_pipeline.1")}
    options |= {"train_pipeline.2.crop_size": 320, "model.test_cfg.crop_size": 320}
    cfg = plan(tmp_path, shapes, options=options)
    view, resize = cfg.train_dataloader.dataset.pipeline[2], cfg.val_dataloader.dataset.pipeline[1]
    assert (
        (view.scale, view.crop_size, view.ratio) == (resize.scale, 320, 1) == ((4096, 1024), 320, 1)
    )


def test_a_runs_config_is_planned_again_for_other_data_but_keeps_its_model(shapes, tmp_path):
    first = plan(tmp_path, shapes, pretrained=False, minutes=1.0)
    (config := tmp_path / "config.py").write_text(first.file_text)
    assert plan(tmp_path, shapes, source=config).to_dict() == Config.fromfile(config).to_dict()
    write_shapes(other := tmp_path / "other", train=2, val=1)
    described = json.loads((other / "dataset.json").read_text())
    thick = dict(share=0.5, thickness=80, extent=100, below=0, right=0)
    facts = dict(
        images=2, typical=[2000, 2000], same_view=True, classes={described["classes"][1]: thick}
    )
    (other / "dataset.json").write_text(json.dumps(described | dict(measured=facts)))
    second = plan(tmp_path, other, source=config, minutes=60.0)
    assert second.recipe.scale == 0.1 and second.test_pipeline[1].scale == (200, 200)
    assert second.model.backbone == first.model.backbone and second.train_cfg.minutes == 60
    config.write_text(
        first.file_text.replace("zoom=1.35,\n    lighting", "zoom=2,\n    lighting", 1)
    )
    assert plan(tmp_path, shapes, source=config).train_pipeline[2].zoom == 2


def test_a_timm_backbone_starts_from_its_weights(shapes, tmp_path):
    torch.save(tensors := timm.create_model("resnet10t").state_dict(), file := tmp_path / "own.pth")
    words = [word for word in command(shapes, tmp_path / "run") if word != "--from-scratch"]
    words += [f"model.backbone.init_cfg.checkpoint={file}", "recipe.backbone_lr=0"]
    assert run(*words, "--backbone", "resnet10t", "--iters", 2) == 0
    trained = weights(tmp_path / "run/iter_2.pth")["backbone.network.layer2.0.conv1.weight"]
    assert torch.equal(trained, tensors["layer2.0.conv1.weight"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--minutes", 1, "--iters", 5), "not both"),
        (("--minutes", 0), "above 0"),
        (("recipe.crops=5",), "Did you mean crop?"),
        (("recipe.scale=big",), "must be a factor"),
        (("--backbone", "resnet81"), "Did you mean"),
        (("--backbone", "vit_tiny_patch16_224"), "pyramid"),
        (("recipe.coarsest=32",), "no effect"),
        (("recipe.pretrained=True",), "contradicts"),
        (("--backbone", "resnet18.nope"), "Did you mean"),
    ],
)
def test_what_cannot_be_planned_is_refused(words, message, shapes, tmp_path, capsys):
    assert message in refusal(capsys, *command(shapes, tmp_path, *words))


def test_other_configs_take_no_minutes(capsys):
    assert "--iters" in refusal(capsys, "train", "demo", "--minutes", 1)


def test_fine_tuning_takes_the_earlier_runs_model(shapes, tmp_path):
    assert run(*command(shapes, tmp_path / "a", "--iters", 1, "--backbone", "convnet_pico")) == 0
    assert run(*command(shapes, tmp_path / "b", f"load_from={tmp_path / 'a'}", "--iters", 1)) == 0
    assert Config.fromfile(tmp_path / "b/config.py").recipe.backbone == "convnet_pico"
