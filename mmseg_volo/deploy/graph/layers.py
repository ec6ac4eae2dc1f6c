"""PyTorch's layers and functions as ONNX operators."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from mmseg_volo.deploy.graph.builder import Value
from mmseg_volo.layers import fused

Size = tuple[Value, Value]  # height and width


def to_planes(x: Value) -> Value:
    """(B, H, W, C) to (B, C, H, W)."""
    return x.permute(0, 3, 1, 2)


def to_pixels(x: Value) -> Value:
    """(B, C, H, W) to (B, H, W, C)."""
    return x.permute(0, 2, 3, 1)


def size_of(planes: Value) -> Size:
    return planes.length(2), planes.length(3)


def linear(x: Value, weight: Tensor, bias: Tensor | None = None) -> Value:
    """`F.linear`."""
    product = x @ weight.t()
    return product if bias is None else product + bias


def project(x: Value, layer: nn.Linear) -> Value:
    return linear(x, layer.weight, layer.bias)


def layer_norm(x: Value, norm: nn.LayerNorm) -> Value:
    return x.op("LayerNormalization", norm.weight, norm.bias, epsilon=norm.eps)


def folded(conv: Any, norm: nn.Module | None) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one convolution that equals `conv` followed by a BatchNorm."""
    if norm is None:
        return conv.weight, conv.bias
    weight, shift = fused.folded(conv.weight, norm)
    if conv.bias is None:
        return weight, shift
    return weight, shift + fused.folded(conv.bias, norm)[0]


def convolve(planes: Value, conv: Any, norm: nn.Module | None = None) -> Value:
    """`conv`, and then the BatchNorm if there is one."""
    weight, bias = folded(conv, norm)
    return planes.op(
        "Conv",
        *([weight] if bias is None else [weight, bias]),
        kernel_shape=conv.kernel_size,
        strides=conv.stride,
        pads=conv.padding * 2,
        dilations=conv.dilation,
        group=conv.groups,
    )


def resize(planes: Value, size: Size, align_corners: bool = False, mode: str = "linear") -> Value:
    """`F.interpolate` of (B, C, H, W). `mode` is "linear" or "cubic"."""
    places = "align_corners" if align_corners else "half_pixel"
    how = dict(axes=(2, 3), mode=mode, coordinate_transformation_mode=places)
    return planes.op("Resize", None, None, planes.join(*size), **how)


def in_pooling_cell(pixel: Any, length: Any, cell: Any, cells: Any) -> Any:
    """Whether adaptive pooling of `length` pixels to `cells` counts this pixel in this cell."""
    return ((pixel + 1) * cells > cell * length) & (pixel * cells < (cell + 1) * length)


def pooling_matrix(length: Value, cells: Value) -> Value:
    """(cells, length): what adaptive average pooling does to one axis."""
    cell, pixel = cells.arange().unsqueeze(1), length.arange()
    inside = in_pooling_cell(pixel, length, cell, cells).to_float()
    return inside / inside.op("ReduceSum", [1])


def residual_block(
    block: Any, x: Value, attention: Callable[..., Value], mlp: Callable[..., Value], *context: Any
) -> Value:
    """`Block.forward`. Both branches are called as `branch(module, x, *context)`."""
    x = x + attention(block.attn, layer_norm(x, block.norm1), *context)
    return x + mlp(block.mlp, layer_norm(x, block.norm2), *context)
