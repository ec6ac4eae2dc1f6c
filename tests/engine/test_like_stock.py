"""Stock configs give the same losses, rates and metrics under the stock Runner and under ours."""

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from mmseg_volo.recipes.text import PlainConfig
from mmseg_volo_lite.work_dir import checkpoints_in
from tests.running import metrics, run, same_weights

CLASSES = ["ground", "disc", "box", "triangle"]
seen = []


@HOOKS.register_module()
class Recorder(Hook):
    priority = "ABOVE_NORMAL"  # before the schedulers step

    def before_train_iter(self, runner, batch_idx, data_batch):
        torch.manual_seed(runner.iter)  # for dropout

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        rates = sorted({group["lr"] for group in runner.optim_wrapper.optimizer.param_groups})
        losses = {name: float(x) for name, x in outputs.items() if "loss" in name}
        norm = runner.message_hub.log_scalars.get("train/grad_norm")
        seen.append(dict(losses, iter=runner.iter, epoch=runner.epoch, batch=batch_idx))
        seen[-1] |= {f"lr{i}": rate for i, rate in enumerate(rates)}
        seen[-1] |= dict(grad_norm=norm.current()) if norm else {}

    def after_val_iter(self, runner, batch_idx, data_batch, outputs):
        seen.append(dict(logit=float(outputs[0].seg_logits.data.abs().mean())))

    def after_val_epoch(self, runner, metrics):
        seen.append(dict(metrics, validated=runner.iter))


def dataset(root, split, **changes):
    steps = [
        dict(type="LoadImageFromFile"),
        dict(type="LoadAnnotations"),
        dict(type="Resize", scale=(48, 48)),
        dict(type="PackSegInputs"),
    ]
    if split == "val":
        steps[1], steps[2] = steps[2], steps[1]
    return dict(
        type="BaseSegDataset",
        data_root=str(root),
        img_suffix=".png",
        data_prefix=dict(img_path=f"images/{split}", seg_map_path=f"labels/{split}"),
        metainfo=dict(classes=CLASSES),
        pipeline=steps,
        **changes,
    )


def head(kind, **settings):
    return dict(dict(in_channels=64, in_index=3, channels=8, num_classes=4), type=kind, **settings)


def stock_config(root):
    loader = dict(batch_size=3, sampler=dict(type="InfiniteSampler", shuffle=True))
    in_order = dict(type="DefaultSampler", shuffle=False)
    scoring = dict(batch_size=1, sampler=in_order, dataset=dataset(root, "val"))
    metric = dict(type="IoUMetric", iou_metrics=["mIoU"])
    backbone = dict(type="ResNet", depth=18, base_channels=8, stem_channels=8, strides=(1, 2, 1, 1))
    return Config(
        dict(
            default_scope="mmseg",
            model=dict(
                type="EncoderDecoder",
                data_preprocessor=dict(
                    type="SegDataPreProcessor", mean=[99.0] * 3, std=[60.0] * 3, size=(48, 48)
                ),
                backbone=backbone,
                decode_head=head("FCNHead", norm_cfg=dict(type="BN")),
                test_cfg=dict(mode="whole"),
            ),
            train_dataloader=dict(loader, dataset=dataset(root, "train")),
            val_dataloader=scoring,
            test_dataloader=scoring,
            val_evaluator=metric,
            test_evaluator=metric,
            train_cfg=dict(type="IterBasedTrainLoop", max_iters=6, val_interval=3),
            val_cfg=dict(type="ValLoop"),
            test_cfg=dict(type="TestLoop"),
            optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.02, momentum=0.9)),
            param_scheduler=[dict(type="PolyLR", power=0.9, by_epoch=False)],
            default_hooks=dict(checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=3)),
            custom_hooks=[dict(type="Recorder")],
            randomness=dict(seed=5),
        )
    )


def variations(root):
    by_epoch = dict(_delete_=True, by_epoch=True, max_epochs=3, val_begin=2)
    mixed = dict(type="RepeatDataset", times=2, dataset=dataset(root, "train", indices=4))
    joined = dict(_delete_=True, type="ConcatDataset")
    return {
        "plain": {},
        "epochs": dict(
            train_cfg=by_epoch,
            train_dataloader=dict(batch_size=4, sampler=dict(type="DefaultSampler")),
            param_scheduler=[
                dict(type="LinearLR", start_factor=0.1, end=1, convert_to_iter_based=True),
                dict(type="MultiStepLR", milestones=[2], gamma=0.5),
            ],
            default_hooks=dict(checkpoint=dict(by_epoch=True, interval=1, save_best="mIoU")),
        ),
        "accumulated and clipped": dict(
            optim_wrapper=dict(accumulative_counts=4, clip_grad=dict(max_norm=0.5)),
            auto_scale_lr=dict(enable=True, base_batch_size=2),
            train_dataloader=dict(drop_last=True, sampler=dict(type="DefaultSampler")),
            train_cfg=dict(dynamic_intervals=[(4, 1)]),
        ),
        "averaged, with two heads and windows": dict(
            model=dict(
                decode_head=dict(type="PSPHead", pool_scales=(2, 3)),
                auxiliary_head=head(
                    "FCNHead", loss_decode=dict(type="LovaszLoss", reduction="none")
                ),
                test_cfg=dict(mode="slide", crop_size=(32, 32), stride=(20, 20)),
            ),
            optim_wrapper=dict(paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=3.0)))),
            custom_hooks=[dict(type="Recorder"), dict(type="EMAHook", momentum=0.3)],
        ),
        "joined, with more metrics": dict(
            train_dataloader=dict(dataset=dict(joined, datasets=[mixed, dataset(root, "train")])),
            val_dataloader=dict(batch_size=2),
            val_evaluator=dict(iou_metrics=["mIoU", "mDice", "mFscore"], nan_to_num=0, prefix="a"),
            optim_wrapper=dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-3, foreach=False)),
            param_scheduler=[dict(type="CosineAnnealingLR", T_max=6, by_epoch=False)],
        ),
        "a plateau and a part of the data": dict(
            train_cfg=dict(by_epoch, val_begin=1),
            train_dataloader=dict(
                num_batch_per_epoch=2,
                sampler=dict(type="DefaultSampler", shuffle=False),
                collate_fn=dict(type="default_collate"),
            ),
            param_scheduler=[
                dict(type="ReduceOnPlateauLR", monitor="aAcc", rule="less", patience=0, threshold=1)
            ],
            default_hooks=dict(checkpoint=dict(by_epoch=True, interval=1)),
        ),
    }


NAMES = list(variations("."))


def write_config(name, root, folder):
    cfg = stock_config(root)
    cfg.merge_from_dict(variations(root)[name], allow_list_keys=False)
    (folder / "stock.py").write_text(PlainConfig(cfg.to_dict()).pretty_text)
    return folder / "stock.py"


def recorded(start):
    seen.clear()
    start()
    return seen.copy()


@pytest.fixture(autouse=True)
def on_the_cpu():
    if torch.cuda.is_available():
        pytest.skip("runs repeat on CPUs only")


@pytest.mark.parametrize("name", NAMES)
def test_the_same_losses_rates_and_metrics(name, shapes, tmp_path):
    config = write_config(name, shapes, tmp_path)
    cfg = Config.fromfile(config)
    cfg.work_dir = str(tmp_path / "stock")
    want = recorded(Runner.from_cfg(cfg).train)
    got = recorded(lambda: run("train", config, "--work-dir", tmp_path / "ours"))
    assert len(got) == len(want) > 10
    for own, stock in zip(got, want):
        rounding = dict(abs=0.006) if "validated" in stock else dict(rel=1e-4)
        assert own == pytest.approx(stock, **rounding)
    names = ({path.name for path in (tmp_path / side).glob("*.pth")} for side in ("stock", "ours"))
    assert next(names) <= next(names)


@pytest.mark.parametrize("name", [name for name in NAMES if "accumulated" not in name])
def test_they_resume_to_the_same_weights(name, shapes, tmp_path):
    words = ("train", write_config(name, shapes, tmp_path), "--work-dir", tmp_path, "--resume")
    assert run(*words) == 0
    *_, last = checkpoints_in(tmp_path).values()
    last.rename(tmp_path / "first.pth")
    assert run(*words) == 0
    assert same_weights(last, tmp_path / "first.pth")


def test_a_changed_stock_schedule_takes_effect_on_a_resume(shapes, tmp_path):
    words = ("train", write_config("plain", shapes, tmp_path), "--resume", "--work-dir")
    longer = ("--cfg-options", "train_cfg.max_iters=9")
    want = recorded(lambda: run(*words, tmp_path / "direct", *longer))
    assert run(*words, tmp_path / "extended") == 0
    got = recorded(lambda: run(*words, tmp_path / "extended", *longer))
    rates = [[entry["lr0"] for entry in side if "lr0" in entry] for side in (got, want)]
    assert rates[0] == pytest.approx(rates[1][6:])


def test_a_stock_tta_pipeline_gives_the_stock_score(shapes, tmp_path):
    cfg = stock_config(shapes)
    resizes = [dict(type="Resize", scale_factor=r, keep_ratio=True) for r in (0.3, 0.5)]
    flips = [dict(type="RandomFlip", prob=p, direction="horizontal") for p in (0.0, 1.0)]
    steps = [resizes, flips, [dict(type="LoadAnnotations")], [dict(type="PackSegInputs")]]
    cfg.tta_pipeline = [dict(type="LoadImageFromFile"), dict(type="TestTimeAug", transforms=steps)]
    (config := tmp_path / "stock.py").write_text(PlainConfig(cfg.to_dict()).pretty_text)
    assert run("train", config, "--work-dir", tmp_path) == 0
    assert (
        run(
            "test",
            config,
            tmp_path / "iter_6.pth",
            "--work-dir",
            tmp_path,
            "--tta",
            "--out",
            tmp_path / "a",
        )
        == 0
    )
    images = shapes / "images/val"
    assert run("predict", config, tmp_path / "iter_6.pth", images, "--out", tmp_path, "--tta") == 0
    assert (tmp_path / "a/011.png").read_bytes() == (tmp_path / "masks/011.png").read_bytes()
    # What MMSegmentation's tools/test.py does.
    cfg.test_dataloader.dataset.pipeline = cfg.tta_pipeline
    cfg.model = dict(type="SegTTAModel", module=cfg.model)
    cfg.update(work_dir=str(tmp_path / "stock"), load_from=str(tmp_path / "iter_6.pth"))
    want = Runner.from_cfg(cfg).test()["mIoU"]
    assert np.isclose(metrics(tmp_path / "test")["mIoU"], want, atol=0.006)
