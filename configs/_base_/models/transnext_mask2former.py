_base_ = ["mask2former.py", "../sizes/transnext_tiny.py"]
model = _base_.pop("size")
model.backbone.drop_path_rate = 0.3
