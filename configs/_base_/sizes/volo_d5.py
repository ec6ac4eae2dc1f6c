size = dict(
    backbone=dict(
        arch="d5",
        pretrain_size=512,
        drop_path_rate=0.75,
        init_cfg=dict(
            checkpoint="https://huggingface.co/timm/volo_d5_512.sail_in1k/resolve/main/model.safetensors"
        ),
    ),
    neck=dict(in_channels=[384, 768, 768, 768]),
    decode_head=dict(in_channels=[384, 768, 768, 768]),
)
