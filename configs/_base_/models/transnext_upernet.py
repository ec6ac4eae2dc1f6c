_base_ = ["upernet.py", "../sizes/transnext_tiny.py"]
model = _base_.pop("size")
model.auxiliary_head = dict(in_channels=model.decode_head.in_channels[2])
