"""Full-size logits on demand, from the small logits of an image's windows.

Upsampling a window, averaging overlaps, removing padding, flipping and the last resize are all
linear and separable, so together they are one sparse matrix per axis.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from mmengine.structures import PixelData
from scipy import sparse
from torch import Tensor

from mmseg_volo.ops.argmax import best_class, upsampled_argmax
from mmseg_volo.ops.backend import at_least_float32, chunk_elements
from mmseg_volo.ops.resample import AxisMap, bilinear_matrix
from mmseg_volo_lite.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Axis:
    """How one axis of the network's input is cut into windows, and what becomes of the logits."""

    length: int
    starts: tuple[int, ...]
    window: int
    padded_window: int  # as the network sees it
    margins: tuple[int, int]  # padding of the whole input, to be removed
    flipped: bool
    out_length: int
    align_corners: bool

    def matrix(self, cells: int) -> sparse.csr_array:
        """(out_length, windows * cells), for logits with `cells` entries per window."""
        upsample = bilinear_matrix(cells, self.padded_window, self.align_corners)[: self.window]
        pixels = np.add.outer(self.starts, np.arange(self.window)).ravel()
        shares = 1 / np.bincount(pixels)[pixels]
        average = sparse.csr_array((shares, (pixels, np.arange(len(pixels)))))
        kept = np.arange(self.margins[0], self.length - self.margins[1])
        last = bilinear_matrix(len(kept), self.out_length, self.align_corners)
        each_window = sparse.kron(sparse.eye_array(len(self.starts)), upsample, "csr")
        return last @ average[kept[::-1] if self.flipped else kept] @ each_window


@lru_cache(maxsize=16)
def _axis_map(axis: Axis, cells: int) -> AxisMap:
    return AxisMap(axis.matrix(cells))


class LogitField:
    """The logits of one image, readable in bands of rows.

    Args:
        strips: for each row of windows, its logits side by side, (h, windows * w, classes).
            A list can be read repeatedly. An iterator is read once, top to bottom, and only the
            strips in use are held.
    """

    def __init__(self, strips: Iterable[Tensor], rows: Axis, columns: Axis) -> None:
        self._once = isinstance(strips, Iterator) and not rows.flipped
        self._coming = iter(strips) if self._once else None
        self._strips = dict(enumerate([next(self._coming)] if self._coming else strips))
        first = self._strips[0]
        self.shape = (rows.out_length, columns.out_length)
        self._cells, self._source_width, self.classes = first.shape
        self.device, self._checksum = first.device, first.new_zeros((), dtype=torch.float32)
        self._rows = _axis_map(rows, self._cells).matrix
        self._columns = _axis_map(columns, self._source_width // len(columns.starts))
        widest = max(self._source_width, columns.out_length) * self.classes
        self.band_height = max(chunk_elements(first, on_cpu=2**21) // widest, 1)

    def _strip(self, index: int) -> Tensor:
        while index not in self._strips:
            assert self._coming
            self._strips[max(self._strips) + 1] = next(self._coming)
        return self._strips[index]

    def _narrow_band(self, top: int, bottom: int) -> Tensor:
        """These rows, with their columns still to be resized."""
        matrix = self._rows[top:bottom]
        used = np.unique(matrix.indices)
        strips = used // self._cells
        parts: list[Tensor] = []
        columns: list[int] = []
        for index in np.unique(strips):
            rows = used[strips == index] % self._cells
            parts.append(self._strip(index)[rows.min() : rows.max() + 1])
            columns += range(index * self._cells + rows.min(), index * self._cells + rows.max() + 1)
        if self._once:
            self._strips = {i: strip for i, strip in self._strips.items() if i >= strips[0]}
        source = at_least_float32(torch.cat(parts) if len(parts) > 1 else parts[0])
        self._checksum = self._checksum + source.detach().sum()
        with torch.autocast(source.device.type, enabled=False):
            tall = torch.as_tensor(matrix[:, columns].toarray()).to(source) @ source.flatten(1)
        return tall.view(-1, self._source_width, self.classes)

    def band(self, top: int, bottom: int) -> Tensor:
        """(bottom - top, W, classes), in float32."""
        return self._columns(self._narrow_band(top, bottom), 1)

    def best_classes(self) -> Iterator[Tensor]:
        for top in range(0, self.shape[0], self.band_height):
            yield upsampled_argmax(self._narrow_band(top, top + self.band_height), self._columns)

    def check_finite(self) -> None:
        """Raise if any band so far was made from a NaN or an infinity."""
        if not self._checksum.isfinite():
            raise UserError(
                "The model's output is not finite, so there is no mask. Check the checkpoint and "
                "the image's values, and try without --amp."
            )

    def logits(self) -> Tensor:
        """(classes, H, W)."""
        tops = range(0, self.shape[0], self.band_height)
        return torch.cat([self.band(t, t + self.band_height).permute(2, 0, 1) for t in tops], 1)


def mean_probabilities(fields: Sequence[LogitField]) -> Iterator[Tensor]:
    """Bands of the softmax, averaged over several views of one image."""
    height = min(field.band_height for field in fields)
    for top in range(0, fields[0].shape[0], height):
        total = fields[0].band(top, top + height).softmax(2)
        for field in fields[1:]:
            total += field.band(top, top + height).softmax(2)
        yield total.div_(len(fields))


def most_likely(fields: Sequence[LogitField]) -> Tensor:
    """(H, W), uint8 if that will do: each pixel's best class, over the views of one image."""
    first = fields[0]
    bands = (
        first.best_classes() if len(fields) == 1 else map(best_class, mean_probabilities(fields))
    )
    dtype = torch.uint8 if first.classes <= 256 else torch.int64
    # One buffer: small results kept between large temporaries would fragment the heap.
    mask, top = torch.empty(first.shape, dtype=dtype, device=first.device), 0
    for band in bands:
        mask[top : top + len(band)] = band
        top += len(band)
    for field in fields:
        field.check_finite()
    return mask


class LazyLogits(PixelData):
    """`seg_logits` whose `data` is built when first read: it is 200 MB for one ADE20K image."""

    def __init__(self, field: LogitField | None = None, **content: Any) -> None:
        super().__init__(**content)
        if field:
            object.__setattr__(self, "_field", field)  # `PixelData` takes only tensors
            self._data_fields.add("data")

    @property
    def field(self) -> LogitField | None:
        """None once `data` has been read, and perhaps changed."""
        return None if "data" in vars(self) else vars(self).get("_field")

    def __getattr__(self, name: str) -> Any:
        if name != "data" or "_field" not in vars(self):
            raise AttributeError(name)
        object.__setattr__(self, "data", data := self._field.logits())
        object.__delattr__(self, "_field")
        return data
