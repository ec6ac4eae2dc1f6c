"""The fused heads as ONNX operators. Maps are (B, H, W, C) within them."""

from typing import Any

from mmcv.cnn import ConvModule
from torch import Tensor, nn

from mmseg_volo.deploy.graph.builder import Value, concatenate
from mmseg_volo.deploy.graph.layers import (
    Size,
    folded,
    linear,
    pooling_matrix,
    to_pixels,
    to_planes,
)
from mmseg_volo.deploy.graph.resizing import mix_axes, resize_matrix, resize_pixels
from mmseg_volo.deploy.graph.winograd import winograd_conv
from mmseg_volo.heads.fused import ends_in_batch_norm_relu
from mmseg_volo.layers.fused import can_fold

_WINOGRAD_CHANNELS = 256  # with fewer, its transforms cost more than it saves


def has_usual_layers(head: nn.Module) -> bool:
    """Whether each of its `ConvModule`s ends in a BatchNorm and a ReLU, as written here."""
    modules = (module for module in head.modules() if isinstance(module, ConvModule))
    return all(ends_in_batch_norm_relu(module) and can_fold(module.norm) for module in modules)


def _size(x: Value) -> Size:
    return x.length(1), x.length(2)


def _pointwise(module: Any, x: Value) -> Value:
    """A 1x1 `ConvModule`."""
    weight, bias = folded(module.conv, module.norm)
    return linear(x, weight.flatten(1), bias).op("Relu")


def _conv3x3(x: Value, weight: Tensor, bias: Any, is_large: bool) -> Value:
    """Winograd's kernel takes four times the room in the file, so only large maps get one."""
    if is_large and min(weight.shape[:2]) >= _WINOGRAD_CHANNELS:
        return winograd_conv(x, weight) + bias
    return to_pixels(to_planes(x).op("Conv", weight, bias, pads=(1, 1, 1, 1)))


def _shifted_resizings(length: Value, new_length: Value, align_corners: bool) -> list[Value]:
    """For each of a kernel's three taps along one axis, a (new_length, length) matrix."""
    matrix = resize_matrix(length, new_length, align_corners).pad(0, 1, 1)
    return [matrix.narrow(0, tap, new_length + tap) for tap in range(3)]


def _conv3x3_of_resized(x: Value, weight: Tensor, size: Size, align_corners: bool) -> Value:
    """Resize `x` to `size` and convolve it, mixing the channels while it is small."""
    height, width = _size(x)
    pixels = x.reshape(0, 1, -1, weight.shape[1])
    taps = pixels @ weight.permute(2, 1, 3, 0).flatten(2)  # (B, row tap, pixels, column tap * C)
    taps = taps.reshape(0, height * 3, width * 3, len(weight))
    rows = concatenate(_shifted_resizings(height, size[0], align_corners), 1)
    by_tap = [matrix.unsqueeze(2) for matrix in _shifted_resizings(width, size[1], align_corners)]
    return mix_axes(taps, rows, concatenate(by_tap, 2).reshape(0, -1))


def _merge(
    module: Any, maps: list[Value], widths: list[int], align_corners: bool, is_large: bool
) -> Value:
    """A 3x3 `ConvModule` on all maps, resized to the first one's size and concatenated."""
    weight, bias = folded(module.conv, module.norm)
    first, *rest = weight.split(widths, 1)
    total = _conv3x3(maps[0], first, bias, is_large)
    for x, part in zip(maps[1:], rest):
        total = total + _conv3x3_of_resized(x, part, _size(maps[0]), align_corners)
    return total.op("Relu")


def _average_pool(x: Value, cells: int) -> Value:
    rows, columns = (pooling_matrix(side, x.graph.constant([cells])) for side in _size(x))
    return mix_axes(x, rows, columns)


def _classified(head: Any, x: Value) -> list[Value]:
    return [to_planes(linear(x, head.conv_seg.weight.flatten(1), head.conv_seg.bias))]


def uper_head(head: Any, inputs: list[Value]) -> list[Value]:
    """`UPerHead.forward`, from and to (B, C, H, W) maps."""
    *finer, coarsest = (to_pixels(inputs[index]) for index in head.in_index)
    pooled = [
        _pointwise(conv, _average_pool(coarsest, pool.output_size))
        for pool, conv in head.psp_modules
    ]
    widths = [head.in_channels[-1]] + [head.channels] * len(pooled)
    align_corners = head.psp_modules.align_corners
    above = _merge(head.bottleneck, [coarsest, *pooled], widths, align_corners, is_large=False)
    levels = [above]
    for level, x in reversed(list(enumerate(finer))):
        lateral, smoothing = head.lateral_convs[level], head.fpn_convs[level]
        above = _pointwise(lateral, x) + resize_pixels(above, _size(x), head.align_corners)
        weight, bias = folded(smoothing.conv, smoothing.norm)
        levels.insert(0, _conv3x3(above, weight, bias, is_large=level < 2).op("Relu"))
    widths = [head.channels] * len(levels)
    merged = _merge(head.fpn_bottleneck, levels, widths, head.align_corners, is_large=True)
    return _classified(head, merged)


def segformer_head(head: Any, inputs: list[Value]) -> list[Value]:
    """`SegformerHead.forward`. Each map meets its slice of `fusion_conv` before it is upsampled."""
    maps = [
        _pointwise(conv, to_pixels(inputs[index])) for index, conv in zip(head.in_index, head.convs)
    ]
    weight, bias = folded(head.fusion_conv.conv, head.fusion_conv.norm)
    first, *rest = weight.flatten(1).chunk(len(maps), 1)
    total = linear(maps[0], first, bias)
    for x, part in zip(maps[1:], rest):
        total = total + resize_pixels(linear(x, part), _size(maps[0]), head.align_corners)
    return _classified(head, total.op("Relu"))
