_base_ = ["mask2former.py", "../sizes/volo_d1.py"]
model = _base_.pop("size")
