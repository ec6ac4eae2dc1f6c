_base_ = [
    "_base_/models/transnext_upernet.py",
    "_base_/datasets/ade20k.py",
    "_base_/schedules/transnext_upernet.py",
    "_base_/runtime.py",
]
# The paper's multi-scale test takes whole images.
tta = dict(model=dict(backbone=dict(img_size=800), test_cfg=dict(mode="whole")))
