import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mmseg_volo import UserError
from mmseg_volo.data.decoding import decode
from mmseg_volo.data.images import ImageFormat, read_image
from mmseg_volo.parallel import each

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
PHOTO = ImageFormat()


def scaled(bands, dtype):
    return ImageFormat(bands, dtype, (7.0,) * bands, (1.0,) * bands)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, suffix, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(RGB).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with path.open("rb") as file:
        want = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert np.array_equal(read_image(path, PHOTO)[..., ::-1], want)


@pytest.mark.parametrize(
    "name",
    [
        "L.png",
        "LA.png",
        "RGBA.png",
        "P.png",
        "1.png",
        "CMYK.jpg",
        "CMYK.tif",
        "RGBA.tif",
        "P.tif",
        "1.tif",
        "P.gif",
        "RGB.bmp",
    ],
)
def test_every_8_bit_mode_reads_as_a_viewer_shows_it(name, tmp_path):
    Image.fromarray(RGB).convert(name.split(".")[0]).save(path := tmp_path / name)
    assert np.array_equal(read_image(path, PHOTO)[..., ::-1], Image.open(path).convert("RGB"))


def test_16_bit_colour_keeps_its_depth_and_is_refused_by_an_8_bit_model(tmp_path):
    cv2.imwrite(str(path := tmp_path / "deep.png"), deep := RGB.astype(np.uint16) * 16)
    assert np.array_equal(read_image(path, scaled(3, "uint16")), deep)
    with pytest.raises(UserError, match=r"deep\.png has 3 bands of uint16"):
        read_image(path, PHOTO)


@pytest.mark.parametrize("layout", ["contig", "separate", "pages", "unsaid"])
def test_five_bands_in_any_tiff_layout(layout, tmp_path):
    bands = np.random.default_rng(0).integers(0, 4096, (24, 40, 5), np.uint16)
    stored = bands if layout in ("contig", "unsaid") else np.moveaxis(bands, 2, 0)
    options = (
        dict(photometric="minisblack", planarconfig=layout)
        if layout in ("contig", "separate")
        else {}
    )
    tifffile.imwrite(path := tmp_path / "a.tif", stored, compression="lzw", **options)
    assert np.array_equal(read_image(path, scaled(5, "uint16")), bands)


def test_gaps_in_float_rasters_take_the_mean():
    image = np.array([[1, np.nan, -3.4e38]])
    assert read_image(image, scaled(1, "float32")).ravel().tolist() == [1, 7, 7]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_file_cut_short_is_named(suffix, tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(UserError, match=f"cut.{suffix} cannot be read"):
        read_image(path, PHOTO)


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "huge.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UserError, match="20000x20000"):
        read_image(path, PHOTO)


@given(st.integers(0, 2**31), st.sampled_from([1, 3]), st.sampled_from([0, 12, 30]))
def test_a_png_reads_alike_in_a_loader_and_in_a_pool_of_threads(tmp_path_factory, seed, bands, cut):
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 256, (*random.integers(2, 40, 2), bands), np.uint8)
    Image.fromarray(pixels.squeeze()).save(path := tmp_path_factory.mktemp("png") / "a.png")
    path.write_bytes(path.read_bytes()[: -cut or None])
    (pooled,) = each(decode, [path], "reading")
    if isinstance(pooled, UserError):
        assert cut
        with pytest.raises(UserError, match="cannot be read"):
            decode(path)
    else:
        assert np.array_equal(pooled.pixels, pixels) and np.array_equal(decode(path).pixels, pixels)
