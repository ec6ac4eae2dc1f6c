"""Annotations as people have them: moved, renamed, incomplete and broken."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks

from mmseg_volo_lite.labels.formats.drawing import draw_column_runs, unpacked_runs
from tests.annotations.making import photos, prepared
from tests.running import refusal, run

pytestmark = pytest.mark.usefixtures("here")
SQUARE = [[10, 10], [19, 10], [19, 19], [10, 19]]


def labelme(name, image=None, label="cat", points=SQUARE, **more):
    shapes = [dict(label=label, points=points, shape_type="polygon")] * bool(label)
    content = dict(shapes=shapes, imagePath=image or f"{name}.png", imageHeight=40, imageWidth=60)
    Path("labels", name).parent.mkdir(parents=True, exist_ok=True)
    Path(f"labels/{name}.json").write_text(json.dumps(content | more), "utf-8-sig")


def cats(got):
    return {name: int(np.sum(labels == "cat")) for name, labels in got.items()}


def refused(capsys, *words):
    message = refusal(capsys, "prepare", *(words or ("images", "labels")), "--out", "out")
    assert not Path("out").exists()
    return message


def test_an_image_is_found_by_its_base_name_then_the_files_name_then_embedded(here):
    photos("images", "a.png", "b.jpg", "d.png")
    photos("elsewhere", "c.png", "secret.png")
    labelme("renamed", r"C:\Users\x\a.png")
    labelme("b", str(here / "elsewhere/secret.png"))
    labelme(
        "c",
        "../elsewhere/c.png",
        imageData=base64.b64encode(Path("elsewhere/c.png").read_bytes()).decode(),
    )
    labelme("d", label=None)
    assert cats(prepared("images", "labels")) == dict(a=100, b=100, c=100, d=0)
    assert next(here.glob("out/images/*/b.*")).suffix == ".jpg"


def test_namesakes_are_told_apart_by_their_folders(here):
    for day, label in ("monday", "cat"), ("friday", "dog"):
        photos(f"images/{day}", "1.png")
        labelme(f"{day}/1", "1.png", label)
    assert run("prepare", "images", "labels", "--out", "out") == 0
    assert np.array(Image.open(next(here.glob("out/labels/*/friday/1.png")))).max() == 2


def test_an_image_without_an_annotation_is_asked_about(capsys):
    photos("images", "a.png", "b.png", "c.png")
    labelme("a"), labelme("b")
    assert "c.png: no annotation" in refused(capsys)
    assert cats(prepared("images", "labels", "--unannotated", "skip", out="x")) == dict(
        a=100, b=100
    )
    assert cats(prepared("images", "labels", "--unannotated", "empty", out="y"))["c"] == 0


def test_a_table_orders_the_classes_and_catches_typos(here, capsys):
    photos("images", "a.png", "b.png")
    labelme("a"), labelme("b", label="dgo")
    Path("classes.txt").write_text("__ignore__\n_background_\ndog\ncat\n")
    assert "'dgo'" in refused(capsys, "images", "labels", "--classes", "classes.txt")
    got = prepared("images", "labels", "--classes", "classes.txt", "--ignore", "dgo")
    assert np.sum(got["b"] == "(ignored)") == 100
    assert json.loads((here / "out/dataset.json").read_text())["classes"] == [
        "background",
        "dog",
        "cat",
    ]


def test_shapes_follow_a_photo_that_its_tag_turns():
    photos("images", "b.png")
    (tags := Image.Exif())[0x0112] = 6
    Image.open("images/b.png").save("images/a.jpg", exif=tags)
    labelme("a"), labelme("b")
    got = prepared("images", "labels")
    assert np.array_equal(got["a"], np.rot90(got["b"], -1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (dict(image="gone.png", name="gone"), "no image of that name"),
        (dict(image="a.png"), "annotated twice"),
        (dict(imageHeight=10**6, imageWidth=10**6), "limit"),
        (dict(imageHeight=80, imageWidth=120), "120x80"),
        (dict(points=[[0, 0], [1e12, 0], [0, 1e12]]), "far outside"),
        (dict(points=[[0, 0], [9, "x"], [0, 9]]), "b.json is not valid LabelMe"),
        (dict(shapes=[dict(points=SQUARE)]), "'label' is missing"),
    ],
)
def test_broken_annotations_are_refused(fault, message, capsys):
    photos("images", "a.png", "b.png")
    labelme("a"), labelme("b"), labelme(**{"name": "b", **fault})
    assert message in refused(capsys)


def cvat(first, prologue=""):
    photos("images", "a.png", "b.png")
    images = "".join(
        f'<image name="x/{n}.png" width="60" height="40">{x}</image>'
        for n, x in zip("ab", (first, ""))
    )
    Path("labels").write_text(f"{prologue}<annotations>{images}</annotations>")


def test_cvats_layers_masks_and_ellipses():
    cvat(
        '<mask label="cat" rle="1, 2, 3" left="4" top="5" width="3" height="2" z_order="2"/>'
        '<box label="dog" xtl="0" ytl="0" xbr="10" ybr="10" z_order="1"/>'
        '<ellipse label="egg" cx="40" cy="20" rx="15" ry="4" rotation="90"/>'
    )
    labels = prepared("images", "labels")["a"]
    assert (
        np.argwhere(labels == "cat").tolist() == [[5, 5], [5, 6]] and np.sum(labels == "dog") == 98
    )
    assert np.ptp(np.argwhere(labels == "egg"), 0).tolist() == [30, 8]


def test_xml_entities_are_refused(capsys):
    cvat("&a;", '<!DOCTYPE x [<!ENTITY a "b">]>')
    assert "entities" in refused(capsys)


def test_label_studios_brush_and_its_unfinished_tasks(capsys):
    # Header: 24 values of 8 bits. Then 12 zeros, one literal opaque pixel, and 8 zeros.
    bits = f"{24:032b} 00111 0010 0011 0111 1111  1 01 1011 {0:08b}  0 00 011 {'1' * 32}"
    bits = f"{bits}  1 00 111 {0:08b}".replace(" ", "")
    packed = list(int(bits.ljust(-len(bits) % 8 + len(bits), "0"), 2).to_bytes(-(-len(bits) // 8)))
    brush = dict(original_width=3, original_height=2, value=dict(rle=packed, brushlabels=["cat"]))
    works = dict(
        a=[dict(result=[brush])], b=[dict(result=[])], c=[dict(result=[], was_cancelled=True)]
    )
    tasks = [
        dict(data=dict(image=f"/data/upload/1/0a1b2c3d-{n}.png"), annotations=x)
        for n, x in works.items()
    ]
    photos("images", "a.png", "b.png", "c.png", size=(2, 3))
    Path("labels").write_text(json.dumps(tasks))
    assert "c.png: no annotation" in refused(capsys)
    got = prepared("images", "labels", "--unannotated", "skip")
    assert np.argwhere(got["a"] == "cat").tolist() == [[1, 0]] and cats(got) == dict(a=1, b=0)


@given(st.integers(0, 999), st.integers(1, 300), st.floats(0, 1))
def test_cocos_run_lengths_are_read_as_pycocotools_writes_them(seed, height, share):
    mask = (np.random.default_rng(seed).random((height, 40)) < share**4).astype(np.uint8, order="F")
    draw_column_runs(
        canvas := np.zeros(mask.shape, np.uint8),
        unpacked_runs(coco_masks.encode(mask)["counts"]),
        1,
    )
    assert np.array_equal(canvas, mask)


@pytest.mark.parametrize(
    "pattern",
    ["labels/{kind}/{image}.png", "labels/{image}_{kind}.png", "images/{image}-{kind}_mask.png"],
)
def test_one_mask_for_each_class(pattern, capsys):
    photos("images", "a.jpg", "a_2.jpg")

    def save(image, kind, rows):
        (mask := np.zeros((40, 60), np.uint8))[rows] = 255
        (file := Path(pattern.format(image=image, kind=kind))).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(mask).save(file)

    save("a", "cat", np.s_[:2]), save("a", "dog", np.s_[5:]), save("a_2", "cat", np.s_[:3])
    folder = pattern.partition("/")[0]
    assert cats(prepared("images", folder, out="x")) == dict(a=120, a_2=180)
    save("a", "dog", np.s_[1:])
    assert "overlaps" in refused(capsys, "images", folder)


@pytest.mark.parametrize("dtype", ["int64", "bool", "float32"])
def test_arrays_as_masks(dtype, capsys):
    photos("images", "a.png", "b.png")
    Path("labels").mkdir()
    for name in "ab":
        np.save(f"labels/{name}.npy", np.tri(40, 60).astype(dtype))
    assert np.array_equal(prepared("images", "labels", out="x")["a"] == "1", np.tri(40, 60))
    np.save("labels/a.npy", np.array([print], object))
    assert "a.npy" in refused(capsys)


def test_a_bare_box_is_ignored_and_another_splits_labels_are_left_out(capsys):
    photos("set/train/images", "a.png", "b.png")
    files = {
        "train/labels/a": "0 .5 .5 .5 .5",
        "train/labels/b": "0 0 0 1 0 1 1",
        "test/labels/c": "",
    }
    for name, text in files.items():
        (file := Path(f"set/{name}.txt")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    Path("set/data.yaml").write_text("names: {0: cat}")
    got = prepared("set/train/images", "set/data.yaml")
    assert (
        got["a"][20, 30] == "(ignored)"
        and got["a"][2, 2] == "background"
        and got["b"][2, 50] == "cat"
    )
    assert "test/labels, whose images" in capsys.readouterr().out


def test_one_file_serves_both_splits_with_their_namesakes():
    box = '<box label="{}" xtl="0" ytl="0" xbr="9" ybr="9"/>'
    frames = [f'<image name="1.png" subset="{x}">{box.format(x)}</image>' for x in ("one", "two")]
    Path("all.xml").write_text(f"<annotations>{''.join(frames)}</annotations>")
    photos("one", "1.png"), photos("two", "1.png")
    assert run("prepare", "one", "all.xml", "--val", "two", "all.xml", "--out", "out") == 0
    assert [np.max(Image.open(f"out/labels/{x}/1.png")) for x in ("train", "val")] == [1, 2]
