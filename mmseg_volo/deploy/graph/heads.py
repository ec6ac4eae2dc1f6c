"""The fused heads as ONNX operators. Maps are (B, C, H, W)."""

from typing import Any

from mmcv.cnn import ConvModule
from torch import Tensor, nn

from mmseg_volo.deploy.graph.builder import Value, concatenate
from mmseg_volo.deploy.graph.layers import convolve, folded, pooling_matrix, resize, size_of
from mmseg_volo.heads.fused import ends_in_batch_norm_relu
from mmseg_volo.layers.fused import can_fold


def has_usual_layers(head: nn.Module) -> bool:
    """Whether each of its `ConvModule`s ends in a BatchNorm and a ReLU, as written here."""
    modules = (module for module in head.modules() if isinstance(module, ConvModule))
    return all(ends_in_batch_norm_relu(module) and can_fold(module.norm) for module in modules)


def _conv_module(module: Any, x: Value) -> Value:
    return convolve(x, module.conv, module.norm).op("Relu")


def _resize_and_shift(length: Value, new_length: Value, align_corners: bool) -> Value:
    """(new_length, 3 * length): resize a kernel's three taps along one axis, shift and sum them."""
    pixels = length.arange()
    identity = pixels.reshape(1, 1, -1, 1).op("Equal", pixels).to_float()
    matrix = resize(identity, (new_length, length), align_corners).reshape(-1, length).pad(0, 1, 1)
    return concatenate([matrix.narrow(0, tap, new_length + tap) for tap in range(3)], 1)


def _conv3x3_of_resized(x: Value, weight: Tensor, like: Value, align_corners: bool) -> Value:
    """Resize `x` to the size of `like` and convolve it, mixing the channels while it is small."""
    (height, width), (new_height, new_width) = size_of(x), size_of(like)
    taps = x.op("Conv", weight.permute(0, 2, 3, 1).flatten(0, 2)[..., None, None])
    taps = taps.reshape(0, 3 * len(weight), 3, height, width).permute(0, 1, 3, 2, 4)
    taps = taps.reshape(0, len(weight), height * 3, width * 3)
    wide = taps @ _resize_and_shift(width, new_width, align_corners).permute(1, 0)
    return _resize_and_shift(height, new_height, align_corners) @ wide


def _merge(module: Any, maps: list[Value], widths: list[int], align_corners: bool) -> Value:
    """A 3x3 `ConvModule` on all maps, resized to the first one's size and concatenated."""
    weight, bias = folded(module.conv, module.norm)
    first, *rest = weight.split(widths, 1)
    total = maps[0].op("Conv", first, bias, pads=(1, 1, 1, 1))
    for x, part in zip(maps[1:], rest):
        total = total + _conv3x3_of_resized(x, part, maps[0], align_corners)
    return total.op("Relu")


def _average_pool(x: Value, cells: int) -> Value:
    rows, columns = (pooling_matrix(side, x.graph.constant([cells])) for side in size_of(x))
    return rows @ (x @ columns.permute(1, 0))


def uper_head(head: Any, inputs: list[Value]) -> list[Value]:
    """`UPerHead.forward`."""
    *finer, coarsest = (inputs[index] for index in head.in_index)
    pooled = [
        _conv_module(conv, _average_pool(coarsest, pool.output_size))
        for pool, conv in head.psp_modules
    ]
    widths = [head.in_channels[-1]] + [head.channels] * len(pooled)
    above = _merge(head.bottleneck, [coarsest, *pooled], widths, head.psp_modules.align_corners)
    levels = [above]
    for x, lateral, conv in reversed([*zip(finer, head.lateral_convs, head.fpn_convs)]):
        above = _conv_module(lateral, x) + resize(above, size_of(x), head.align_corners)
        levels.insert(0, _conv_module(conv, above))
    merged = _merge(head.fpn_bottleneck, levels, [head.channels] * len(levels), head.align_corners)
    return [convolve(merged, head.conv_seg)]


def segformer_head(head: Any, inputs: list[Value]) -> list[Value]:
    """`SegformerHead.forward`. Each map meets its slice of `fusion_conv` before it is upsampled."""
    maps = [_conv_module(conv, inputs[index]) for index, conv in zip(head.in_index, head.convs)]
    weight, bias = folded(head.fusion_conv.conv, head.fusion_conv.norm)
    first, *rest = weight.chunk(len(maps), 1)
    total = maps[0].op("Conv", first, bias)
    for x, part in zip(maps[1:], rest):
        total = total + resize(x.op("Conv", part), size_of(maps[0]), head.align_corners)
    return [convolve(total.op("Relu"), head.conv_seg)]
