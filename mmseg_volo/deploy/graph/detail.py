"""The small convolutional backbone and the detail head as ONNX operators, on (B, C, H, W) maps."""

from collections.abc import Iterator
from typing import Any

from mmseg_volo.deploy.graph.builder import Value
from mmseg_volo.deploy.graph.layers import convolve, resize, size_of, to_pixels


def _unit(module: Any, x: Value) -> Value:
    return convolve(x, module.conv, module.norm).op("Relu")


def _stage(stage: Any, x: Value) -> Value:
    x = _unit(stage.halve, x)
    for block in stage.blocks:
        x = x + _unit(block, x)
    return x


def convnet_stages(network: Any, x: Value) -> Iterator[Value]:
    """`ConvNet.stages`, which gives (B, H, W, C) maps."""
    for stage in network.layers:
        x = _stage(stage, x)
        yield to_pixels(x)


def detail_head(head: Any, maps: list[Value], image: Value) -> list[Value]:
    """`DetailHead.forward`."""
    height, width = size_of(image)
    below, right = height.op("Mod", 2), width.op("Mod", 2)
    x, levels = image.op("Pad", image.join(0, 0, 0, 0, 0, 0, below, right)), []
    for stage in head.details:
        levels.append(x := _stage(stage, x))
    levels += [maps[index] for index in head.in_index]
    x = levels.pop()
    for step, fine in zip(head.refinements, reversed(levels)):
        enlarged = resize(convolve(x, step.from_coarse), size_of(fine))
        x = _unit(step.mix, enlarged + (convolve(fine, step.from_fine) if step.from_fine else fine))
    logits = convolve(x, head.conv_seg).op("DepthToSpace", blocksize=2, mode="CRD")
    return [logits.narrow(2, 0, height).narrow(3, 0, width)]
