_base_ = "160k.py"
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=6e-5, betas=(0.9, 0.999), weight_decay=0.05),
    paramwise_cfg=dict(
        custom_keys=dict(
            query_embedding=dict(decay_mult=0.0),
            relative_pos_bias_local=dict(decay_mult=0.0),
            cpb=dict(decay_mult=0.0),
            temperature=dict(decay_mult=0.0),
            norm=dict(decay_mult=0.0),
        )
    ),
)
