_base_ = "segmentor.py"
model = dict(
    decode_head=dict(type="FusedUPerHead", channels=512, pool_scales=(1, 2, 3, 6)),
    auxiliary_head=dict(
        type="FusedFCNHead",
        in_index=2,
        channels=256,
        num_convs=1,
        concat_input=False,
        num_classes=150,
        dropout_ratio=0.1,
        norm_cfg=dict(type="SyncBN", requires_grad=True),
        align_corners=False,
        loss_decode=dict(type="CrossEntropyLoss", loss_weight=0.4),
    ),
)
