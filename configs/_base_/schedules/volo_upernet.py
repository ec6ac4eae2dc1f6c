_base_ = "160k.py"
param_scheduler = [dict(type="WarmupPolyLR", warmup=1500, end=160_000, eta_min=5e-6)]
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=6e-5, betas=(0.9, 0.999), weight_decay=0.01),
    paramwise_cfg=dict(custom_keys=dict(pos_embed=dict(decay_mult=0.0), norm=dict(decay_mult=0.0))),
)
