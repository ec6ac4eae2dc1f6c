# A reconstruction: VOLO's authors released no segmentation code.
_base_ = [
    "_base_/models/volo_upernet.py",
    "_base_/datasets/ade20k.py",
    "_base_/schedules/volo_upernet.py",
    "_base_/runtime.py",
]
