# What `mmseg-volo prepare` writes. Images larger than `scale` are shrunk to fit it,
# and those smaller than a crop are enlarged.
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(
        type="RandomScaleCrop",
        scale=(1152, 288),
        enlarge=False,
        min_side=160,
        ratio_range=(0.6, 1.4),
        crop_size=(160, 160),
        focus_prob=0.7,
        flip_prob=0.5,
    ),
    dict(
        type="FastPhotoMetricDistortion",
        hue_delta=4,
        saturation_range=(0.7, 1.3),
        contrast_range=(0.7, 1.3),
    ),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="ShrinkToFit", scale=(1152, 288), min_side=160),
    dict(type="LoadAnnotations"),
    dict(type="PackSegInputs"),
]
train_dataloader = dict(
    num_workers=2,
    dataset=dict(
        type="SegFolders",
        data_root="data",
        data_prefix=dict(img_path="images/train", seg_map_path="labels/train"),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    num_workers=2,
    dataset=dict(
        type="SegFolders",
        data_root="data",
        data_prefix=dict(img_path="images/val", seg_map_path="labels/val"),
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="ExactIoUMetric")
test_evaluator = val_evaluator
