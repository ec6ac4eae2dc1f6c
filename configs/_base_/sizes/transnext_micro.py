# Our own choice of drop_path_rate: none is published for segmentation.
size = dict(
    backbone=dict(
        arch="micro",
        drop_path_rate=0.3,
        init_cfg=dict(
            checkpoint="https://huggingface.co/DaiShiResearch/transnext-micro-224-1k/resolve/main/transnext_micro_224_1k.pth"
        ),
    ),
    decode_head=dict(in_channels=[48, 96, 192, 384]),
)
