_base_ = "mask2former.py"
optim_wrapper = dict(
    paramwise_cfg=dict(backbone_lr_mult=0.1, custom_keys=dict(pos_embed=dict(decay_mult=0.0)))
)
