# For a few hundred images of your own: mmseg-volo train quickstart --data-root data/
_base_ = [
    "_base_/models/transnext_segformer.py",
    "_base_/datasets/prepared.py",
    "_base_/schedules/transnext_segformer.py",
    "_base_/runtime.py",
]
model = dict(
    data_preprocessor=dict(size=(160, 160)),
    backbone=dict(
        arch="micro",
        img_size=160,
        drop_path_rate=0.1,
        init_cfg=dict(
            checkpoint="https://huggingface.co/DaiShiResearch/transnext-micro-224-1k/resolve/main/transnext_micro_224_1k.pth"
        ),
    ),
    decode_head=dict(in_channels=[48, 96, 192, 384], channels=128, dropout_ratio=0.0),
    test_cfg=dict(crop_size=(160, 160), stride=(96, 96)),
)
balance_classes = True  # weigh the loss by the shares that `prepare` counted
tta = dict(ratios=(0.75, 1.0, 1.25))
optim_wrapper = dict(optimizer=dict(lr=1e-4, betas=(0.9, 0.99)), clip_grad=dict(max_norm=1.0))
param_scheduler = [dict(type="WarmupPolyLR", warmup=150, end=3600)]
train_cfg = dict(max_iters=3600, val_interval=1200, batch_size=4)
default_hooks = dict(checkpoint=dict(interval=400))
# What --from-scratch changes. A few hundred images cannot train a large network from random
# weights, and a small one takes many more steps in the same time.
from_scratch = dict(
    model=dict(
        backbone=dict(_delete_=True, type="VOLO", arch="pico", pretrain_size=160),
        neck=dict(type="PyramidNeck", in_channels=[64, 128, 128, 128]),
        decode_head=dict(type="FusedUPerHead", in_channels=[64, 128, 128, 128], channels=48),
    ),
    optim_wrapper=dict(
        optimizer=dict(type="MuonAdamW", lr=2.5e-3, weight_decay=0.1),
        paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=1.0))),
    ),
    param_scheduler=[dict(type="WarmupPolyLR", warmup=150, end=8000)],
    train_cfg=dict(max_iters=8000, val_interval=2000, batch_size=8),
)
