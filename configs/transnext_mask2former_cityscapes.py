# Our own recipe: none is published for this pairing.
_base_ = [
    "_base_/models/transnext_mask2former.py",
    "_base_/datasets/cityscapes.py",
    "_base_/schedules/transnext_mask2former.py",
    "_base_/runtime.py",
]
model = dict(
    data_preprocessor=dict(size=(1024, 1024)),
    backbone=dict(img_size=1024),
    decode_head=dict(num_classes=19, loss_cls=dict(class_weight=[1.0] * 19 + [0.1])),
    test_cfg=dict(crop_size=(1024, 1024), stride=(768, 768)),
)
train_cfg = dict(batch_size=8)
