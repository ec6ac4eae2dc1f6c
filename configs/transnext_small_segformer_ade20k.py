# Our own recipe: none is published for this pairing.
_base_ = ["transnext_segformer_ade20k.py", "_base_/sizes/transnext_small.py"]
model = _base_.pop("size")
