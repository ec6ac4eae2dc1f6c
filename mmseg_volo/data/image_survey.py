"""Working out the one `ImageFormat` of a set of images, and its scaling."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmseg_volo.data.decoding import Decoded
from mmseg_volo.data.images import ImageFormat, colour_bands, describe_pixels, has_data
from mmseg_volo.errors import UserError

_SAMPLE = 2**15  # pixels per image that the statistics look at


@dataclass(frozen=True)
class ImageFacts:
    bands: int
    dtype: str
    last_is_alpha: bool  # so flagged, and it looks like it
    moments: np.ndarray  # (3, bands): count, sum and sum of squares


def _is_photo(bands: int, dtype: str) -> bool:
    return dtype == "uint8" and bands in (1, 3)


def facts_of(decoded: Decoded) -> ImageFacts:
    pixels = colour_bands(decoded, keep_alpha=decoded.tiff)
    bands, dtype = pixels.shape[2], pixels.dtype.name
    if _is_photo(bands, dtype):
        return ImageFacts(bands, dtype, False, np.zeros((3, bands)))
    step = max(int((pixels.shape[0] * pixels.shape[1] / _SAMPLE) ** 0.5), 1)
    sample = np.moveaxis(pixels[::step, ::step], 2, 0).reshape(bands, -1).astype(float, order="C")
    alpha = (
        decoded.tiff and decoded.alpha and np.isin(sample[-1], (0, sample[-1].max())).mean() > 0.95
    )
    known = has_data(sample, np.nan if dtype == "uint8" else decoded.no_data)
    sample = np.where(known, sample, 0)
    moments = np.stack([known.sum(1), sample.sum(1), np.square(sample).sum(1)])
    return ImageFacts(bands, dtype, bool(alpha), moments)


class ImageSurvey:
    def __init__(self) -> None:
        self._kinds: dict[tuple[int, str], tuple[Path, ImageFacts]] = {}

    def add(self, path: Path, facts: ImageFacts) -> None:
        kind = (facts.bands, facts.dtype)
        if kind in self._kinds:
            path, before = self._kinds[kind]
            alpha = facts.last_is_alpha and before.last_is_alpha
            facts = ImageFacts(*kind, alpha, facts.moments + before.moments)
        self._kinds[kind] = path, facts

    def format(self) -> ImageFormat:
        kinds = [
            (p, f.bands - f.last_is_alpha, f.dtype, f.moments) for p, f in self._kinds.values()
        ]
        first, bands, dtype, _ = max(kinds, key=lambda kind: kind[1])
        moments = np.zeros((3, bands))
        for path, own_bands, own_dtype, own in kinds:
            if own_dtype != dtype or (own_bands != bands and (own_bands, bands) != (1, 3)):
                raise UserError(
                    f"{first} has {describe_pixels(bands, dtype)}, but {path} has "
                    f"{describe_pixels(own_bands, own_dtype)}. Save all images alike."
                )
            moments += own[:, :own_bands]
        if _is_photo(bands, dtype):
            return ImageFormat()  # what pretrained weights expect
        mean, squares = moments[1:] / moments[0].clip(1)
        std = np.sqrt((squares - mean**2).clip(0))
        std[std <= 1e-7 * np.abs(mean)] = 1  # a constant band
        return ImageFormat(bands, dtype, tuple(mean.tolist()), tuple(std.tolist()))
