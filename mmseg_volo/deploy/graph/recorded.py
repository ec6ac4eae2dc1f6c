"""Networks that are not ours, recorded by PyTorch's exporter."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from mmseg_volo.deploy.graph.builder import OPSET, Value
from mmseg_volo.deploy.graph.layers import in_pooling_cell
from mmseg_volo.heads.detail import DetailHead, MapsOfImage
from mmseg_volo.heads.mask2former.head import FusedMask2FormerHead


class Part(nn.Module):
    """A backbone, neck, head or whole segmentor, as a function from maps to a list of maps."""

    def __init__(self, network: nn.Module, *, takes_image: bool) -> None:
        super().__init__()
        self.network, self.takes_image = network, takes_image

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        if isinstance(self.network, DetailHead):  # the image comes last
            return [self.network(MapsOfImage.of(maps[:-1], maps[-1]))]
        if isinstance(self.network, FusedMask2FormerHead):
            return list(self.network.queries(maps))
        result = self.network(maps[0] if self.takes_image else tuple(maps))
        return [result] if isinstance(result, Tensor) else list(result)


class _AveragePool(nn.Module):
    """`nn.AdaptiveAvgPool2d` as two matrix products. The exporter fixes that layer to one size."""

    def __init__(self, cells: int) -> None:
        super().__init__()
        self.cells = cells

    def _matrix(self, length: int) -> Tensor:
        cell, pixel = torch.arange(self.cells)[:, None], torch.arange(length)
        inside = in_pooling_cell(pixel, length, cell, self.cells).float()
        return inside / inside.sum(1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        return self._matrix(x.shape[2]) @ (x @ self._matrix(x.shape[3]).t())


def _with_pools_for_any_size(part: Part) -> Part:
    part = deepcopy(part)
    for name, layer in list(part.named_modules()):
        if type(layer) is nn.AdaptiveAvgPool2d and isinstance(layer.output_size, int):
            part.set_submodule(name, _AveragePool(layer.output_size))
    return part


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports at length on its own steps."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels):
            logger.setLevel(level)


def record(part: Part, inputs: list[Value], examples: list[Tensor], any_size: bool) -> list[Value]:
    """Add `part` to the graph of `inputs`. Unless `any_size`, it suits only the examples' sizes."""
    free_axes: Any = dict.fromkeys((0, 2, 3) if any_size else (0,), torch.export.Dim.AUTO)
    if any_size:
        part = _with_pools_for_any_size(part)
    with _quietly():
        program = torch.onnx.export(
            part.eval(),
            ([example.clone(memory_format=torch.contiguous_format) for example in examples],),
            dynamic_shapes=([free_axes] * len(examples),),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    graph = inputs[0].graph
    recorded = onnx.compose.add_prefix_graph(program.model_proto.graph, f"part{len(graph.nodes)}/")
    for value, declared in zip(inputs, recorded.input, strict=True):
        graph.rename(value, declared.name)
    graph.nodes += recorded.node
    graph.weights += recorded.initializer
    return [Value(graph, output.name) for output in recorded.output]
