_base_ = ["segformer.py", "../sizes/transnext_tiny.py"]
model = _base_.pop("size")
