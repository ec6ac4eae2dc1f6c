"""The one way in which training, `test` and `predict` read an image."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from mmseg_volo.data.decoding import Decoded, check_size, decode, upright
from mmseg_volo.errors import UserError

GAP = 1e30  # float rasters mark missing data with NaN, or with values beyond this


@dataclass(frozen=True)
class ImageFormat:
    """What a model's images are. It sees `(value - mean) / std`, in the files' band order."""

    bands: int = 3
    dtype: str = "uint8"
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.12, 57.375)

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> Self:
        if not stored:
            return cls()
        return cls(stored["bands"], stored["dtype"], tuple(stored["mean"]), tuple(stored["std"]))

    @property
    def is_photo(self) -> bool:
        return (self.bands, self.dtype) == (3, "uint8")

    def __str__(self) -> str:
        return describe_pixels(self.bands, self.dtype)


def describe_pixels(bands: int, dtype: object) -> str:
    return f"{bands} band{'s' * (bands != 1)} of {dtype}"


def colour_bands(decoded: Decoded, *, keep_alpha: bool = False) -> np.ndarray:
    """(H, W, bands), upright, with palettes looked up. All floats count as float32."""
    pixels = decoded.pixels
    if decoded.palette is not None:
        pixels = decoded.palette[:, :3][pixels[..., 0]]
    elif decoded.alpha and not keep_alpha:
        pixels = pixels[..., :-1]
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    dtype = np.float32 if pixels.dtype.kind == "f" else pixels.dtype.newbyteorder("=")
    return upright(pixels.astype(dtype, copy=False), decoded.orientation)


def has_data(pixels: np.ndarray, no_data: float) -> np.ndarray:
    """For float pixels."""
    return (np.abs(pixels) < GAP) & (pixels != np.float32(np.clip(no_data, -GAP, GAP)))


def _conform(decoded: Decoded, wanted: ImageFormat, name: object) -> np.ndarray:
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
    if wanted.dtype != "uint8":
        pixels = pixels.astype(np.float32)
        np.copyto(
            pixels, np.array(wanted.mean, np.float32), where=~has_data(pixels, decoded.no_data)
        )
    pixels = np.ascontiguousarray(pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if wanted.bands == 3 else pixels


def read_image(source: Path | np.ndarray, wanted: ImageFormat) -> np.ndarray:
    """(H, W, bands), uint8 or float32. Three bands come reversed (BGR), as stock pipelines expect.

    An array stands for a file's content: (H, W) or (H, W, bands), RGB.
    """
    if not isinstance(source, np.ndarray):
        return _conform(decode(source), wanted, source)
    name = f"The array of shape {source.shape}"
    if source.ndim not in (2, 3):
        raise UserError(f"{name} is no image. Give (height, width) or (height, width, bands).")
    pixels = np.atleast_3d(source)
    check_size(name, *pixels.shape)
    return _conform(Decoded(pixels, alpha=pixels.shape[2] in (2, 4)), wanted, name)


def viewable(image: np.ndarray, image_format: ImageFormat) -> np.ndarray:
    """What `read_image` gave, as 8-bit RGB for people to look at."""
    if image_format.is_photo:
        return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    image = np.atleast_3d(image)[..., ::-1] if image_format.bands == 3 else np.atleast_3d(image)
    shown = [0, 1, 2] if image_format.bands >= 3 else [0, 0, 0]
    mean, std = image_format.mean, image_format.std
    bands = [((image[..., i] - np.float32(mean[i])) * (58 / std[i]) + 120) for i in shown]
    return np.dstack([band.clip(0, 255).astype(np.uint8) for band in bands])
