# Our own recipe: none is published for this pairing.
_base_ = ["transnext_mask2former_ade20k.py", "_base_/sizes/transnext_micro.py"]
model = _base_.pop("size")
