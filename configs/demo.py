# A very small TransNeXt on generated shapes. It needs no download and no GPU.
_base_ = [
    "_base_/models/segformer.py",
    "_base_/datasets/shapes.py",
    "_base_/schedules/transnext_upernet.py",
    "_base_/runtime.py",
]
model = dict(
    data_preprocessor=dict(size=(128, 128)),
    backbone=dict(
        type="TransNeXt", arch="pico", img_size=128, pretrain_size=128, drop_path_rate=0.05
    ),
    decode_head=dict(in_channels=[24, 48, 96, 192], channels=48, num_classes=4),
    test_cfg=dict(mode="whole", crop_size=(128, 128), stride=(96, 96)),
)
tta = dict(ratios=(0.75, 1.0, 1.25))
optim_wrapper = dict(optimizer=dict(lr=3e-3))
param_scheduler = [dict(type="WarmupPolyLR", warmup=30, end=600)]
train_cfg = dict(max_iters=600, val_interval=200, batch_size=4)
default_hooks = dict(logger=dict(interval=20), checkpoint=dict(interval=100))
