# Our own recipe: none is published for this pairing.
_base_ = ["transnext_mask2former_cityscapes.py", "_base_/sizes/transnext_base.py"]
model = _base_.pop("size")
model.backbone.drop_path_rate = 0.6
