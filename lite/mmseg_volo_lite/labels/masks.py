"""The one reader of masks: what is in a file, before anyone knows what it means."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.images.decoding import Decoded, decode, upright

Colour = tuple[int, ...]
BLACK: Colour = (0, 0, 0)
TRANSPARENT: Colour = (-1, -1, -1)
MOST_MARKS = 50_000
USE_PREPARE = "`mmseg-volo prepare` converts such masks."
_CLEAR = -(2**31)  # the code of a transparent pixel
_FLOAT_CODES = (-1, 2**30)  # floats beyond these, and NaN, mark gaps


class Mark(NamedTuple):
    """One kind of pixel: its stored number, the colour that a viewer shows, or both."""

    number: int | None
    colour: Colour | None
    indexed: bool = False  # the number is a palette index
    lossy: bool = False  # compression may have moved it


@dataclass(frozen=True)
class Mask:
    """A mask as runs of equal pixels in row-major order, which are few."""

    shape: tuple[int, ...]
    marks: list[Mark]
    run_marks: np.ndarray  # indices into `marks`
    run_lengths: np.ndarray
    solid: list[bool]  # whether a mark fills a patch somewhere, as blurred edges do not
    lossy: bool
    crests: list[int]  # each mark's pixels that lie on no slope from darker to brighter
    no_data: float  # the number that the file declares for gaps

    def counts(self) -> np.ndarray:
        """(marks,): how many pixels each mark has."""
        return np.bincount(self.run_marks, self.run_lengths).astype(int)

    def relabelled(self, classes: list[int]) -> np.ndarray:
        """(H, W) uint8, given one class for each mark."""
        runs = np.array(classes, np.uint8)[self.run_marks]
        return runs.repeat(self.run_lengths).reshape(self.shape)


def _shown_or_stored(decoded: Decoded, path: Path) -> np.ndarray:
    """A TIFF may show zero as white. Its numbers are the classes, unless it is a 1-bit picture."""
    pixels = decoded.pixels
    if not decoded.inverted:
        return pixels
    if pixels.dtype == bool:
        return pixels if decoded.from_array else ~pixels
    assert decoded.white
    if decoded.white >= 255 and 0 < decoded.white - int(pixels.min()) < 64:
        raise UserError(
            f"{path} stores {pixels.min()} but shows it as {decoded.white - pixels.min()}, since "
            "its zero is white. Save it as PNG, with the numbers that you mean."
        )
    return pixels


def _clear_pixels(colours: np.ndarray, alpha: np.ndarray, path: Path) -> np.ndarray | None:
    """(H, W): where a mask is transparent."""
    top = alpha.max()
    if top == alpha.min() and (top or colours.any()):  # some programs leave an unused alpha at zero
        return None
    clear = alpha <= top // 2
    one_band_per_class = top and not colours[~clear].any() and np.ptp(colours[clear], axis=0).any()
    if 1 < top < 32 or one_band_per_class:
        raise UserError(f"{path} has classes in its alpha band. Save one band of class numbers.")
    return clear


def _packed(pixels: np.ndarray, path: Path) -> np.ndarray:
    """(H, W) int32 from (H, W, 3) colours."""
    if pixels.dtype != np.uint8 and not 0 <= pixels.min() <= pixels.max() < 256:
        high, low = np.divmod(pixels, 256)
        if high.min() < 0 or high.max() > 255 or ((low != high) & (low != 0)).any():
            raise UserError(f"{path} has colours that 8 bits cannot hold. Save it in 8 bits.")
        pixels = high
    red, green, blue = (pixels[..., band].astype(np.int32) for band in range(3))
    return red << 16 | green << 8 | blue


def _codes(decoded: Decoded, path: Path) -> tuple[np.ndarray, bool]:
    """(H, W) integers, upright, and whether they are packed colours."""
    pixels = _shown_or_stored(decoded, path)
    if decoded.pages > 1:
        raise UserError(
            f"{path} is a stack of {decoded.pages} pages. Save one page of class numbers."
        )
    if pixels.shape[2] - decoded.alpha not in (1, 3):
        raise UserError(f"{path} has {pixels.shape[2]} bands. Save a mask with one, or in colour.")
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels.astype(np.float32), nan=-1).clip(*_FLOAT_CODES)
        if len(odd := pixels[pixels != pixels.round()]):
            raise UserError(f"{path} holds the value {odd[0]:g}. A mask needs whole numbers.")
        pixels = pixels.astype(np.int32)
    clear = None
    if decoded.alpha:
        pixels, clear = pixels[..., :-1], _clear_pixels(pixels[..., :-1], pixels[..., -1], path)
    packed = pixels.shape[2] == 3 and bool((pixels[..., 1:] != pixels[..., :1]).any())
    codes = _packed(pixels, path) if packed else pixels[..., 0]
    if clear is not None:
        codes = np.where(clear, _CLEAR, codes.astype(np.int32))
    return np.ascontiguousarray(upright(codes, decoded.orientation)), packed


def numbers_in(decoded: Decoded, path: Path) -> np.ndarray:
    """(H, W) uint8: the numbers or palette indices in a mask, or an error if it holds none."""
    if decoded.lossy:
        raise UserError(f"{path} is a JPEG or the like, which blurs labels. {USE_PREPARE}")
    codes, packed = _codes(decoded, path)
    if codes.dtype == np.uint8:
        return codes
    if decoded.alpha and not decoded.pixels.any():
        return np.zeros(codes.shape, np.uint8)
    if packed or codes.min() == _CLEAR:
        raise UserError(f"{path} holds colours, not class numbers. {USE_PREPARE}")
    if len(wrong := codes[codes != codes.astype(np.uint8)]):
        raise UserError(f"{path} holds the value {wrong[0]}, which is no class. {USE_PREPARE}")
    return codes.astype(np.uint8)


def _mark(code: int, decoded: Decoded, packed: bool) -> Mark:
    if code == _CLEAR:
        return Mark(None, TRANSPARENT)
    if packed:
        return Mark(None, tuple(code.to_bytes(3)), lossy=decoded.lossy)
    if decoded.palette is not None:
        red, green, blue, *alpha = decoded.palette[code].tolist()
        return Mark(code, TRANSPARENT if alpha == [0] else (red, green, blue), indexed=True)
    white = 1 if decoded.pixels.dtype == bool else min(decoded.white or 255, 255)
    grey = (round(code * 255 / white),) * 3 if 0 <= code <= white else None
    return Mark(int(code), grey, lossy=decoded.lossy)


def _crests(codes: np.ndarray, marks: list[Mark], distinct: np.ndarray) -> list[int]:
    """A blurred edge is a slope, whereas a thin class has no brighter or no darker neighbour."""
    if not 3 <= len(marks) <= 257 or any(mark.colour is None for mark in marks):
        return [0] * len(marks)
    places = np.searchsorted(distinct, codes)  # each pixel's index into `marks`
    brightness = np.array([max(0, *mark.colour) for mark in marks if mark.colour], np.uint8)[places]
    square = np.ones((3, 3), np.uint8)
    rise = cv2.dilate(brightness, square) - brightness
    fall = brightness - cv2.erode(brightness, square)
    noise = 32 if any(mark.lossy for mark in marks) else 0
    on_crest = (np.minimum(rise, fall) <= noise) & (np.maximum(rise, fall) > noise)
    return np.bincount(places[on_crest], minlength=len(marks)).tolist()


def _solid_codes(codes: np.ndarray, side: int) -> np.ndarray:
    """The codes that fill a square of this side."""
    corner = codes[:-1, :-1]
    even = (corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])
    if not even.size:
        return np.unique(codes)
    square = np.ones((side - 1, side - 1), np.uint8)
    filled = cv2.erode(even.view(np.uint8), square, borderValue=0).view(bool)
    filled[:, 1:] &= ~filled[:, :-1]  # one pixel of each run is enough
    return np.unique(corner[filled])


def read_mask(path: Path, decoded: Decoded | None = None) -> Mask:
    """A mask in any form. `decoded` spares reading the file again."""
    decoded = decoded or decode(path)
    codes, packed = _codes(decoded, path)
    flat = codes.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    distinct, run_marks = np.unique(flat[starts], return_inverse=True)
    if len(distinct) > MOST_MARKS:
        raise UserError(
            f"{path} has {len(distinct):,} different values, like a photo and unlike a mask. "
            "Are the two folders swapped?"
        )
    # JPEG leaves a whole 8x8 block of one value alone.
    solid = np.isin(distinct, _solid_codes(codes, 8 if decoded.lossy else 3))
    marks = [_mark(code, decoded, packed) for code in distinct.tolist()]
    lengths = np.diff(starts, append=len(flat))
    # Only values that fill no area can be mistaken for blur.
    crests = [0] * len(marks) if solid.all() else _crests(codes, marks, distinct)
    is_float = decoded.pixels.dtype.kind == "f"
    no_data = float(np.clip(decoded.no_data, *_FLOAT_CODES)) if is_float else decoded.no_data
    return Mask(
        codes.shape, marks, run_marks, lengths, solid.tolist(), decoded.lossy, crests, no_data
    )
