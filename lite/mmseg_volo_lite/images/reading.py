"""From stored pixels to the values that a model takes, in training and prediction alike."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.decoding import Decoded, check_size, upright

GAP = 1e30  # float rasters mark missing data with NaN, or with values beyond this
_BRIGHTER, _FAINTER = 4, 100  # beyond these factors, an image is on another scale than the data set


@dataclass(frozen=True)
class ImageFormat:
    """What a model's images are. It sees `(value - mean) / std`, in the files' band order."""

    bands: int = 3
    dtype: str = "uint8"
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.12, 57.375)
    # The least and the greatest of the images' largest magnitudes, if `prepare` measured them.
    peaks: tuple[float, ...] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Self:
        if not stored:
            return cls()
        mean, std = tuple(stored["mean"]), tuple(stored["std"])
        peaks = (min(stored["peaks"]), max(stored["peaks"])) if stored.get("peaks") else None
        return cls(stored["bands"], stored["dtype"], mean, std, peaks)

    def to_meta(self) -> dict[str, Any]:
        """What `of` takes."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def is_photo(self) -> bool:
        return (self.bands, self.dtype) == (3, "uint8")

    def __str__(self) -> str:
        return describe_pixels(self.bands, self.dtype)


def describe_pixels(bands: int, dtype: object) -> str:
    return f"{bands} band{'s' * (bands != 1)} of {dtype}"


def _stretched(pixels: np.ndarray, white: int, dtype: str) -> np.ndarray:
    return np.rint(pixels * np.float32(np.iinfo(dtype).max / white)).astype(dtype)


def colour_bands(decoded: Decoded, *, keep_alpha: bool = False) -> np.ndarray:
    """(H, W, bands), upright, with palettes looked up and fewer than 8 bits stretched to 8.

    All floats count as float32.
    """
    pixels, white = decoded.pixels, decoded.white
    if decoded.palette is not None:
        pixels, white = decoded.palette[:, :3][pixels[..., 0]], None
    elif decoded.alpha and not keep_alpha:
        pixels = pixels[..., :-1]
    if pixels.dtype == bool:
        pixels, white = pixels * np.uint8(255), 255
    if white and decoded.inverted:
        pixels = white - pixels
    if white and white < 255:
        pixels = _stretched(pixels, white, "uint8")
    dtype = np.float32 if pixels.dtype.kind == "f" else pixels.dtype.newbyteorder("=")
    return upright(pixels.astype(dtype, copy=False), decoded.orientation)


def gaps_in(pixels: np.ndarray, decoded: Decoded) -> np.ndarray | None:
    """Where the result of `colour_bands` has no data: (H, W, bands or 1), or None for nowhere."""
    no_data = decoded.no_data
    if pixels.dtype != np.uint8:
        marked = pixels == np.float32(np.clip(no_data, -GAP, GAP))
        return marked | ~(np.abs(pixels) < GAP) if pixels.dtype.kind == "f" else marked
    if not 0 <= no_data <= 255:
        return None
    if decoded.palette is not None or decoded.white:  # it is the stored number that is marked
        return upright(decoded.pixels[..., :1] == no_data, decoded.orientation)
    # In 8 bits, one band of a real colour is often 0 or 255.
    return (pixels == no_data).all(2, keepdims=True)


def _check_scale(pixels: np.ndarray, gaps: np.ndarray, wanted: ImageFormat, name: object) -> None:
    """Refuse values in another unit, such as 16 bits for 12, or 0 to 1 for 0 to 255."""
    if not wanted.peaks:
        return
    faintest, brightest = wanted.peaks
    is_float = wanted.dtype == "float32"
    ceiling = _BRIGHTER * brightest
    if not is_float and brightest > 255:
        ceiling = max(ceiling, 4095)  # a 12-bit camera may so far have seen dim scenes only
    step = max(min(pixels.shape[:2]) // 64, 1)
    sample = np.abs(pixels[::step, ::step][~gaps[::step, ::step]])
    if not sample.size or sample.min() == sample.max():
        return  # empty
    too_bright = (sample > ceiling).mean() > 0.02  # more than glints and hot pixels
    # Whole numbers that are small may just be a dark scene.
    too_faint = is_float and sample.max() < faintest / _FAINTER
    if too_bright or too_faint:
        peak = np.abs(pixels[~gaps]).max()
        if too_bright or peak < faintest / _FAINTER:
            raise UserError(
                f"{name} has values up to {peak:g}, but the data set's images reach "
                f"{brightest:g}. Convert it to their scale, or train on images like it."
            )


def _as_viewed(decoded: Decoded, wanted: ImageFormat) -> Decoded:
    """Deep JPEG 2000, AVIF and Netpbm, scaled by their header, for data of unmeasured range."""
    if wanted.peaks or decoded.inverted or not decoded.white or decoded.white < 256:
        return decoded
    if wanted.dtype == "uint8" or (wanted.dtype, decoded.pixels.shape[2]) == ("uint16", 1):
        return replace(decoded, pixels=_stretched(decoded.pixels, decoded.white, wanted.dtype))
    return decoded


def conform(
    decoded: Decoded, wanted: ImageFormat, name: object, hidden: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """(H, W, bands) uint8 or float32, in the file's band order with gaps filled; and `gaps_in`.

    Args:
        hidden: (H, W), true for further gaps, which an alpha band or a mask marks.
    """
    decoded = _as_viewed(decoded, wanted)
    # TIFF writers call any fourth band alpha, near-infrared included.
    pixels = colour_bands(decoded, keep_alpha=decoded.pixels.shape[2] == wanted.bands)
    found = (pixels.shape[2], pixels.dtype.name)
    if found == (1, wanted.dtype) and wanted.bands == 3:
        pixels = pixels.repeat(3, 2)
    elif found != (wanted.bands, wanted.dtype):
        raise UserError(
            f"{name} has {describe_pixels(*found)}, but the model takes {wanted}. Convert it, or "
            "train on images like it: `mmseg-volo prepare` works out their scaling."
        )
    gaps = gaps_in(pixels, decoded)
    if hidden is not None:
        gaps = hidden[..., None] if gaps is None else gaps | hidden[..., None]
    if gaps is not None and wanted.dtype == "uint8":
        pixels = np.where(gaps, np.rint(wanted.mean).astype(np.uint8), pixels)
    elif gaps is not None:
        pixels = pixels.astype(np.float32)
        _check_scale(pixels, gaps, wanted, name)
        np.copyto(pixels, np.array(wanted.mean, np.float32), where=gaps)
    return np.ascontiguousarray(pixels), gaps


def conform_array(array: np.ndarray, wanted: ImageFormat) -> tuple[np.ndarray, np.ndarray | None]:
    """`conform`, for an array that stands for a file's content: (H, W) or (H, W, bands), RGB."""
    name = f"The array of shape {array.shape}"
    if array.ndim not in (2, 3):
        raise UserError(f"{name} is no image. Give (height, width) or (height, width, bands).")
    pixels = np.atleast_3d(array)
    check_size(name, *pixels.shape)
    return conform(Decoded(pixels, alpha=pixels.shape[2] in (2, 4)), wanted, name)


def viewable(pixels: np.ndarray, image_format: ImageFormat) -> np.ndarray:
    """The pixels of `conform`, as 8-bit RGB for people to look at."""
    if image_format.is_photo:
        return pixels.astype(np.uint8)
    shown = [0, 1, 2] if image_format.bands >= 3 else [0, 0, 0]
    mean, std = image_format.mean, image_format.std
    bands = [((pixels[..., i] - np.float32(mean[i])) * (58 / std[i]) + 120) for i in shown]
    return np.dstack([band.clip(0, 255).astype(np.uint8) for band in bands])
