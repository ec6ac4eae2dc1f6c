"""Resizing as matrix products, which runtimes do faster than their own `Resize`."""

from mmseg_volo.deploy.graph.builder import Value
from mmseg_volo.deploy.graph.layers import Size, resize, size_of

_LARGEST_BLOCK = 32  # of output rows that are computed together


def resize_matrix(
    length: Value, new_length: Value, align_corners: bool = False, mode: str = "linear"
) -> Value:
    """(new_length, length): what `F.interpolate` does to one axis."""
    pixels = length.arange()
    identity = pixels.reshape(1, 1, -1, 1).op("Equal", pixels).to_float()
    return resize(identity, (new_length, length), align_corners, mode).reshape(-1, length)


def mix_axes(x: Value, rows: Value, columns: Value) -> Value:
    """Apply a (new H, H) and a (new W, W) matrix to a (B, H, W, C) map."""
    mixed = rows @ (columns @ x).reshape(0, 0, -1)
    return mixed.reshape(0, 0, columns.length(0), -1)


def resize_pixels(x: Value, size: Size, align_corners: bool = False, mode: str = "linear") -> Value:
    """`F.interpolate` of a (B, H, W, C) map."""
    rows = resize_matrix(x.length(1), size[0], align_corners, mode)
    columns = resize_matrix(x.length(2), size[1], align_corners, mode)
    return mix_axes(x, rows, columns)


def _sparse_product(blocks: Value, x: Value) -> Value:
    """A matrix that is mostly zeros, times `x`. Each block reads only the rows of `x` that it uses.

    Args:
        blocks: (blocks, rows, length), the matrix cut into blocks of rows.
        x: (B, C, length, W).

    Returns:
        (B, C, blocks, rows, W).
    """
    is_used = (blocks.op("Abs").op("ReduceMax", [1], keepdims=0) > 0.0).to_float()
    most = is_used.op("ReduceSum", [1], keepdims=0).op("ReduceMax").to_integer()
    _, used = x.graph.write("TopK", is_used, most, outputs=2)
    for_each_row = used.unsqueeze(1).op("Expand", x.join(1, blocks.length(1), 1))
    return blocks.op("GatherElements", for_each_row, axis=2) @ x.take(used, 2)


def resize_and_crop(planes: Value, size: Size, kept: Size, align_corners: bool) -> Value:
    """Resize (B, C, H, W) bilinearly to `size`, and keep the upper left corner."""
    rows, columns = (
        resize_matrix(length, new_length, align_corners).narrow(0, 0, kept_length)
        for length, new_length, kept_length in zip(size_of(planes), size, kept)
    )
    candidates = list(range(1, _LARGEST_BLOCK + 1))
    divides_height = kept[0].op("Mod", candidates) < 1
    block_rows = divides_height.op("Where", candidates, 1).op("ReduceMax")
    blocks = rows.reshape(-1, block_rows, planes.length(2))
    return _sparse_product(blocks, planes @ columns.permute(1, 0)).reshape(0, 0, *kept)
