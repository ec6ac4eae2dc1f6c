"""From a file to its pixels as stored: any depth, any number of bands."""

import io
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import kornia_rs
import numpy as np
import tifffile
from PIL import Image
from PIL.ImageFile import ImageFile

from mmseg_volo_lite.errors import UserError

MAX_PIXELS = 2**28  # 16,384 x 16,384
MAX_VALUES = 2**30
MAX_BANDS = 256
_ORIENTATION, _GDAL_TAGS, _NO_DATA = 0x0112, 42112, 42113
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_2000_STREAM = b"\xff\x4f\xff\x51"
_JPEG_2000_STARTS = (b"\0\0\0\x0cjP  ", _JPEG_2000_STREAM)


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # (H, W, bands), not yet turned upright
    palette: np.ndarray | None = None  # (entries, 3 or 4), if the pixels are indices into it
    alpha: bool = False  # whether the file calls its last band transparency
    lossy: bool = False
    orientation: int = 1  # EXIF's
    alpha_may_be_data: bool = False  # writers of rasters call any fourth band alpha
    no_data: float = -9999  # GeoTIFF's mark for gaps; this one is customary even without the tag
    white: int | None = None  # the top of the file's own scale, such as 3 for two bits
    inverted: bool = False  # viewers show zero as white
    from_array: bool = False  # a program saved an array, and gave no thought to how it looks
    pages: int = 1  # that the bands came from
    palette_entries: int = 0  # how many of `palette` the file lists; the rest is padding
    class_values: tuple[int, ...] = ()  # in a GeoTIFF that `predict` wrote, of each class in turn


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn an array as its EXIF orientation tells viewers to."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::rows, ::columns]


def check_size(name: object, height: int, width: int, bands: int = 1) -> None:
    if not 0 < height * width <= MAX_PIXELS or height * width * bands > MAX_VALUES:
        raise UserError(
            f"{name} is {width}x{height} pixels in {bands} bands. The limit is {MAX_PIXELS:,} "
            f"pixels and {MAX_VALUES:,} values, and none may be empty. Cut it into tiles; "
            "`prepare` and `predict` also take it as a plain TIFF."
        )
    if bands > MAX_BANDS:
        raise UserError(f"{name} has {bands} bands, but the limit is {MAX_BANDS}.")


def _opened_in_memory(path: Path) -> ImageFile:
    """`Image.open` without Pillow's own size limit, which is global and lower than ours."""
    file = io.BytesIO(path.read_bytes())
    prefix = file.read(16)
    for load_plugins in Image.preinit, Image.init:
        load_plugins()
        for name in "PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF":
            reader, accepts = Image.OPEN.get(name, (None, None))
            if reader and accepts and accepts(prefix) is True:
                file.seek(0)
                return reader(file, "")
    return Image.open(file, formats=["TGA"])  # which has no signature


def _png_pixels(content: bytes, image: Image.Image) -> np.ndarray:
    """Decoding is most of a training sample's time, so each kind goes to the fastest library."""
    plain = (
        content[24] == 8
        and image.mode in ("L", "RGB")
        and not image.info.keys() & {"interlace", "transparency"}
    )
    # Kornia is twice as fast as libpng but holds the GIL, which would stall a pool of threads.
    if plain and threading.current_thread() is threading.main_thread():
        with suppress(Exception):  # the others say whether a file is damaged
            mode = "rgb" if image.mode == "RGB" else "mono"
            return kornia_rs.io.decode_image_png_u8(content, (image.height, image.width), mode)
    # Pillow would cut 16-bit colour to 8.
    return np.asarray(image) if image.mode == "L" else imagecodecs.png_decode(content)


def _jpeg_pixels(content: bytes, image: Image.Image) -> np.ndarray:
    """OpenCV spares two copies, but only Pillow objects to a file that is cut short."""
    if content.endswith(b"\xff\xd9"):
        how = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
        if (pixels := cv2.imdecode(np.frombuffer(content, np.uint8), how)) is not None:
            return pixels
    return np.asarray(image)


def _netpbm_pixels(content: bytes, image: ImageFile) -> tuple[np.ndarray, int]:
    """The numbers as written, which Pillow would rescale, and the header's largest value."""
    codec, _, start, arguments = image.tile[0]
    assert isinstance(arguments, tuple)
    white, shape = arguments[-1], (image.height, image.width, len(image.getbands()))
    dtype = np.dtype("u1" if white < 256 else ">u2")
    if codec == "ppm_plain":
        return np.array(content[start:].split(), dtype).reshape(shape), white
    return np.frombuffer(content, dtype, np.prod(shape), start).reshape(shape), white


def _avif_bits(content: bytes) -> int:
    flags = content[content.index(b"av1C") + 6]
    return 12 if flags & 0x20 else 10 if flags & 0x40 else 8


def _with_pillow(path: Path) -> Decoded:
    image = _opened_in_memory(path)
    check_size(path, image.height, image.width, len(image.getbands()))
    content = image.fp.getvalue()  # type: ignore[union-attr]
    # A phone's JPEG (MPO) carries previews and depth maps, and TIFF pages have been checked.
    if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
        raise UserError(f"{path} is an animation or a stack of frames. Save one image per file.")
    # Pillow would decode a whole PNG to look for a tag that is nearly never there.
    tagged = image.format != "PNG" or b"eXIf" in content or "Raw profile type exif" in image.info
    orientation = image.getexif().get(_ORIENTATION, 1) if tagged else 1
    lossy = image.format in ("JPEG", "MPO", "AVIF") or (
        image.format == "WEBP" and b"VP8L" not in content
    )
    palette, entries, white = None, 0, None
    if image.format == "PNG" and image.mode in ("L", "RGB", "RGBA"):
        pixels = _png_pixels(content, image)
        if (bits := content[24]) < 8:
            white = 2**bits - 1
            pixels = pixels // (255 // white)  # Pillow has stretched them
    elif image.format == "JPEG" and image.mode == "RGB":
        pixels = _jpeg_pixels(content, image)
    elif image.format == "PPM" and image.mode != "1" and image.tile[0][0] != "raw":
        pixels, white = _netpbm_pixels(content, image)
    elif image.format == "AVIF" and (bits := _avif_bits(content)) > 8:
        pixels, white = imagecodecs.avif_decode(content), 2**bits - 1
    elif image.mode == "P":
        pixels = np.asarray(image)
        image.apply_transparency()
        colours = np.reshape(image.getpalette("RGBA") or [], (-1, 4))
        entries = len(colours)
        palette = np.pad(colours, ((0, 256 - entries), (0, 0))).astype(np.uint8)
    elif image.mode in ("1", "L", "LA", "RGB", "RGBA", "I", "F") or image.mode.startswith("I;16"):
        pixels = np.asarray(image)
        if image.format == "PPM" and image.mode == "I":
            pixels = pixels.astype(np.uint16)
    else:
        pixels = np.asarray(image.convert("RGB"))
    if image.format == "TIFF":
        orientation = 1  # Pillow has applied it
    pixels = np.atleast_3d(pixels)
    alpha = pixels.shape[2] in (2, 4)
    return Decoded(pixels, palette, alpha, lossy, orientation, white=white, palette_entries=entries)


def _jpeg_2000(path: Path) -> Decoded:
    """Pillow would cut deep colour to 8 bits, shift deep grey, and refuse a fifth band."""
    content = path.read_bytes()
    stream = content.index(_JPEG_2000_STREAM, max(content.find(b"jp2c"), 0))
    right, bottom, left, top, bands, depth = struct.unpack_from(">4I16xHB", content, stream + 8)
    check_size(path, bottom - top, right - left, bands)
    pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(content, planar=False))
    coding_style = content.index(b"\xff\x52", stream + 42 + 3 * bands)
    return Decoded(
        pixels,
        alpha=pixels.shape[2] in (2, 4),
        alpha_may_be_data=True,
        lossy=content[coding_style + 13] == 0,  # the irreversible wavelet
        white=2 ** (depth + 1) - 1 if pixels.dtype.kind == "u" else None,
    )


def _only_image(file: tifffile.TiffFile, path: Path) -> tifffile.TiffPageSeries:
    """The image in a TIFF, beside which there may be previews, overviews and masks of gaps."""
    whole = [s for s in file.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    first, *others = whole or file.series[:1]
    height, width = first.keyframe.imagelength, first.keyframe.imagewidth
    for page in (other.keyframe for other in others):
        is_preview = 2 * page.imagelength <= height + 1 and 2 * page.imagewidth <= width + 1
        if not is_preview and not file.is_svs:  # a slide comes with photos of its label
            raise UserError(f"{path} has several pages of images. Save one image per file.")
    for part in filter(None, first.pages):
        ends = np.add(part.dataoffsets, part.databytecounts)
        if ends.max(initial=0) > file.filehandle.size:
            raise ValueError("it is cut short")  # JPEG's decoder would make up the rest
    return first


def _class_values(page: tifffile.TiffPage) -> tuple[int, ...]:
    listed = re.search(r'name="CLASS_VALUES">\[([-\d, ]+)\]', page.tags.valueof(_GDAL_TAGS, ""))
    return tuple(map(int, listed[1].split(","))) if listed else ()


def _with_tifffile(path: Path, with_pixels: bool = True) -> Any:
    """Without pixels, None for a layout that cannot be read in strips."""
    with tifffile.TiffFile(path) as file:
        series = _only_image(file, path)
        page = series.keyframe
        kind, lossy = page.photometric, page.compression in (6, 7, 33007, 34892)
        is_usual = kind in (0, 1, 2, 3) or (kind == 6 and lossy)
        is_plain = is_usual and len(series.pages) == 1 and not page.index and page.bitspersample > 1
        if not with_pixels and not (is_plain and page.tags.valueof(_ORIENTATION, 1) == 1):
            return None
        if not is_usual:  # CMYK, Lab and the like
            if page.bitspersample > 8 or len(series.pages) > 1 or page.index:
                raise UserError(f"{path} has deep or paged CMYK, Lab or the like. Save it as RGB.")
            return _with_pillow(path)
        shape = [*series.shape, 1][: max(series.ndim, 3)]
        if len(shape) > 3 or set(series.axes) & set("ZT"):
            raise UserError(f"{path} is a stack of shape {series.shape}. Save one image per file.")
        planar = series.axes[0] == "S" or (series.axes[-1] != "S" and shape[0] < shape[2])
        if with_pixels:
            check_size(path, *(shape[1:] + shape[:1] if planar else shape))
            pixels = np.atleast_3d(series.asarray(maxworkers=1))
            pixels = np.moveaxis(pixels, 0, 2) if planar else pixels
        else:
            pixels = np.empty((0, 0, page.samplesperpixel), page.dtype)
        if pixels.dtype.kind == "c":
            raise UserError(f"{path} holds complex numbers. Save their magnitude, or two bands.")
        palette = None
        if kind == 3 and page.colormap is not None:
            if pixels.shape[2] > 1 and not page.extrasamples:
                raise UserError(f"{path} has several pages of images. Save one image per file.")
            palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
            pixels = pixels[..., :1].astype(np.uint16)
        inverted = kind == 0 and pixels.dtype.kind in "bu"
        has_scale = inverted or (pixels.dtype == np.uint8 and page.bitspersample in range(2, 8))
        return Decoded(
            pixels,
            palette,
            alpha=pixels.shape[2] in (2, 4) and bool(set(page.extrasamples) & {1, 2}),
            lossy=lossy,
            orientation=int(page.tags.valueof(_ORIENTATION, 1)),
            alpha_may_be_data=True,
            no_data=float(page.tags.valueof(_NO_DATA) or Decoded.no_data),
            white=2**page.bitspersample - 1 if has_scale else None,
            inverted=inverted,
            from_array=file.is_shaped or page.software.startswith("tifffile"),
            pages=pixels.shape[2] // page.samplesperpixel or 1,
            palette_entries=0 if palette is None else len(palette),
            class_values=_class_values(page),
        )


def _array(path: Path) -> Decoded:
    """NumPy's .npy, which serves for masks. Mapping it reads the header alone, and runs no code."""
    array = np.load(path, mmap_mode="r").squeeze()
    if array.ndim != 2 or array.dtype.kind not in "biuf":
        raise UserError(
            f"{path} holds {array.dtype} of shape {array.shape}. "
            "Save (height, width) class numbers."
        )
    check_size(path, *array.shape)
    return Decoded(np.array(array)[..., None], from_array=True)


def is_tiff(start: bytes) -> bool:
    """From a file's first eight bytes."""
    return start.startswith(_TIFF_STARTS)


def is_jpeg_2000(start: bytes) -> bool:
    """From a file's first eight bytes."""
    return start.startswith(_JPEG_2000_STARTS)


def decode(path: Path) -> Decoded:
    """The one image in a file, with its numbers as stored, or a `UserError` that names the file."""
    with _naming_read_errors(path):
        with path.open("rb") as file:
            start = file.read(8)
        if is_tiff(start):
            return _with_tifffile(path)
        if start.startswith(b"\x93NUMPY"):
            return _array(path)
        return _jpeg_2000(path) if is_jpeg_2000(start) else _with_pillow(path)


def tiff_header(path: Path) -> Decoded | None:
    """What `decode` would give, but with no pixels. None if the file cannot be read in strips."""
    with _naming_read_errors(path):
        return _with_tifffile(path, with_pixels=False)


@contextmanager
def _naming_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Image.UnidentifiedImageError as error:
        raise UserError(
            f"{path} is not an image of a known kind. Save it as PNG, JPEG or TIFF."
        ) from error
    except Exception as error:  # decoders raise all sorts on damaged files
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read ({reason}). Replace or remove it.") from error
