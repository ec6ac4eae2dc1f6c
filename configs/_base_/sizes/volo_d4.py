size = dict(
    backbone=dict(
        arch="d4",
        pretrain_size=448,
        drop_path_rate=0.5,
        init_cfg=dict(
            checkpoint="https://huggingface.co/timm/volo_d4_448.sail_in1k/resolve/main/model.safetensors"
        ),
    ),
    neck=dict(in_channels=[384, 768, 768, 768]),
    decode_head=dict(in_channels=[384, 768, 768, 768]),
)
