# A config moves `size` into its `model`. The other sizes hold only what differs from this one.
size = dict(
    backbone=dict(
        type="TransNeXt",
        arch="tiny",
        img_size=512,
        pretrain_size=224,
        is_extrapolation=False,
        drop_path_rate=0.4,
        init_cfg=dict(
            type="Pretrained",
            checkpoint="https://huggingface.co/DaiShiResearch/transnext-tiny-224-1k/resolve/main/transnext_tiny_224_1k.pth",
        ),
    ),
    decode_head=dict(in_channels=[72, 144, 288, 576]),
)
tta = dict(ratios=(0.5, 0.75, 1.0, 1.25, 1.5, 1.75))  # what --tta averages over, each flipped too
