"""`backbones/volo.py` as ONNX operators. Maps are (B, H, W, C)."""

from collections.abc import Iterator
from typing import Any

from mmseg_volo.backbones.volo import VOLO, Mlp, OutlookAttention, SelfAttention
from mmseg_volo.deploy.graph.builder import END, Value, concatenate
from mmseg_volo.deploy.graph.layers import (
    Size,
    convolve,
    layer_norm,
    linear,
    project,
    residual_block,
    size_of,
    to_pixels,
    to_planes,
)
from mmseg_volo.deploy.graph.resizing import resize_pixels


def _windows(x: Value, axis: int, count: Value) -> Value:
    """Turn an axis into two: `count` windows, two pixels apart, and their three pixels."""
    return x.pad(axis, 1, 1).take(count.arange().unsqueeze(1) * 2 + [0, 1, 2], axis)


def _overlap(x: Value, axis: int) -> Value:
    """The adjoint of `_windows`, which leaves two pixels for each: its centre, and the next."""
    before, centre, after = x.split(axis + 1, 1, 1, 1)
    next_before = before.narrow(axis, 1, END).pad(axis, 0, 1)
    return concatenate([centre, after + next_before], axis + 1)


def _outlook_attention(attn: OutlookAttention, x: Value, size: Size) -> Value:
    heads, width = attn.heads, attn.v.out_features
    depth = width // heads
    rows, columns = ((side + 1) // 2 for side in size)
    cells = to_planes(x).op("AveragePool", kernel_shape=(2, 2), strides=(2, 2), ceil_mode=1)
    scale = depth**-0.5
    logits = linear(to_pixels(cells), attn.attn.weight * scale, attn.attn.bias * scale)
    weights = logits.reshape(0, 0, 0, heads, 9, 9).op("Softmax")

    windows = _windows(_windows(project(x, attn.v), 2, columns), 1, rows)
    windows = windows.reshape(0, 0, 3, 0, 3, heads, depth).permute(0, 1, 3, 5, 2, 4, 6)
    mixed = weights @ windows.reshape(0, 0, 0, heads, 9, depth)
    mixed = mixed.reshape(0, 0, 0, heads, 3, 3, depth).permute(0, 1, 4, 2, 5, 3, 6)
    mixed = mixed.reshape(0, 0, 3, 0, 3, width)  # (B, rows, 3, columns, 3, C)
    summed = _overlap(_overlap(mixed, 1), 3).reshape(0, rows * 2, columns * 2, width)
    return project(summed.op("Slice", [0, 0], x.join(*size), [1, 2]), attn.proj)


def _self_attention(attn: SelfAttention, x: Value, size: Size) -> Value:
    width = attn.proj.in_features
    depth = width // attn.heads
    to_query, to_key, to_value = attn.qkv.weight.chunk(3)
    query, key, value = (
        linear(x, weight).reshape(0, -1, attn.heads, depth)
        for weight in (to_query * depth**-0.5, to_key, to_value)
    )
    by_head = (query.permute(0, 2, 1, 3), key.permute(0, 2, 3, 1), value.permute(0, 2, 1, 3))
    # One head at a time, so that its weights stay in cache.
    heads = zip(*(part.split(1, *[1] * attn.heads) for part in by_head))
    mixed = concatenate([(q @ k).op("Softmax") @ v for q, k, v in heads], 1)
    return project(mixed.permute(0, 2, 1, 3).reshape(0, *size, width), attn.proj)


def _mlp(mlp: Mlp, x: Value, size: Size) -> Value:
    return project(project(x, mlp.fc1).op("Gelu"), mlp.fc2)


def stages(volo: VOLO, image: Value) -> Iterator[Value]:
    """`VOLO.stages`."""
    network: Any = volo.network
    outlookers, downsample, *transformers = network
    planes, stem = image, list(volo.patch_embed.conv)
    for conv, norm in zip(stem[::3], stem[1::3]):
        planes = convolve(planes, conv, norm).op("Relu")
    planes = convolve(planes, volo.patch_embed.proj)
    x = to_pixels(planes)
    for block in outlookers:
        x = residual_block(block, x, _outlook_attention, _mlp, size_of(planes))
    yield x

    planes = convolve(to_planes(x), downsample.proj)
    size, positions = size_of(planes), x.graph.constant(volo.pos_embed)
    x = to_pixels(planes) + resize_pixels(positions, size, mode="cubic")
    for stage in transformers:
        for block in stage:
            x = residual_block(block, x, _self_attention, _mlp, size)
        yield x


def _doubled(x: Value, upsample: Any) -> Value:
    """A 2x2 `ConvTranspose2d` with a stride of 2: a linear layer from one pixel to four."""
    four = linear(x, upsample.weight.permute(2, 3, 1, 0).flatten(0, 2), upsample.bias.repeat(4))
    two_rows = four.reshape(0, 0, 0, 2, -1).permute(0, 1, 3, 2, 4)
    return two_rows.reshape(0, x.length(1) * 2, -1, upsample.out_channels)


def pyramid_neck(neck: Any, maps: list[Value]) -> list[Value]:
    """`PyramidNeck.forward`, on (B, C, H, W) maps."""
    pyramid = []
    for level, x in enumerate(maps):
        x = layer_norm(to_pixels(x), neck.norms[level])
        planes = to_planes(_doubled(x, neck.upsamples[level]) if level < 2 else x)
        if level == 3:
            planes = planes.op("MaxPool", kernel_shape=(2, 2), strides=(2, 2))
        pyramid.append(planes)
    return pyramid
