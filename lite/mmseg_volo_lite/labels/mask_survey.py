"""What a whole set of masks holds."""

from collections import Counter
from pathlib import Path

import numpy as np

from mmseg_volo_lite.errors import UserError
from mmseg_volo_lite.labels.masks import MOST_MARKS, Mark, Mask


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
        self.crests: Counter[Mark] = Counter()
        self.no_data: set[Mark] = set()  # declared as gaps by their files
        self.lossy: Path | None = None
        self.colours_repeat = False  # some palette shows two of its numbers alike
        self.one_beside_255 = False

    def add(self, path: Path, mask: Mask) -> None:
        """Count one mask's marks. `path` is kept as an example for messages."""
        for mark, count, solid in zip(mask.marks, mask.counts().tolist(), mask.solid):
            self.pixels[mark] = self.pixels.get(mark, 0) + count
            self.example.setdefault(mark, path)
            if solid:
                self.solid.add(mark)
        self.crests.update(dict(zip(mask.marks, mask.crests)))
        self.no_data |= {mark for mark in mask.marks if mark.number == mask.no_data}
        colours = [mark.colour for mark in mask.marks if mark.indexed and mark.number != 255]
        self.colours_repeat |= len(set(colours)) < len(colours)
        self.one_beside_255 |= {1, 255} <= {mark.number for mark in mask.marks}
        if mask.lossy:
            self.lossy = self.lossy or path
            _check_levels_apart(path, mask)
        self._check_count(path)

    def merge(self, other: "Survey") -> None:
        """Count the masks of another survey, which has seen one at least."""
        for mark, count in other.pixels.items():
            self.pixels[mark] = self.pixels.get(mark, 0) + count
            self.example.setdefault(mark, other.example[mark])
        self.solid |= other.solid
        self.crests.update(other.crests)
        self.no_data |= other.no_data
        self.lossy = self.lossy or other.lossy
        self.colours_repeat |= other.colours_repeat
        self.one_beside_255 |= other.one_beside_255
        self._check_count(next(iter(other.example.values())))

    def _check_count(self, path: Path) -> None:
        if len(self.pixels) > 20 * MOST_MARKS:
            raise UserError(f"{path} and the masks before it have too many colours. Save as PNG.")


def blurred_beyond_repair(path: Path, values: list) -> str:
    """The message for a lossy mask whose values cannot be told apart."""
    return (
        f"{path} is a JPEG or the like, and its values {values[:6]} lie too close together to "
        "tell apart after compression. Export the masks again as PNG."
    )
