# Generated on first use.
train_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(
        type="RandomScaleCrop",
        scale=(2048, 512),
        enlarge=False,
        ratio_range=(0.8, 1.25),
        crop_size=(128, 128),
        flip_prob=0.5,
    ),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="ShrinkToFit", scale=(2048, 512)),
    dict(type="LoadAnnotations"),
    dict(type="PackSegInputs"),
]
train_dataloader = dict(
    num_workers=0,
    dataset=dict(
        type="DemoShapes",
        data_root="data/demo",
        data_prefix=dict(img_path="images/train", seg_map_path="labels/train"),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    num_workers=0,
    dataset=dict(
        type="DemoShapes",
        data_root="data/demo",
        data_prefix=dict(img_path="images/val", seg_map_path="labels/val"),
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="ExactIoUMetric")
test_evaluator = val_evaluator
