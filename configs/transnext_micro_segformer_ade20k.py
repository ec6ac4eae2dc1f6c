# Our own recipe: none is published for this pairing.
_base_ = "transnext_segformer_ade20k.py"
model = dict(
    backbone=dict(
        arch="micro",
        drop_path_rate=0.3,
        init_cfg=dict(
            checkpoint="https://huggingface.co/DaiShiResearch/transnext-micro-224-1k/resolve/main/transnext_micro_224_1k.pth"
        ),
    ),
    decode_head=dict(in_channels=[48, 96, 192, 384]),
)
