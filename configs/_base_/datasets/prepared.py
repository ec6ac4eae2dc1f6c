# What `mmseg-volo prepare` writes. Images larger than `scale` are shrunk to fit it.
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(
        type="RandomView",
        scale=(1152, 288),
        crop_size=(160, 160),
        zoom=1.35,
        focus_prob=0.7,
        mirror=True,
    ),
    dict(type="RandomLighting"),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="ShrinkToFit", scale=(1152, 288)),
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
