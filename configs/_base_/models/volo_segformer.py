_base_ = ["segformer.py", "../sizes/volo_d1.py"]
model = _base_.pop("size")
