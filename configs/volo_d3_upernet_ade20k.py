# A reconstruction: VOLO's authors released no segmentation code.
_base_ = ["volo_upernet_ade20k.py", "_base_/sizes/volo_d3.py"]
model = _base_.pop("size")
model.auxiliary_head = dict(in_channels=model.decode_head.in_channels[2])
