_base_ = [
    "_base_/models/transnext_mask2former.py",
    "_base_/datasets/ade20k_short_sides.py",
    "_base_/schedules/transnext_mask2former.py",
    "_base_/runtime.py",
]
