# Our own recipe: none is published for this pairing.
_base_ = [
    "_base_/models/volo_mask2former.py",
    "_base_/datasets/ade20k_short_sides.py",
    "_base_/schedules/volo_mask2former.py",
    "_base_/runtime.py",
]
