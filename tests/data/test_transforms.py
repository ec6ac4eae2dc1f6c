import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope
from mmseg.datasets.transforms import PhotoMetricDistortion

from mmseg_volo.data.transforms import FastPhotoMetricDistortion, RandomScaleCrop, ResizeIntoRange
from mmseg_volo_lite.prepare.shapes import draw_scene

seeds = st.integers(0, 2**31)


def transformed(step, seed, image, labels=None):
    """The result, and the next random number after it."""
    np.random.seed(seed)
    results = dict(img=image.copy(), gt_seg_map=labels, seg_fields=["gt_seg_map"])
    return step(results), np.random.rand()


SIDES = [32, 45, 64, 121]
SHORTEST_EDGE = dict(resize_type="ResizeShortestEdge", max_size=256)


@pytest.mark.parametrize(
    ("resize", "own"),
    [
        (
            dict(type="RandomResize", scale=(256, 64), ratio_range=(0.5, 2.0), keep_ratio=True),
            dict(ratio_range=(0.5, 2.0)),
        ),
        (dict(type="RandomChoiceResize", scales=SIDES, **SHORTEST_EDGE), dict(short_sides=SIDES)),
    ],
    ids=["ratios", "short sides"],
)
@given(seeds, st.integers(40, 128), st.integers(40, 128))
def test_the_same_seed_gives_the_stock_scale_crop_and_flip(resize, own, seed, height, width):
    init_default_scope("mmseg")
    image, labels = (x[:height, :width].copy() for x in draw_scene(seed))
    stock = Compose(
        [
            resize,
            dict(type="RandomCrop", crop_size=(64, 48), cat_max_ratio=0.75),
            dict(type="RandomFlip", prob=0.5),
        ]
    )
    ours = RandomScaleCrop((256, 64), crop_size=(64, 48), cat_max_ratio=0.75, flip_prob=0.5, **own)
    (got, after), (want, stock_after) = (transformed(s, seed, image, labels) for s in (ours, stock))
    assert after == stock_after
    assert np.array_equal(got["gt_seg_map"], want["gt_seg_map"])
    # OpenCV 4 places warped samples to a 32nd of a pixel.
    assert np.abs(got["img"].astype(int) - want["img"]).max() <= (
        1 if cv2.__version__ >= "5" else 8
    )


@given(seeds)
def test_the_same_seed_gives_the_stock_colours(seed):
    steps = FastPhotoMetricDistortion(), PhotoMetricDistortion()
    (got, after), (want, stock_after) = (transformed(s, seed, draw_scene(0)[0]) for s in steps)
    assert after == stock_after
    assert np.array_equal(got["img"], want["img"])


def test_focused_crops_find_a_small_object_and_small_images_fill_a_crop():
    labels = np.zeros((400, 600), np.uint8)
    labels[300:304, 50:54] = 1
    step = RandomScaleCrop((999, 999), (1, 1), (32, 32), enlarge=False, focus_prob=1)
    crops = [transformed(step, seed, labels[..., None], labels)[0] for seed in range(60)]
    assert 20 < sum(crop["gt_seg_map"].any() for crop in crops) < 40
    assert ResizeIntoRange((512, 128), 32)(dict(img=labels[:8, :12]))["img_shape"] == (32, 48)


@pytest.mark.parametrize("bands", [1, 5])
def test_shrunken_images_of_any_bands_stay_aligned_with_their_labels(bands):
    labels = np.kron(draw_scene(3)[1], np.ones((9, 9), np.uint8))
    image = np.dstack([labels.astype(np.float32)] * bands)
    step = RandomScaleCrop((512, 128), (0.8, 1.2), (96, 96), flip_prob=0.5, enlarge=False)
    for seed in range(4):
        crop = transformed(step, seed, image, labels)[0]
        assert crop["img"].shape == (96, 96, bands)
        assert (crop["img"][..., -1].round() == crop["gt_seg_map"]).mean() > 0.96
    assert ResizeIntoRange((512, 128))(dict(img=image))["img"].shape == (128, 128, bands)
