size = dict(
    backbone=dict(
        arch="d2",
        pretrain_size=384,
        drop_path_rate=0.2,
        init_cfg=dict(
            checkpoint="https://huggingface.co/timm/volo_d2_384.sail_in1k/resolve/main/model.safetensors"
        ),
    ),
    neck=dict(in_channels=[256, 512, 512, 512]),
    decode_head=dict(in_channels=[256, 512, 512, 512]),
)
