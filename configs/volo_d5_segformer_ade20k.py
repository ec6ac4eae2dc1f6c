# Our own reconstruction of a recipe: none is published for VOLO with this head.
_base_ = ["volo_segformer_ade20k.py", "_base_/sizes/volo_d5.py"]
model = _base_.pop("size")
