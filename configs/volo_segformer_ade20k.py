# Our own reconstruction of a recipe: none is published for VOLO with this head.
_base_ = [
    "_base_/models/volo_segformer.py",
    "_base_/datasets/ade20k.py",
    "_base_/schedules/volo_segformer.py",
    "_base_/runtime.py",
]
