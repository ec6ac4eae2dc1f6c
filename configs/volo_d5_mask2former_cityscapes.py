# Our own recipe: none is published for this pairing.
_base_ = ["volo_mask2former_cityscapes.py", "_base_/sizes/volo_d5.py"]
model = _base_.pop("size")
