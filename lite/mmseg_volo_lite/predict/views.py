"""From a picture to the bands of its answer, through each of its views."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from mmseg_volo_lite.images.pictures import Picture
from mmseg_volo_lite.images.resizing import ResizedRows, interpolated, smoothly_resized
from mmseg_volo_lite.predict.backend import Backend
from mmseg_volo_lite.predict.scaling import Scaling
from mmseg_volo_lite.predict.spec import Size, Spec
from mmseg_volo_lite.predict.stitching import Band, ReadRows, ScoreField, decided, score_strips
from mmseg_volo_lite.predict.windows import Axis

_MOST_PIXELS_RESIZED_AT_ONCE = 2**24


def _resized_rows(picture: Picture, size: Size, spec: Spec, by_rule: bool) -> ReadRows:
    if size == tuple(picture.size):
        return picture.rows
    if picture.pixels is None or (math.prod(size) > _MOST_PIXELS_RESIZED_AT_ONCE and not by_rule):
        return ResizedRows(picture.rows, picture.size, size)
    is_stock_resize = by_rule and spec.resize.kind != "shrink"
    resize = interpolated if is_stock_resize else smoothly_resized
    return Picture(resize(picture.pixels, size)).rows


def _mirrored(read: ReadRows, top: int, bottom: int) -> np.ndarray:
    return read(top, bottom)[:, ::-1]


def _axes(spec: Spec, size: Size, out: Size, in_windows: bool, mirrored: bool) -> list[Axis]:
    axes = []
    for axis, length in enumerate(size):
        window = min(spec.window[axis], length) if in_windows else length
        axes.append(
            Axis(
                length=length,
                window=window,
                stride=spec.stride[axis],
                padded_window=spec.padded(window),
                out_length=out[axis],
                tapered=spec.tapered,
                align_corners=spec.align_corners,
                flipped=mirrored and axis == 1,
            )
        )
    return axes


def answer(
    backend: Backend, picture: Picture, scaling: Scaling, mirror: bool, with_probabilities: bool
) -> Iterator[Band]:
    """The picture's bands from top to bottom, in NumPy. `mirror` adds each view's mirror image."""
    spec, arithmetic, fields = backend.spec, backend.arithmetic, []
    for size in scaling.sizes:
        read = _resized_rows(picture, size, spec, scaling.by_rule)
        for mirrored in [False, True] if mirror else [False]:
            rows, columns = _axes(spec, size, picture.size, scaling.in_windows, mirrored)
            own_read = partial(_mirrored, read) if mirrored else read
            strips = score_strips(own_read, backend.run, rows, columns, arithmetic)
            fields.append(ScoreField(strips, rows, columns, arithmetic))
    for mask, probabilities in decided(fields, spec.threshold, with_probabilities):
        yield Band(
            arithmetic.to_numpy(mask).astype(np.uint8),
            None if probabilities is None else arithmetic.to_numpy(probabilities),
        )
