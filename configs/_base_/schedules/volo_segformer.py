# The optimiser of MMSegmentation's SegFormer recipe.
_base_ = "volo_upernet.py"
param_scheduler = [dict(type="WarmupPolyLR", warmup=1500, end=160_000)]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=10.0))))
