import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mmseg_volo import UserError
from mmseg_volo_lite.images.decoding import decode
from mmseg_volo_lite.images.pictures import read_image
from mmseg_volo_lite.images.reading import ImageFormat
from mmseg_volo_lite.parallel import each
from mmseg_volo_lite.prepare.image_survey import ImageSurvey, facts_of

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


def surveyed(*paths):
    survey = ImageSurvey()
    for path in paths:
        survey.add(path, facts_of(decode(path)))
    return ImageFormat.of(survey.format().to_meta())


def netpbm(pixels):
    kind = b"P6" if pixels.ndim == 3 else b"P5"
    return kind + b" 40 24 4095\n" + pixels.astype(">u2").tobytes()


DEEP = {
    "jp2": lambda x: imagecodecs.jpeg2k_encode(x, level=0, codecformat="jp2", bitspersample=12),
    "j2k": lambda x: imagecodecs.jpeg2k_encode(x, level=0, codecformat="j2k", bitspersample=12),
    "avif": lambda x: imagecodecs.avif_encode(x, level=100, bitspersample=12),
    "pnm": netpbm,
}


@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("suffix", DEEP)
def test_12_bits_are_kept_in_every_format(suffix, grey, tmp_path):
    deep = (RGB[..., 0] if grey else RGB).astype(np.uint16) * 16
    (path := tmp_path / f"a.{suffix}").write_bytes(DEEP[suffix](deep))
    assert np.array_equal(read_image(path, surveyed(path))[..., ::-1].squeeze(), deep)
    # Data of unmeasured range reads them as a viewer does.
    viewed = Image.open(path)
    wanted = scaled(1, "uint16") if viewed.mode.startswith("I") else PHOTO
    viewed = np.asarray(viewed if viewed.mode.startswith("I") else viewed.convert("RGB"), float)
    error = read_image(path, wanted)[..., ::-1].squeeze() - viewed
    assert np.abs(error).max() <= viewed.max() / 200


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_few_bits_read_as_a_viewer_shows_them(bits, photometric, tmp_path):
    path, pixels = tmp_path / "a.tif", RGB[..., 0] >> (8 - bits)
    tifffile.imwrite(path, pixels, bitspersample=bits, photometric=photometric)
    assert np.array_equal(read_image(path, PHOTO), Image.open(path).convert("RGB"))


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tif"])
def test_further_frames_are_not_dropped(suffix, tmp_path):
    first, second = Image.fromarray(RGB), Image.fromarray(~RGB)
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(UserError, match="one image per file"):
        read_image(path, PHOTO)


@pytest.mark.parametrize("preview_first", [False, True])
def test_previews_and_overviews_are_no_pages(preview_first, tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        if preview_first:
            file.write(RGB[::3, ::3], subfiletype=1, metadata=None)
        file.write(RGB, metadata=None)
        file.write(RGB[::2, ::2], subfiletype=1, metadata=None)
        file.write(RGB[..., 0] > 9, subfiletype=4, photometric="mask", metadata=None)
    assert np.array_equal(read_image(path, PHOTO)[..., ::-1], RGB)


def test_half_a_jpeg_in_a_tiff_is_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.tile(RGB, (4, 4, 1)), compression="jpeg")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UserError, match="cut short"):
        read_image(path, PHOTO)


def test_an_8_bit_gap_is_one_in_all_bands(tmp_path):
    pixels = np.array([[[0, 0, 0], [0, 9, 9]]], np.uint8)
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, "0")])
    assert read_image(path, PHOTO)[..., ::-1].tolist() == [[[124, 116, 104], [0, 9, 9]]]


@pytest.mark.parametrize(
    ("dtype", "top", "ordinary", "foreign"),
    [("uint16", 4000, [0, 0.01, 1, 3], [16]), ("float32", 255, [0, 0.05, 1, 3], [1 / 255, 40])],
)
def test_images_on_another_scale_are_refused(dtype, top, ordinary, foreign, tmp_path):
    scene = RGB[..., 0] / 255 * top
    tifffile.imwrite(path := tmp_path / "a.tif", scene.astype(dtype))
    wanted = surveyed(path)
    glint = scene.copy()
    glint[0, 0] = 65535
    for image in glint, np.full_like(scene, 65535), *(scene * factor for factor in ordinary):
        assert np.array_equal(read_image(image.astype(dtype), wanted)[..., 0], image.astype(dtype))
    for factor in foreign:
        with pytest.raises(UserError, match="their scale"):
            read_image((scene * factor).astype(dtype), wanted)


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
