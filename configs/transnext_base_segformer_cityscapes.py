# Our own recipe: none is published for this pairing.
_base_ = ["transnext_segformer_cityscapes.py", "_base_/sizes/transnext_base.py"]
model = _base_.pop("size")
