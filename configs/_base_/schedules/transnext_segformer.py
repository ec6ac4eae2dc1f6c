# The optimiser of MMSegmentation's SegFormer recipe.
_base_ = "transnext_upernet.py"
optim_wrapper = dict(
    optimizer=dict(weight_decay=0.01), paramwise_cfg=dict(custom_keys=dict(head=dict(lr_mult=10.0)))
)
