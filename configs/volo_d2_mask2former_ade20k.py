# Our own recipe: none is published for this pairing.
_base_ = ["volo_mask2former_ade20k.py", "_base_/sizes/volo_d2.py"]
model = _base_.pop("size")
