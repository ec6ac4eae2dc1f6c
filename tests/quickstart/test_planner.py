"""The planner's choices, and the measurements that it goes by."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmseg_volo.recipes.machine import Machine
from mmseg_volo.recipes.planner import make_plan
from mmseg_volo.recipes.recipe import check_recipe
from mmseg_volo_lite.images.reading import ImageFormat
from mmseg_volo_lite.prepare.measuring import ClassShape, DataFacts, measure

LAPTOP = Machine(cores=4, memory=16)
CARD = Machine(cores=8, memory=32, gpu_memory=16)
EIGHT_CARDS = Machine(cores=12, memory=120, gpu_memory=80, ranks=8)
MACHINES = pytest.mark.parametrize(
    "machine", [LAPTOP, CARD, EIGHT_CARDS], ids=["cpu", "16", "8x80"]
)
PHOTOS = ImageFormat()


def facts(images=200, size=(768, 1024), thickness=20.0, extent=100.0):
    classes = dict(
        ground=ClassShape(0.9, 200, 1000, 0, 0), thing=ClassShape(0.1, thickness, extent, 0, 0)
    )
    return DataFacts(images=images, typical=size, same_view=True, classes=classes)


def recipe(data, machine, images=PHOTOS, **given):
    return make_plan(data, images, machine, given).recipe


def test_a_better_machine_gets_more_of_everything():
    laptop, card, cards = (
        recipe(facts(50_000), machine) for machine in (LAPTOP, CARD, EIGHT_CARDS)
    )
    assert [r["backbone"] for r in (laptop, card, cards)] == [
        "transnext_micro", "transnext_tiny", "transnext_base"
    ]  # fmt: skip
    assert laptop["crop"] < card["crop"] and card["batch"] < cards["batch"]
    assert not laptop["half"] and card["half"] and cards["half"]
    assert recipe(facts(), Machine(cores=4, memory=16, bfloat16=True))["half"]


@MACHINES
@pytest.mark.parametrize("pretrained", [True, False])
def test_more_images_get_more_training_and_a_bounded_validation(machine, pretrained):
    few, many = (recipe(facts(n), machine, pretrained=pretrained) for n in (5, 50_000))
    assert few["iters"] * few["batch"] < many["iters"] * many["batch"]
    assert few["iters"] >= 500 and many["iters"] <= 160_000
    assert few["batch"] % machine.ranks == many["batch"] % machine.ranks == 0


@MACHINES
def test_tiny_images_are_enlarged_and_fill_their_crop(machine):
    planned = recipe(facts(size=(28, 28), thickness=3, extent=20), machine)
    assert planned["scale"] == 3 and planned["crop"] == 96


@MACHINES
def test_huge_images_shrink_only_as_far_as_their_thinnest_class_allows(machine):
    thick, thin = (facts(size=(3000, 4000), thickness=t, extent=2000) for t in (300, 2))
    assert recipe(thick, machine)["scale"] < 0.2 and recipe(thin, machine)["scale"] == 1
    checked = [recipe(data, machine, minutes=30)["validation_images"] for data in (thin, thick)]
    assert checked[0] < checked[1]


@MACHINES
def test_ten_bands_of_measurements_keep_their_values(machine):
    bands = ImageFormat(10, "uint16", (1.0,) * 10, (1.0,) * 10)
    assert recipe(facts(), machine, bands)["lighting"] == 0 < recipe(facts(), machine)["lighting"]


def test_more_time_buys_a_larger_model_from_scratch():
    sizes = [recipe(facts(), LAPTOP, pretrained=False, minutes=m)["backbone"] for m in (1, 10, 60)]
    assert sizes == ["convnet_pico", "convnet_nano", "convnet_micro"]


@given(
    st.builds(
        facts, st.integers(1, 10**6), st.tuples(*[st.integers(1, 16_000)] * 2),
        st.floats(0.3, 5000), st.floats(1, 16_000),
    ),
    st.sampled_from([LAPTOP, CARD, EIGHT_CARDS]),
    st.booleans(),
)  # fmt: skip
def test_any_data_get_a_valid_plan_that_their_thinnest_class_survives(data, machine, pretrained):
    plan = make_plan(data, PHOTOS, machine, dict(pretrained=pretrained))
    check_recipe(plan.recipe)
    thickness = data.classes["thing"].thickness
    assert thickness * plan.recipe["scale"] >= min(thickness, 2)
    assert plan.reasons.keys() == plan.recipe.keys() - {"pretrained"}


def measured(maps, classes="abc"):
    return measure(maps.__getitem__, len(maps), classes)


@given(st.integers(3, 12), st.integers(0, 179))
def test_a_lines_thickness_is_its_width(width, degrees):
    rows, columns = np.mgrid[-150:150, -150:150] + 0.3
    distance = rows * np.cos(np.radians(degrees)) + columns * np.sin(np.radians(degrees))
    shape = measured([(abs(distance) < width / 2).astype(np.uint8)]).classes["b"]
    assert shape.thickness == pytest.approx(width, rel=0.3) and shape.extent == 300


def discs(side, radius, *centres):
    labels = np.zeros((side, side), np.uint8)
    for number, (x, y) in enumerate(centres, 1):
        cv2.circle(labels, (int(x * side), int(y * side)), radius, number, -1)
    return labels


def test_sides_decide_turns_and_mirroring():
    def allowed(*images):
        planned = recipe(measured([discs(100, 9, *own) for own in images * 6]), LAPTOP)
        return planned["turn"], planned["mirror"]

    assert allowed([(0.2, 0.2), (0.8, 0.8)], [(0.8, 0.8), (0.2, 0.2)]) == (True, True)
    assert allowed([(0.2, 0.2)], [(0.8, 0.2)]) == (False, True)
    assert allowed([(0.2, 0.5), (0.8, 0.5)]) == (False, False)


def test_it_tells_wider_views_from_finer_ones():
    sides = (100, 200, 400)
    assert measured([discs(side, side // 10, (0.5, 0.5)) for side in sides]).same_view
    assert not measured([discs(side, 10, (0.5, 0.5)) for side in sides]).same_view


def test_a_class_in_one_image_of_many_is_measured():
    maps = [discs(40, 8, (0.5, 0.5))] * 300
    maps[101] = discs(40, 3, (0.5, 0.5), (0.2, 0.2))
    assert measured(maps).classes["c"].extent == 7
