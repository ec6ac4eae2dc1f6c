_base_ = ["transnext_upernet_ade20k.py", "_base_/sizes/transnext_small.py"]
model = _base_.pop("size")
model.auxiliary_head = dict(in_channels=model.decode_head.in_channels[2])
