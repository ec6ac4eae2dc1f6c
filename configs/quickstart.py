# For images of your own: mmseg-volo train quickstart --data-root data/
_base_ = [
    "_base_/models/segmentor.py",
    "_base_/datasets/prepared.py",
    "_base_/schedules/160k.py",
    "_base_/runtime.py",
]
# `train` plans each part that is not given here, such as crop=256, and then changes the settings
# below to match. A setting that your own config changes is left alone.
recipe = dict()
model = dict(
    data_preprocessor=dict(size=(160, 160)),
    backbone=dict(
        type="TransNeXt",
        arch="micro",
        img_size=160,
        drop_path_rate=0.1,
        init_cfg=dict(
            type="Pretrained",
            checkpoint="https://huggingface.co/DaiShiResearch/transnext-micro-224-1k/resolve/main/transnext_micro_224_1k.pth",
        ),
    ),
    decode_head=dict(
        type="DetailHead",
        in_channels=[48, 96, 192, 384],
        channels=32,
        dropout_ratio=0.0,
        loss_decode=dict(type="CrossEntropyDiceLoss"),
    ),
    test_cfg=dict(crop_size=(160, 160), stride=(106, 106), tapered=True),
)
tta = dict(ratios=(0.75, 1.0, 1.25))
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, betas=(0.9, 0.99), weight_decay=0.05),
    paramwise_cfg=dict(backbone_lr_mult=0.1, flat_decay_mult=0.0),
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [dict(type="WarmupPolyLR", warmup=120, end=4000)]
train_cfg = dict(max_iters=4000, val_interval=2000, batch_size=4)
default_hooks = dict(logger=dict(interval=50), checkpoint=dict(interval=500))
