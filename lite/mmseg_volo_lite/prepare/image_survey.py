"""Working out the one `ImageFormat` of a set of images, and its scaling."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.decoding import Decoded
from mmseg_volo_lite.images.reading import ImageFormat, colour_bands, describe_pixels, gaps_in

_SAMPLE = 2**15  # pixels per image that the statistics look at


@dataclass(frozen=True)
class ImageFacts:
    """The kind of an image's pixels, and their statistics."""

    bands: int
    dtype: str
    last_is_alpha: bool  # so flagged, and it looks like it
    moments: np.ndarray  # (3, bands): count, sum and sum of squares
    peaks: np.ndarray  # (bands,): the largest magnitudes


def _is_photo(bands: int, dtype: str) -> bool:
    return dtype == "uint8" and bands in (1, 3)


def fingerprint(decoded: Decoded) -> bytes | None:
    """The same for two files that show the same pixels. None for a blank image."""
    pixels = np.ascontiguousarray(colour_bands(decoded))
    if (pixels[0] == pixels[0, 0]).all() and (pixels == pixels[0]).all():
        return None
    return hashlib.sha256(pixels.data).digest()


def facts_of(decoded: Decoded) -> ImageFacts:
    """What one image adds to an `ImageSurvey`."""
    pixels = colour_bands(decoded, keep_alpha=decoded.alpha_may_be_data)
    bands, dtype = pixels.shape[2], pixels.dtype.name
    if _is_photo(bands, dtype):
        return ImageFacts(bands, dtype, False, np.zeros((3, bands)), np.full(bands, 255))
    gaps = gaps_in(pixels, decoded)
    known = np.broadcast_to(True if gaps is None else ~gaps, pixels.shape)
    planes = np.moveaxis(np.where(known, pixels, 0), 2, 0)
    peaks = np.array([max(-float(plane.min()), float(plane.max())) for plane in planes])
    step = max(int((pixels.shape[0] * pixels.shape[1] / _SAMPLE) ** 0.5), 1)
    sample = np.moveaxis(pixels[::step, ::step], 2, 0).reshape(bands, -1).astype(float, order="C")
    known = np.moveaxis(known[::step, ::step], 2, 0).reshape(bands, -1)
    flagged = decoded.alpha_may_be_data and decoded.alpha
    alpha = flagged and np.isin(sample[-1], (0, sample[-1].max())).mean() > 0.95
    sample = np.where(known, sample, 0)
    moments = np.stack([known.sum(1), sample.sum(1), np.square(sample).sum(1)])
    return ImageFacts(bands, dtype, bool(alpha), moments, peaks)


class ImageSurvey:
    """Sums the facts of many images, apart for each number of bands and type."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[int, str], tuple[Path, ImageFacts]] = {}
        self._peaks: list[np.ndarray] = []

    def add(self, path: Path, facts: ImageFacts) -> None:
        """Count one image. The first `path` of each kind is kept for messages."""
        self._peaks.append(facts.peaks)
        kind = (facts.bands, facts.dtype)
        if kind in self._kinds:
            path, before = self._kinds[kind]
            alpha = facts.last_is_alpha and before.last_is_alpha
            facts = replace(facts, last_is_alpha=alpha, moments=facts.moments + before.moments)
        self._kinds[kind] = path, facts

    def format(self) -> ImageFormat:
        """The format of all images, with each band's mean and deviation. Raises if they differ."""
        kinds = []
        for path, facts in self._kinds.values():
            data_bands = facts.bands - 1 if facts.last_is_alpha else facts.bands
            kinds.append((path, data_bands, facts.dtype, facts.moments))
        first, bands, dtype, _ = max(kinds, key=lambda kind: kind[1])
        moments = np.zeros((3, bands))
        for path, own_bands, own_dtype, own in kinds:
            is_grey_among_colour = (own_bands, bands) == (1, 3)
            if own_dtype != dtype or (own_bands != bands and not is_grey_among_colour):
                raise UserError(
                    f"{first} has {describe_pixels(bands, dtype)}, but {path} has "
                    f"{describe_pixels(own_bands, own_dtype)}. Save all images alike."
                )
            moments += own[:, :own_bands]
        if _is_photo(bands, dtype):
            return ImageFormat(peaks=(255, 255))  # with the scaling that pretrained weights expect
        mean, squares = moments[1:] / moments[0].clip(1)
        std = np.sqrt((squares - mean**2).clip(0))
        std[std <= 1e-7 * np.abs(mean)] = 1  # a constant band
        # Of two bands beside colour images, the second is alpha.
        peaks = [own[: bands if len(own) >= bands else 1].max() for own in self._peaks]
        extremes = (float(min(peaks)), float(max(peaks)))
        return ImageFormat(bands, dtype, tuple(mean.tolist()), tuple(std.tolist()), extremes)
