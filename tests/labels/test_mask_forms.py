"""One label map, saved in any supported form, comes back from every command."""

import json
import struct
import zlib
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmseg_volo.data.datasets import SegFolders
from mmseg_volo_lite.labels.scheme import Scheme, stored_scheme
from mmseg_volo_lite.prepare.check import check_folders
from tests.running import refusal, run

COLOURS = np.array([[0, 0, 0], [200, 30, 10], [20, 90, 250], [250, 250, 9]], np.uint8)


def pillow(pixels, path):
    Image.fromarray(pixels).save(path, lossless=True)


def tiff(**options):
    return lambda pixels, path: tifffile.imwrite(path, pixels, **options)


def geotiff(no_data):
    return tiff(extratags=[(42113, "s", 0, str(no_data))])


def paletted(indices, path):
    image = Image.fromarray(indices)
    image.putpalette(COLOURS.tobytes().ljust(768, b"\xe0"))
    image.save(path, optimize=False)


def optimised(colours, path):
    """Only the colours in use, in the order in which they appear."""
    palette, first, indices = np.unique(colours.reshape(-1, 3), True, True, axis=0)
    order = np.argsort(first)
    image = Image.fromarray(np.argsort(order)[indices].reshape(colours.shape[:2]).astype(np.uint8))
    image.putpalette(palette[order].tobytes())
    image.save(path)


def two_bit_png(pixels, path):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    bits = np.unpackbits(pixels[..., None], axis=2)[..., -2:].reshape(len(pixels), -1)
    rows = np.pad(np.packbits(bits, axis=1), ((0, 0), (1, 0)))
    header = b"IHDR" + struct.pack(">II5B", *pixels.shape[::-1], 2, 0, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))


def pgm(pixels, path):
    path.write_bytes(b"P5 %d %d %d\n" % (*pixels.shape[::-1], pixels.max()) + pixels.tobytes())


def jpeg_2000(pixels, path):
    path.write_bytes(imagecodecs.jpeg2k_encode(pixels, level=0, bitspersample=12))


@dataclass
class Form:
    suffix: str
    save: Callable
    values: list  # as stored, for each class
    void: object = None  # as stored, for unlabelled pixels
    dtype: str = "u1"
    listed: list | None = None  # as the class table has them, if otherwise


SMALL, PAINTED = [0, 1, 2], COLOURS[:3].tolist()
FORMS = {
    "grey png": Form("png", pillow, SMALL, 255),
    "grey gif": Form("gif", pillow, [0, 2, 5], 255),
    "binary gif": Form("gif", pillow, [0, 255]),
    "1-bit png of 0 and 255": Form("png", pillow, [0, 1], dtype="bool", listed=[0, 255]),
    "grey webp": Form("webp", pillow, SMALL, 255),
    "grey levels": Form("bmp", pillow, [0, 127, 255]),
    "grey jpeg": Form("jpg", pillow, [0, 127, 255]),
    "binary": Form("png", pillow, [0, 255]),
    "from one": Form("png", pillow, [1, 2, 3]),
    "1-bit png": Form("png", pillow, [0, 1], dtype="bool"),
    "boolean tiff": Form("tif", tiff(), [0, 1], dtype="bool"),
    "2-bit png": Form("png", two_bit_png, SMALL),
    "4-bit tiff": Form("tif", tiff(bitspersample=4), SMALL),
    "white is zero": Form("tif", tiff(photometric="miniswhite"), SMALL, 255),
    "pgm": Form("pgm", pgm, SMALL),
    "16-bit png": Form("png", pillow, [0, 256, 1000], 65535, "u2"),
    "12-bit jpeg 2000": Form("jp2", jpeg_2000, [0, 1, 1000], dtype="u2"),
    "signed": Form("tif", tiff(), SMALL, -1, "i1"),
    "floats": Form("tif", tiff(), SMALL, np.nan, "f4"),
    "no data": Form("tif", geotiff(99), SMALL, 99),
    "no data in floats": Form("tif", geotiff(1e20), SMALL, 1e20, "f8"),
    "palette": Form("png", paletted, SMALL, 255),
    "palette by colour": Form("gif", paletted, SMALL, 255, listed=PAINTED),
    "optimised palettes": Form("png", optimised, PAINTED),
    "colours": Form("png", pillow, PAINTED),
    "16-bit colours": Form("tif", tiff(), COLOURS[:3] * np.uint16(257), None, "u2", PAINTED),
    "red channel": Form("png", pillow, [[n, 0, 0] for n in SMALL], listed=SMALL),
    "on transparency": Form(
        "png", pillow, [[9, 9, 9, 0], *([*c, 255] for c in PAINTED[1:])], listed=PAINTED
    ),
    "black on transparency": Form("png", pillow, [[0, 0], [0, 255]], listed=[0, 1]),
}


def output_of(*words):
    with redirect_stdout(StringIO()) as output:
        assert run(*words) == 0
    return output.getvalue()


def miou(*words):
    return json.loads(output_of("score", *words, "--json"))["mIoU"]


def write_source(form, random, ending):
    """Images, masks and a table in any order. Returns each image's labels, in the table's order."""
    count = len(form.values)
    stored = np.array([*form.values, *[form.void] * (form.void is not None)], form.dtype)
    order = random.permutation(count)
    rows = [f"c{n},{str((form.listed or form.values)[n]).strip('[]')}\n" for n in order]
    Path("classes.csv").write_text("".join(rows))
    truth = {}
    for folder in "images", "masks", "perfect":
        Path(folder).mkdir()
    for index in range(3):
        cells = random.permutation(np.arange(6) % len(stored)).reshape(2, 3)
        if index == 0:  # it lacks a class
            cells[cells == 1] = 0
        kinds = np.kron(cells, np.ones((16, 16), int))
        pillow(random.integers(0, 256, (*kinds.shape, 3), np.uint8), f"images/{index}.png")
        form.save(stored[kinds], Path(f"masks/{index}{ending}.{form.suffix}"))
        truth[str(index)] = np.array([*np.argsort(order), 255], np.uint8)[kinds]
        pillow(truth[str(index)] % 255, f"perfect/{index}.png")
    return truth


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**31), ending=st.sampled_from(["", "_mask", "_truth"]))
def test_every_command_gives_the_labels_back(name, seed, ending, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("form")):
        truth = write_source(FORMS[name], np.random.default_rng(seed), ending)
        output_of("prepare", "images", "masks", "--out", "d", "--classes", "classes.csv")
        scheme, pixels, trained_on = stored_scheme(Path("d")), 0, {}
        for split in "train", "val":
            folders = dict(img_path=f"images/{split}", seg_map_path=f"labels/{split}")
            faults, counts, _ = check_folders(*(Path("d", f) for f in folders.values()), scheme)
            assert not faults
            pixels += counts
            steps = [dict(type="LoadImageFromFile"), dict(type="mmseg.LoadAnnotations")]
            dataset = SegFolders("d", folders, pipeline=steps, serialize_data=False)
            items = (dataset[index] for index in range(len(dataset)))
            trained_on |= {Path(item["img_path"]).stem: item["gt_seg_map"] for item in items}
            assert Scheme.from_meta(dataset.metainfo).sources == scheme.sources
        np.testing.assert_equal(trained_on, truth)
        assert np.array_equal(pixels, np.bincount(np.ravel([*truth.values()]), minlength=256))
        assert miou("perfect", "masks", "--dataset", "d") == 100
        assert miou("perfect", "d/labels", "--dataset", "d") == 100


@pytest.mark.parametrize(
    "palette", [COLOURS[:3], COLOURS[1:], None], ids=["black", "bright", "grey"]
)
@given(st.sets(st.sampled_from([0, 1, 2, 255]), min_size=1))
def test_labels_survive_an_optimiser_of_palettes(tmp_path_factory, palette, present):
    colours = None if palette is None else palette.tolist()
    scheme = Scheme.from_meta(dict(classes=[*"abc"], palette=colours))
    labels = np.tile(np.array(sorted(present), np.uint8), (4, 4))
    path = tmp_path_factory.mktemp("labels") / "a.png"
    if palette is None:
        pillow(labels, path)
    else:
        scheme.write_mask(path, labels)
    Image.open(path).save(path.with_suffix(".gif"), optimize=True)
    assert np.array_equal(scheme.read_labels(path.with_suffix(".gif")), labels)


@pytest.mark.parametrize("palette", [[0, 0, 0, 128, 0, 0], [0, 0, 0, 255, 255, 255], [0] * 6])
def test_a_palette_of_other_colours_leaves_the_indices_alone(palette, tmp_path):
    image = Image.fromarray(labels := np.eye(4, dtype=np.uint8))
    image.putpalette(palette)
    image.save(tmp_path / "a.png")
    scheme = Scheme.from_meta(dict(classes=["a", "b"]))
    assert np.array_equal(scheme.read_labels(tmp_path / "a.png"), labels)


def test_score_reads_source_masks_with_a_new_palette_but_not_of_other_scenes(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_source(FORMS["grey png"], np.random.default_rng(0), "")
    output_of("prepare", "images", "masks", "--out", "d", "--classes", "classes.csv")
    for folder, name in ("gif", "{}.gif"), ("other", "night_{}.png"):
        Path(folder).mkdir()
        for path in Path("masks").iterdir():
            Image.open(path).save(Path(folder, name.format(path.stem)))
    assert miou("perfect", "gif", "--dataset", "d") == 100
    assert "no prediction" in refusal(capsys, "score", "perfect", "other", "--dataset", "d")


def test_score_asks_when_labels_fit_both_forms(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    truth = write_source(FORMS["grey png"], np.random.default_rng(0), "")["1"]
    output_of("prepare", "images", "masks", "--out", "d", "--classes", "classes.csv")
    assert not np.array_equal(truth, Image.open("masks/1.png"))
    assert miou("perfect", "perfect", "--dataset", "d", "--label-form", "prepared") == 100
    for folder in "masks", "perfect":  # an image that the data set does not know
        Path("new", folder).mkdir(parents=True)
        Path(folder, "1.png").rename(f"new/{folder}/x.png")
    words = ("new/perfect", "new/masks", "--dataset", "d")
    assert "--label-form" in refusal(capsys, "score", *words)
    assert miou(*words, "--label-form", "source") == 100
    assert miou(*words, "--label-form", "prepared") < 100
