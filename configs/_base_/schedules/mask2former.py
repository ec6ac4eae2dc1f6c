_base_ = "160k.py"
train_cfg = dict(val_interval=5000)
param_scheduler = [dict(type="PolyLR", power=0.9, eta_min=0, begin=0, end=160_000, by_epoch=False)]
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-4, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.05),
    clip_grad=dict(max_norm=0.01, norm_type=2),
    paramwise_cfg=dict(
        bias_decay_mult=0.0,
        norm_decay_mult=0.0,
        flat_decay_mult=0.0,
        custom_keys={
            f"decode_head.{name}": dict(decay_mult=0.0)
            for name in ("query_embed", "query_feat", "level_embed")
        },
    ),
)
