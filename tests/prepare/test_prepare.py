import json
import shutil

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.running import refusal, run

COLOURS = np.array([[0, 0, 0], [20, 90, 250], [200, 30, 10]], np.uint8)
TABLE = "a,0,0,0\nb,20,90,250\nc,200,30,10"


def truth(index, classes=3):
    cells = np.random.default_rng(index).permutation(12).reshape(3, 4) % classes
    return np.kron(cells, np.ones((24, 24))).astype(np.uint8)


def valued(*values, dtype=np.uint8):
    return lambda labels: Image.fromarray(np.array(values, dtype)[labels])


def coloured(labels):
    return Image.fromarray(COLOURS[labels])


def own_palette(labels):
    """As an optimiser leaves it: each file numbers the colours in its own order."""
    order = np.roll(np.arange(3), labels[0, 0] + labels[0, -1])
    mask = Image.fromarray(np.argsort(order).astype(np.uint8)[labels])
    mask.putpalette(COLOURS[order].tobytes())
    return mask


def on_transparency(*colours):
    return lambda labels: Image.fromarray(
        np.array([(255, 255, 255, 0), *colours], np.uint8)[labels]
    )


def soft(labels):
    return Image.fromarray(cv2.GaussianBlur(labels * 255, (3, 3), 0.6))


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(
        mask=Image.fromarray, classes=3, table=None, names=("{}.png", "{}.png"), image=coloured
    ):
        for index in range(4):
            for folder, name, make in zip(("images", "masks"), names, (image, mask)):
                (path := tmp_path / folder / name.format(index)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                picture = make(truth(index, classes))
                picture.save(path, **(dict(exif=picture.getexif()) if picture.getexif() else {}))
        if table:
            (tmp_path / "classes.txt").write_text(table, "utf-8")
        return [
            "prepare",
            "images",
            "masks",
            "--out",
            "out",
            *["--classes", "classes.txt"] * bool(table),
        ]

    return write


def labels_in(root):
    return [
        np.array(Image.open(path))
        for path in sorted(
            root.glob("out/labels/**/*.png"), key=lambda p: p.parts[len(root.parts) + 3 :]
        )
    ]


JPEG = ("{}.png", "{}.jpg")
FORMS = {
    "one-based": dict(mask=valued(1, 2, 3), table="a\nb\nc"),
    "grey levels": dict(mask=valued(0, 128, 255)),
    "listed values": dict(mask=valued(7, 255, 3), table="7 a\n255 b\n3 c"),
    "16-bit": dict(mask=valued(0, 256, 512, dtype=np.uint16)),
    "floats": dict(mask=valued(0, 1, 2, dtype=np.float32), names=("{}.png", "{}.tif")),
    "colours": dict(mask=coloured),
    "indices with a colour table": dict(table=TABLE),
    "palettes that differ": dict(mask=own_palette),
    "red channel": dict(
        mask=lambda x: Image.fromarray(np.dstack([x, 0 * x, 0 * x])), table="a\nb\nc"
    ),
    "on transparency": dict(
        mask=on_transparency((20, 90, 250, 128), (200, 30, 10, 128)), table=TABLE
    ),
    "black on transparency": dict(mask=on_transparency((0, 0, 0, 255)), classes=2),
    "red on black": dict(mask=valued((0, 0, 0), (255, 0, 0)), classes=2, table="a\nb"),
    "soft edges": dict(mask=soft, classes=2),
    "binary jpeg": dict(mask=valued(0, 255), classes=2, names=JPEG),
    "grey jpeg": dict(mask=valued(0, 127, 255), names=JPEG),
    "colour jpeg": dict(mask=coloured, table=TABLE, names=JPEG),
    "own starts": dict(names=("img_{}.JPG", "mask_{}.png")),
    "0/255 with values 0 and 1": dict(mask=valued(0, 255), classes=2, table="0 a\n1 b"),
    "one folder per scene": dict(names=("{}/images/a.jpg", "../images/{}/masks/a.png")),
    "one folder from labelme": dict(names=("{}_json/img.png", "../images/{}_json/label.png")),
    "one folder": dict(names=("{}_sat.jpg", "../images/{}_mask.png")),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_give_the_clean_labels(name, write, tmp_path):
    words = write(**FORMS[name])
    words[2] = "images" if name.startswith("one folder") else "masks"
    assert run(*words) == 0
    classes = FORMS[name].get("classes", 3)
    agreement = np.mean(np.equal(labels_in(tmp_path), [truth(i, classes) for i in range(4)]))
    assert agreement > 0.995 if "jpeg" in name else agreement == 1
    assert len(json.loads((tmp_path / "out/dataset.json").read_text())["classes"]) == classes


@pytest.mark.parametrize(
    ("form", "flags"),
    [
        (dict(mask=valued(0, 1, 255)), []),
        (dict(mask=valued((0, 0, 0), (128, 0, 0), (224, 224, 192))), []),
        (dict(mask=valued(1, 2, 0), table="a\nb"), ["--ignore", "0"]),
        (dict(mask=valued(1, 2, 0), table="void\na\nb"), ["--ignore", "0"]),
        (dict(mask=coloured, table=TABLE), ["--ignore", "c"]),
        (dict(mask=coloured), ["--ignore", "200,30,10"]),
        (dict(mask=coloured, table="a,0,0,0\nb,20,90,250"), ["--ignore", "unlisted"]),
    ],
)
def test_ignoring(form, flags, write, tmp_path):
    assert run(*write(**form), *flags) == 0
    assert np.array_equal(labels_in(tmp_path), [np.array([0, 1, 255])[truth(i)] for i in range(4)])
    assert len(json.loads((tmp_path / "out/dataset.json").read_text())["classes"]) == 2


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (dict(names=JPEG), "too close together"),
        (dict(mask=valued(0, 2, 255), names=JPEG), "too close together"),
        (dict(mask=coloured, names=JPEG), "--classes"),
        (dict(mask=coloured, table="a\nb\nc"), "which colour"),
        (dict(mask=valued(0, 1, 255), table="a\nb\nc"), "--ignore 255"),
        (
            dict(mask=lambda x: Image.fromarray(x * (255 if x[0, 0] else 1)), classes=2),
            "no mask holds both",
        ),
        (dict(mask=valued(0, 0, 0)), "fewer than two"),
        (dict(table="a\nb"), "value 2"),
        (dict(mask=valued(1, 2, 3), table="a\nb\nc\nd"), "value 0 or 1"),
        (
            dict(
                mask=lambda x: Image.fromarray(np.maximum(x * 255, np.eye(*x.shape, dtype="u1"))),
                classes=2,
            ),
            "stray",
        ),
        (dict(mask=lambda x: Image.fromarray(cv2.blur(COLOURS[x], (3, 3)))), "blurred"),
        (dict(mask=lambda x: Image.fromarray(x[1:])), "same size"),
        (dict(image=lambda x: Image.fromarray(x.astype("u2" if x[0, 0] else "u1"))), "alike"),
    ],
)
def test_ambiguous_input_stops_and_leaves_nothing(form, cause, write, tmp_path, capsys):
    assert cause in refusal(capsys, *write(**form))
    assert {path.name for path in tmp_path.iterdir()} <= {"images", "masks", "classes.txt"}


@pytest.mark.parametrize("mask_on_its_side", [False, True])
def test_masks_end_upright_like_their_phone_photos(mask_on_its_side, write, tmp_path):
    def photo(labels):
        (image := coloured(np.rot90(labels))).getexif()[0x0112] = 6
        return image

    words = write(
        lambda x: Image.fromarray(np.rot90(x, mask_on_its_side)), image=photo, names=JPEG[::-1]
    )
    assert run(*words) == 0
    assert np.array_equal(labels_in(tmp_path), [truth(i) for i in range(4)])
    assert run("check", "demo", "--data-root", "out") == 0


def test_one_stem_in_several_folders_and_a_reproducible_split(write, tmp_path, capsys):
    words = write(names=("{}/x.png", "{}/x.png"))
    assert run(*words) == 0
    assert "not empty" in refusal(capsys, *words)
    assert run(*words[:-1], "again") == 0
    first, second = (
        {p.relative_to(tmp_path / o) for p in (tmp_path / o).rglob("*.png")}
        for o in ("out", "again")
    )
    assert first == second
    assert len(first) == 8


def test_validation_images_stay_out_of_training(write, tmp_path, capsys):
    words = write(names=("{}/x.png", "{}/x.png"))
    assert "none to train on" in refusal(capsys, *words, "--val", "images", "masks")
    assert run(*words, "--val", "images/3", "masks/3") == 0
    assert len(list(tmp_path.glob("out/images/train/*"))) == 3


def test_copies_of_an_image_stay_on_one_side(write, tmp_path, capsys):
    words = write()
    for folder in "images", "masks":
        shutil.copytree(folder, f"more/{folder}")
    assert "0.png" in refusal(capsys, *words, "--val", "more/images", "more/masks")
    for path in list(tmp_path.glob("more/*/*")):
        path.rename(f"{path.parent.name}/copy{path.name}")
    assert run(*words, "--val-fraction", 0.4) == 0
    held_out = {path.stem for path in tmp_path.glob("out/images/val/*")}
    assert len(held_out) == 4 and len({stem[-1] for stem in held_out}) == 2


def test_a_folder_that_exists_is_filled_and_not_replaced(write, tmp_path):
    (tmp_path / "out/lost+found").mkdir(parents=True)
    before = (tmp_path / "out").stat().st_ino
    assert run(*write()) == 0
    assert (tmp_path / "out").stat().st_ino == before
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"lost+found", "dataset.json", "images", "labels"}


def test_images_in_unread_formats_are_named(write, tmp_path, capsys):
    words = write()
    (tmp_path / "images/scan.dcm").touch()
    assert run(*words) == 0
    assert "scan.dcm" in capsys.readouterr().out


def with_lines(*greys):
    def draw(labels):
        mask = labels * np.uint8(255)
        for place, grey in enumerate(greys):
            mask[5 + 24 * place] = grey
        return Image.fromarray(mask)

    return draw


@pytest.mark.parametrize("greys", [(128,), (150, 200), (60, 150, 200)], ids=str)
def test_thin_grey_classes_are_no_blur(greys, write, tmp_path, capsys):
    assert "--classes" in refusal(capsys, *write(with_lines(*greys), classes=2))
    values = [0, *greys, 255]
    table = "".join(f"{value} c{value}\n" for value in values)
    assert run(*write(with_lines(*greys), classes=2, table=table)) == 0
    want = [np.searchsorted(values, with_lines(*greys)(truth(i, 2))) for i in range(4)]
    assert np.array_equal(labels_in(tmp_path), want)


def test_a_thin_grey_class_is_not_merged_among_soft_edges_or_in_a_jpeg(write, tmp_path, capsys):
    def soft_with_line(labels):
        (mask := np.array(soft(labels)))[5::12] = 150
        return Image.fromarray(mask)

    assert "fills no area" in refusal(capsys, *write(soft_with_line, classes=2))
    shutil.rmtree("masks")
    assert "thin lines" in refusal(capsys, *write(with_lines(128), classes=2, names=JPEG))


def test_one_jpeg_leaves_the_other_masks_alone(write, capsys):
    words = write(valued(0, 1, 2, 255), classes=4, image=Image.fromarray)
    shutil.move("masks/0.png", "spare.png")
    valued(0, 255)(truth(0, 2)).save("masks/0.jpg")
    assert "0.jpg" in refusal(capsys, *words)


def one_hot(labels, count, axis):
    return np.stack([(labels == n) * np.uint8(255) for n in range(count)], axis)


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (one_hot(truth(0), 2, 0), {}, "pages"),
        (one_hot(truth(0), 3, 0), dict(photometric="minisblack"), "pages"),
        (one_hot(truth(0), 2, 2), dict(photometric="minisblack", planarconfig="contig"), "2 bands"),
        (one_hot(truth(0, 4), 4, 2), dict(photometric="rgb"), "alpha band"),
        (255 - truth(0), dict(photometric="miniswhite"), "zero is white"),
        (truth(0) / np.float32(2), {}, "whole numbers"),
        (COLOURS[truth(0)].astype(np.uint16) * 3, dict(photometric="rgb"), "8 bits"),
        (truth(0), dict(extratags=[(42113, "s", 0, "0")]), "--ignore 0"),
    ],
)
def test_tiff_masks_with_several_readings_are_refused(array, options, cause, write, capsys):
    words = write(names=("{}.png", "{}.tif"))
    tifffile.imwrite("masks/0.tif", array, **options)
    message = refusal(capsys, *words)
    assert cause in message and "0.tif" in message


def test_gaps_in_geotiffs_stay_out_of_the_scaling(write, tmp_path):
    words = write(names=("{}.tif", "{}.png"))
    for index in range(4):
        pixels = np.array([-3e4, 1, 3], np.float32)[truth(index)]
        tifffile.imwrite(f"images/{index}.tif", pixels, extratags=[(42113, "s", 0, "-30000")])
    assert run(*words) == 0
    scaling = json.loads((tmp_path / "out/dataset.json").read_text())["image_format"]
    assert (scaling["mean"], scaling["std"]) == ([2], [1])
