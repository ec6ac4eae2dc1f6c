# A config moves `size` into its `model`. The other sizes hold only what differs from this one.
size = dict(
    backbone=dict(
        type="VOLO",
        arch="d1",
        pretrain_size=384,
        drop_path_rate=0.1,
        init_cfg=dict(
            type="Pretrained",
            checkpoint="https://huggingface.co/timm/volo_d1_384.sail_in1k/resolve/main/model.safetensors",
        ),
    ),
    neck=dict(type="PyramidNeck", in_channels=[192, 384, 384, 384]),
    decode_head=dict(in_channels=[192, 384, 384, 384]),
)
tta = dict(ratios=(0.75, 1.0, 1.25, 1.5, 1.75))  # what --tta averages over, each flipped too
