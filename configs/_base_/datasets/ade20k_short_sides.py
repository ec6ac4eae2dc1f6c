# Mask2Former's scales: the short side is one of 16 lengths, from 256 to 1024.
_base_ = "ade20k.py"
train_pipeline = _base_.train_pipeline
train_pipeline[2].update(ratio_range=None, short_sides=[512 * k // 10 for k in range(5, 21)])
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
