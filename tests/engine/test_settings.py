"""A setting is obeyed, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from mmcv.transforms import LoadImageFromFile
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from mmengine.registry import HOOKS, METRICS, MODELS, OPTIM_WRAPPERS, RUNNERS, TRANSFORMS
from mmengine.runner import Runner
from PIL import Image

from mmseg_volo import Predictor, UserError, config_path
from mmseg_volo.models.segmentor import FusedEncoderDecoder
from mmseg_volo_lite.work_dir import checkpoints_in
from tests.running import metrics, refusal, run, weights

seen = {}


@HOOKS.register_module()
class Looking(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        groups = runner.optim_wrapper.optimizer.param_groups
        rates = {p: group["initial_lr"] for group in groups for p in group["params"]}
        seen["rates"] = {name: rates[p] for name, p in runner.model.named_parameters()}
        seen["batch"] = data_batch


@TRANSFORMS.register_module()
class LoadInverted(LoadImageFromFile):
    def transform(self, results):
        return (loaded := super().transform(results)) | dict(img=255 - loaded["img"])


@METRICS.register_module()
class Countdown(BaseMetric):
    left = 9

    def process(self, data_batch, data_samples):
        self.results += [sample["seg_logits"]["data"].shape for sample in data_samples]

    def compute_metrics(self, results):
        self.left -= 1
        return dict(left=self.left)


@MODELS.register_module()
class Doubling(FusedEncoderDecoder):
    def train_step(self, data, optim_wrapper):
        seen["passes"] = seen.get("passes", 0) + 1
        return super().train_step(data, optim_wrapper) | dict(own=2.0)

    def postprocess_result(self, seg_logits, data_samples=None):
        seg_logits[:, 2] = 1e6
        return super().postprocess_result(seg_logits, data_samples)


@OPTIM_WRAPPERS.register_module()
class CountingWrapper(OptimWrapper):
    def step(self, **options):
        seen["steps"] = seen.get("steps", 0) + 1
        super().step(**options)


@pytest.fixture
def train(shapes, tmp_path):
    """The words that train a child of the demo for two steps, in `tmp_path`."""
    seen.clear()

    def words(text="", *options, root=shapes, iters=2):
        config = tmp_path / "child.py"
        looking = "custom_hooks = [dict(type='Looking')]"
        config.write_text(f"_base_ = {str(config_path('demo'))!r}\n{looking}\n{text}\n")
        flags = ["--data-root", root, "--work-dir", tmp_path, "--iters", iters]
        return ["train", config, *flags, "--cfg-options", "randomness.seed=0", *options]

    return words


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("train_cfg = dict(type='ValLoop')", "train_cfg.type"),
        ("train_cfg = dict(by_epoch=True)", "max_epochs"),
        ("train_cfg = dict(max_iter=3)", "max_iter"),
        ("val_dataloader = dict(sampler=dict(type='InfiniteSampler'))", "DefaultSampler"),
        ("train_dataloader = dict(in_order=False)", "in_order"),
        ("train_dataloader = dict(dataset=dict(reduce_zero_label=True))", "reduce_zero_label"),
        (
            "train_dataloader = dict(dataset=dict(backend_args=dict(backend='http')))",
            "backend_args",
        ),
        ("default_hooks = dict(checkpoint=dict(out_dir='a'))", "out_dir"),
        ("default_hooks = dict(checkpoint=dict(intervall=3))", "intervall"),
        ("default_hooks = dict(checkpoint=dict(by_epoch=True))", "by_epoch"),
        ("default_hooks = dict(checkpoint=dict(save_best='mDice'))", "save_best"),
        ("optim_wrapper = dict(type='GuardedOptimWrapper', loss_scale='some')", "loss_scale"),
        ("default_hooks = dict(more=dict(type='CheckpointHook'))", "default_hooks.more"),
        ("custom_hooks = [dict(type='SafeCheckpointHook')]", "custom_hooks.0"),
        (
            "default_hooks = dict(checkpoint=dict(by_epoch=True, filename_tmpl='iter_{}.pth'))",
            "filename_tmpl",
        ),
        ("model = dict(backbone=dict(arch=lambda: 0))", "model.backbone.arch"),
        ("compile = dict(targett='train_step')", "targett"),
        (
            "val_dataloader = dict(dataset=dict(metainfo=dict("
            "classes=['disc', 'ground', 'box', 'triangle'])))",
            "numbers disc, ground",
        ),
        ("lr_config = dict(policy='poly')", "lr_config"),
        ("runner_type = 'FlexibleRunner'", "runner_type"),
        ("model = dict(test_cfg=dict(mode='slid'))", "slid"),
    ],
)
def test_refused_by_name_before_the_first_step(text, name, train, capsys):
    assert name in refusal(capsys, *train(text))
    assert not seen


def test_an_option_for_a_mere_variable_is_refused(train, capsys):
    words = train("custom_hooks = []\ncrop_size = (64, 64)", "crop_size=(96,96)")
    assert "only a variable" in refusal(capsys, *words)


def test_a_bug_keeps_its_traceback_and_a_wrong_key_can_show_one(train, capsys, monkeypatch):
    words = train("model = dict(backbone=dict(depth=3))")
    assert "Traceback" not in refusal(capsys, *words)
    assert "Traceback" in refusal(capsys, *words, "--traceback")
    monkeypatch.setattr(FusedEncoderDecoder, "_init_decode_head", lambda *_: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        run(*train())


def test_a_subclass_and_a_wrapper_are_called_for_each_pass_and_step(train, tmp_path):
    text = "model = dict(type='Doubling')\noptim_wrapper = dict(type='CountingWrapper')"
    assert run(*train(text, "train_cfg.micro_batch_size=2")) == 0
    assert (seen["passes"], seen["steps"], len(seen["batch"]["inputs"])) == (4, 2, 4)
    assert metrics(tmp_path)["IoU"]["ground"] == 0
    assert (Predictor(tmp_path / "config.py", tmp_path)(np.zeros((90, 90, 3), "u1")) == 2).all()


def test_save_best_and_other_metrics(train, tmp_path):
    text = "val_evaluator = [dict(type='Countdown'), dict(type='IoUMetric', iou_metrics='mDice')]"
    hook = "default_hooks.checkpoint"
    options = (f"{hook}.save_best=left", f"{hook}.rule=greater", f"{hook}.max_keep_ckpts=1")
    assert run(*train(text, *options, "train_cfg.val_interval=1", iters=3)) == 0
    assert list(checkpoints_in(tmp_path)) == [1, 3]
    assert (tmp_path / "best_left_iter_1.pth").samefile(tmp_path / "iter_1.pth")
    assert metrics(tmp_path).items() >= dict(left=8, checkpoint="iter_1.pth").items()
    assert "mDice" in metrics(tmp_path)


def test_another_ignore_index_in_the_files_the_head_and_the_metric(train, shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    for path in root.glob("labels/*/*.png"):
        labels = np.array(Image.open(path))
        labels[:64] = 4
        Image.fromarray(labels).save(path)
    options = ("model.decode_head.ignore_index=4", "val_evaluator.ignore_index=4")
    assert run(*train("", *options, root=root)) == 0
    assert max(s.gt_sem_seg.data.max() for s in seen["batch"]["data_samples"]) == 4
    counts = json.loads((tmp_path / "history.json").read_text())["best"]["counts"]
    assert np.sum(counts) == 3 * 64 * 128


def test_metainfo_selects_classes_by_name(train, shapes, tmp_path):
    chosen = "dict(dataset=dict(metainfo=dict(classes=['box', 'ground'])))"
    assert run(*train(f"train_dataloader = val_dataloader = test_dataloader = {chosen}")) == 0
    counts = json.loads((tmp_path / "history.json").read_text())["best"]["counts"]
    labels = np.array([Image.open(path) for path in shapes.glob("labels/val/*")])
    assert np.sum(counts, 1).tolist() == [(labels == 2).sum(), (labels == 0).sum()]
    assert run("check", tmp_path / "config.py") == 0


def test_a_loader_of_ones_own_serves_test_and_predict(train, shapes, tmp_path):
    own = [f"{name}_pipeline.0.type=LoadInverted" for name in ("train", "test")]
    assert run(*train("", *own, iters=8)) == 0
    assert run("test", tmp_path / "config.py", tmp_path, "--out", tmp_path / "tested") == 0
    want, image = Image.open(tmp_path / "tested/011.png"), shapes / "images/val/011.png"
    for config in tmp_path / "config.py", tmp_path / "child.py", "demo":
        assert np.array_equal(Predictor(config, tmp_path)(image), want)
    plain = Predictor("demo", tmp_path, options={"test_pipeline.0.type": "LoadImageFromFile"})
    assert np.array_equal(plain(255 - np.array(Image.open(image))), want)
    with pytest.raises(UserError, match="loader of its own"):
        Predictor("demo", tmp_path)(np.zeros((90, 90, 3), "u1"))


def test_layer_wise_decay(train):
    text = """optim_wrapper = dict(
    constructor='LearningRateDecayOptimizerConstructor',
    paramwise_cfg=dict(_delete_=True, decay_rate=0.5, num_layers=5))"""
    assert run(*train(text)) == 0
    layers = dict(patch_embed1=0, block1=1, norm1=1, patch_embed2=2, patch_embed3=3, norm3=4)
    for name, layer in (layers | {"block3.1": 4, "block4": 5}).items():
        rates = {x for key, x in seen["rates"].items() if key.startswith(f"backbone.{name}.")}
        assert rates == {3e-3 * 0.5 ** (6 - layer)}, name
    assert seen["rates"]["decode_head.conv_seg.weight"] == 3e-3


def test_fine_tuning_with_an_average_keeps_the_classes_of_the_same_name(
    train, trained, shapes, tmp_path
):
    root = shutil.copytree(shapes, tmp_path / "data")
    (root / "dataset.json").write_text(json.dumps(dict(classes=["w", "x", "disc", "z"])))
    text = "custom_hooks = [dict(type='EMAHook')]\noptim_wrapper = dict(optimizer=dict(lr=0.0))"
    assert run(*train(text, f"load_from={trained}", root=root), "--resume") == 0
    old, new = weights(trained / "iter_20.pth"), weights(tmp_path / "iter_2.pth")
    name = "decode_head.conv_seg.weight"
    assert torch.allclose(new[name][2], old[name][1]) and not torch.allclose(
        new[name][0], old[name][0]
    )
    assert run("test", tmp_path / "config.py", tmp_path) == 0
    assert metrics(tmp_path / "test")["mIoU"] == metrics(tmp_path)["mIoU"]


@pytest.mark.parametrize(("build", "mode"), [(Runner.from_cfg, "test"), (RUNNERS.build, "val")])
def test_a_run_scores_under_the_stock_scripts(build, mode, trained, tmp_path):
    cfg = Config.fromfile(trained / "config.py")
    cfg.update(load_from=str(trained / "iter_20.pth"), work_dir=str(tmp_path))
    assert getattr(build(cfg), mode)()["mIoU"] == pytest.approx(metrics(trained)["mIoU"], abs=0.01)


def test_a_stray_label_is_named_before_the_first_step(train, shapes, tmp_path, capsys):
    root = shutil.copytree(shapes, tmp_path / "data")
    Image.new("L", (128, 128), 7).save(root / "labels/val/013.png")
    assert "013.png" in refusal(capsys, *train(root=root))
    assert not seen
