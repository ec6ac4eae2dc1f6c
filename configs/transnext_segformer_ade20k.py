# Our own recipe: none is published for this pairing.
_base_ = [
    "_base_/models/transnext_segformer.py",
    "_base_/datasets/ade20k.py",
    "_base_/schedules/transnext_segformer.py",
    "_base_/runtime.py",
]
# The paper's multi-scale test takes whole images.
tta = dict(model=dict(backbone=dict(img_size=800), test_cfg=dict(mode="whole")))
