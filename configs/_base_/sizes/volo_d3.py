size = dict(
    backbone=dict(
        arch="d3",
        pretrain_size=448,
        drop_path_rate=0.5,
        init_cfg=dict(
            checkpoint="https://huggingface.co/timm/volo_d3_448.sail_in1k/resolve/main/model.safetensors"
        ),
    ),
    neck=dict(in_channels=[256, 512, 512, 512]),
    decode_head=dict(in_channels=[256, 512, 512, 512]),
)
