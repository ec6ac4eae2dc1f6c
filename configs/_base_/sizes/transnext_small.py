size = dict(
    backbone=dict(
        arch="small",
        drop_path_rate=0.6,
        init_cfg=dict(
            checkpoint="https://huggingface.co/DaiShiResearch/transnext-small-224-1k/resolve/main/transnext_small_224_1k.pth"
        ),
    ),
    decode_head=dict(in_channels=[72, 144, 288, 576]),
)
