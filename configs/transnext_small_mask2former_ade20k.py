_base_ = ["transnext_mask2former_ade20k.py", "_base_/sizes/transnext_small.py"]
model = _base_.pop("size")
model.backbone.drop_path_rate = 0.5
