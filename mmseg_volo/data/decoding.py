"""From a file to its pixels as stored: any depth, any number of bands."""

import io
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import imagecodecs
import kornia_rs
import numpy as np
import tifffile
from PIL import Image

from mmseg_volo.errors import UserError

MAX_PIXELS = 2**28  # 16,384 x 16,384
MAX_BANDS = 256
_ORIENTATION, _NO_DATA = 0x0112, 42113

for _name in "imagecodecs", "tifffile":  # they warn about colour profiles and private tags
    logging.getLogger(_name).setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Decoded:
    pixels: np.ndarray  # (H, W, bands), not yet turned upright
    palette: np.ndarray | None = None  # (entries, 3 or 4), if the pixels are indices into it
    alpha: bool = False  # whether the file calls its last band transparency
    lossy: bool = False
    orientation: int = 1  # EXIF's
    tiff: bool = False
    no_data: float = -9999  # GeoTIFF's mark for gaps; this one is customary even without the tag


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn an array as its EXIF orientation tells viewers to."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::rows, ::columns]


def check_size(name: object, height: int, width: int, bands: int = 1) -> None:
    if not 0 < height * width <= MAX_PIXELS or height * width * bands > 4 * MAX_PIXELS:
        raise UserError(
            f"{name} is {width}x{height} pixels in {bands} bands. The limit is {MAX_PIXELS:,} "
            f"pixels and {4 * MAX_PIXELS:,} values, and none may be empty: cut it into tiles."
        )
    if bands > MAX_BANDS:
        raise UserError(f"{name} has {bands} bands, but the limit is {MAX_BANDS}.")


def _open_header(path: Path) -> Image.Image:
    """`Image.open` without Pillow's own size limit, which is global and lower than ours."""
    file = io.BytesIO(path.read_bytes())
    prefix = file.read(16)
    for load_plugins in Image.preinit, Image.init:
        load_plugins()
        for name in "PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF":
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


def _with_pillow(path: Path) -> Decoded:
    image = _open_header(path)
    check_size(path, image.height, image.width, len(image.getbands()))
    content = image.fp.getvalue()  # type: ignore[attr-defined]
    # Pillow would decode a whole PNG to look for a tag that is nearly never there.
    tagged = image.format != "PNG" or b"eXIf" in content or "Raw profile type exif" in image.info
    orientation = image.getexif().get(_ORIENTATION, 1) if tagged else 1
    lossy = image.format in ("JPEG", "MPO", "AVIF") or (
        image.format == "WEBP" and b"VP8L" not in content
    )
    palette = None
    if image.format == "PNG" and image.mode in ("L", "RGB", "RGBA"):
        pixels = _png_pixels(content, image)
    elif image.format == "JPEG" and image.mode == "RGB":
        pixels = _jpeg_pixels(content, image)
    elif image.mode == "P":
        pixels = np.asarray(image)
        image.apply_transparency()
        colours = np.reshape(image.getpalette("RGBA") or [], (-1, 4))
        palette = np.pad(colours, ((0, 256 - len(colours)), (0, 0))).astype(np.uint8)
    elif image.mode in ("1", "L", "LA", "RGB", "RGBA", "I", "F") or image.mode.startswith("I;16"):
        pixels = np.asarray(image)
        if image.format == "PPM" and image.mode == "I":
            pixels = pixels.astype(np.uint16)
    else:
        pixels = np.asarray(image.convert("RGB"))
    if image.format == "TIFF":
        orientation = 1  # Pillow has applied it
    pixels = np.atleast_3d(pixels)
    return Decoded(pixels, palette, pixels.shape[2] in (2, 4), lossy, orientation)


def _with_tifffile(path: Path) -> Decoded:
    with tifffile.TiffFile(path) as file:
        series, page = file.series[0], file.pages.first
        kind, lossy = page.photometric, page.compression in (6, 7, 33007, 34892)
        if kind not in (0, 1, 2, 3) and not (kind == 6 and lossy):  # CMYK, Lab and the like
            return _with_pillow(path)
        shape = [*series.shape, 1][: max(series.ndim, 3)]
        if len(shape) > 3 or set(series.axes) & set("ZT"):
            raise UserError(f"{path} is a stack of shape {series.shape}. Save one image per file.")
        planar = series.axes[0] == "S" or (series.axes[-1] != "S" and shape[0] < shape[2])
        check_size(path, *(shape[1:] + shape[:1] if planar else shape))
        pixels = np.atleast_3d(series.asarray(maxworkers=1))
        pixels = np.moveaxis(pixels, 0, 2) if planar else pixels
        if kind == 0 and pixels.dtype.kind in "bu":  # white is zero
            pixels = ~pixels if pixels.dtype == bool else (2**page.bitspersample - 1) - pixels
        palette = None
        if kind == 3 and page.colormap is not None:
            palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
            pixels = pixels[..., :1].astype(np.uint16)
        alpha = pixels.shape[2] in (2, 4) and bool(set(page.extrasamples) & {1, 2})
        orientation, no_data = int(page.tags.valueof(_ORIENTATION, 1)), page.tags.valueof(_NO_DATA)
        return Decoded(
            pixels, palette, alpha, lossy, orientation, True, float(no_data or Decoded.no_data)
        )


def decode(path: Path) -> Decoded:
    try:
        with path.open("rb") as file:
            tiff = file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
        return _with_tifffile(path) if tiff else _with_pillow(path)
    except (UserError, MemoryError):
        raise
    except Image.UnidentifiedImageError as error:
        raise UserError(
            f"{path} is not an image of a known kind. Save it as PNG, JPEG or TIFF."
        ) from error
    except Exception as error:  # decoders raise all sorts on damaged files
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read ({reason}). Replace or remove it.") from error
