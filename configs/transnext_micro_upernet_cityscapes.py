# Our own recipe: none is published for this pairing.
_base_ = ["transnext_upernet_cityscapes.py", "_base_/sizes/transnext_micro.py"]
model = _base_.pop("size")
model.auxiliary_head = dict(in_channels=model.decode_head.in_channels[2])
