"""What is in a mask as people save it, before anyone knows what it means."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mmseg_volo.data.decoding import Decoded, decode, upright
from mmseg_volo.data.scheme import Colour
from mmseg_volo.errors import UserError

TRANSPARENT: Colour = (-1, -1, -1)
_CLEAR = -(2**31)  # the code of a transparent pixel
_MOST_MARKS = 50_000


class Mark(NamedTuple):
    """One kind of pixel: its stored number, the colour that a viewer shows, or both."""

    number: int | None
    colour: Colour | None
    indexed: bool = False  # the number is a palette index


@dataclass(frozen=True)
class Mask:
    """A mask as runs of equal pixels in row-major order, which are few."""

    shape: tuple[int, ...]
    marks: list[Mark]
    run_marks: np.ndarray  # indices into `marks`
    run_lengths: np.ndarray
    solid: list[bool]  # whether a mark fills a patch somewhere, as blurred edges do not
    lossy: bool

    def counts(self) -> np.ndarray:
        return np.bincount(self.run_marks, self.run_lengths).astype(int)

    def relabelled(self, classes: list[int]) -> np.ndarray:
        """(H, W) uint8, given one class for each mark."""
        runs = np.array(classes, np.uint8)[self.run_marks]
        return runs.repeat(self.run_lengths).reshape(self.shape)


def _codes(decoded: Decoded, path: Path) -> tuple[np.ndarray, bool]:
    """(H, W) integers, and whether they are packed colours."""
    pixels = decoded.pixels
    if pixels.shape[2] > 4:
        raise UserError(f"{path} has {pixels.shape[2]} bands. Save a mask with one, or in colour.")
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels, nan=-1).clip(-1, 2**30)
        if len(odd := pixels[pixels != pixels.round()]):
            raise UserError(f"{path} holds the value {odd[0]}. A mask needs whole numbers.")
        pixels = pixels.astype(np.int32)
    clear = None
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1]
        if alpha.any() or not pixels.any():  # some programs leave an unused alpha at zero
            clear = alpha <= alpha.max() // 2
    packed = pixels.shape[2] == 3 and bool((pixels[..., 1:] != pixels[..., :1]).any())
    codes = pixels[..., 0]
    if packed:
        pixels = pixels if pixels.max() < 256 else pixels >> 8
        red, green, blue = (pixels[..., band].astype(np.int32) for band in range(3))
        codes = red << 16 | green << 8 | blue
    if clear is not None and clear.any():
        codes = np.where(clear, _CLEAR, codes.astype(np.int32))
    return np.ascontiguousarray(upright(codes, decoded.orientation)), packed


def _mark(code: int, decoded: Decoded, packed: bool) -> Mark:
    if code == _CLEAR:
        return Mark(None, TRANSPARENT)
    if packed:
        return Mark(None, tuple(code.to_bytes(3)))
    if decoded.palette is not None:
        red, green, blue, *alpha = decoded.palette[code].tolist()
        return Mark(code, TRANSPARENT if alpha == [0] else (red, green, blue), True)
    if decoded.pixels.dtype == bool:
        return Mark(int(code), (255 * code,) * 3)
    return Mark(code, (code,) * 3 if 0 <= code < 256 else None)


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


def read_mask(path: Path) -> Mask:
    decoded = decode(path)
    codes, packed = _codes(decoded, path)
    flat = codes.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    distinct, run_marks = np.unique(flat[starts], return_inverse=True)
    if len(distinct) > _MOST_MARKS:
        raise UserError(
            f"{path} has {len(distinct):,} different values, like a photo and unlike a mask. "
            "Are the two folders swapped?"
        )
    # JPEG leaves a whole 8x8 block of one value alone.
    solid = np.isin(distinct, _solid_codes(codes, 8 if decoded.lossy else 3))
    marks = [_mark(code, decoded, packed) for code in distinct.tolist()]
    lengths = np.diff(starts, append=len(flat))
    return Mask(codes.shape, marks, run_marks, lengths, solid.tolist(), decoded.lossy)


def _check_levels_apart(path: Path, mask: Mask) -> None:
    """Compression moves all flat blocks of one value alike, so close flat values are classes."""
    shares = mask.counts() / np.prod(mask.shape)
    flat = (
        mark for mark, solid, share in zip(mask.marks, mask.solid, shares) if solid and share > 0.05
    )
    levels = sorted(mark.number for mark in flat if mark.number is not None)
    if np.any(np.diff(levels) < 16):
        raise UserError(blurred_beyond_repair(path, levels))


class Survey:
    """The marks of many masks."""

    def __init__(self) -> None:
        self.pixels: dict[Mark, int] = {}
        self.example: dict[Mark, Path] = {}
        self.solid: set[Mark] = set()
        self.lossy: Path | None = None
        self.colours_repeat = False  # some palette shows two of its numbers alike
        self.one_beside_255 = False

    def add(self, path: Path, mask: Mask) -> None:
        for mark, count, solid in zip(mask.marks, mask.counts().tolist(), mask.solid):
            self.pixels[mark] = self.pixels.get(mark, 0) + count
            self.example.setdefault(mark, path)
            if solid:
                self.solid.add(mark)
        colours = [mark.colour for mark in mask.marks if mark.indexed and mark.number != 255]
        self.colours_repeat |= len(set(colours)) < len(colours)
        self.one_beside_255 |= {1, 255} <= {mark.number for mark in mask.marks}
        if mask.lossy:
            self.lossy = self.lossy or path
            _check_levels_apart(path, mask)
        if len(self.pixels) > 20 * _MOST_MARKS:
            raise UserError(f"{path} and the masks before it have too many colours. Save as PNG.")


def blurred_beyond_repair(path: Path, values: list) -> str:
    return (
        f"{path} is a JPEG or the like, and its values {values[:6]} lie too close together to "
        "tell apart after compression. Export the masks again as PNG."
    )
