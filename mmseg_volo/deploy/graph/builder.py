"""Writing ONNX operators as Python expressions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

OPSET = 20
END = 2**31 - 1  # as the stop of a slice


class Graph:
    """Nodes and weights, in the order of writing. Asking twice for one result writes it once."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.prefix = ""  # of the names of new results
        self._written: dict[tuple, list[Value]] = {}
        self._constants: dict[tuple, Value] = {}

    def constant(self, content: Any) -> Value:
        """A tensor, array, list or number. Floats become float32, and integers int64."""
        if isinstance(content, Value):
            return content
        array = np.asarray(content.detach() if isinstance(content, Tensor) else content)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = Value(self, f"constant{len(self.weights)}")
            self.weights.append(numpy_helper.from_array(array, self._constants[key].name))
        return self._constants[key]

    def exact(self, content: Any) -> Value:
        """A constant that must not be rounded: quantisers of weights do not see it as one."""
        return self.constant(content).op("Identity")

    def write(self, operator: str, *inputs: Any, outputs: int = 1, **settings: Any) -> list[Value]:
        """The results of one node. An input of None is left out."""
        names = ["" if x is None else self.constant(x).name for x in inputs]
        key = (operator, *names, repr(settings))
        if key not in self._written:
            name = f"{self.prefix}{operator}{len(self.nodes)}"
            results = [f"{name}.{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(operator, names, results, name, **settings))
            self._written[key] = [Value(self, result) for result in results]
        return self._written[key]

    def rename(self, value: Value, name: str) -> None:
        """Offer `value` under `name` too."""
        self.nodes.append(helper.make_node("Identity", [value.name], [name], name))


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. A length is an int64 tensor of one element."""

    graph: Graph
    name: str

    def op(self, operator: str, *others: Any, **settings: Any) -> Value:
        """The result of an ONNX operator whose first input is this tensor."""
        return self.graph.write(operator, self, *others, **settings)[0]

    def __add__(self, other: Any) -> Value:
        return self.op("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self.op("Div", other)

    __floordiv__ = __truediv__  # ONNX divides integers to an integer

    def __matmul__(self, other: Any) -> Value:
        return self.op("MatMul", other)

    def __lt__(self, other: Any) -> Value:
        return self.op("Less", other)

    def __gt__(self, other: Any) -> Value:
        return self.op("Greater", other)

    def __and__(self, other: Any) -> Value:
        return self.op("And", other)

    def to_float(self) -> Value:
        return self.op("Cast", to=onnx.TensorProto.FLOAT)

    def to_integer(self) -> Value:
        return self.op("Cast", to=onnx.TensorProto.INT64)

    def length(self, axis: int) -> Value:
        return self.op("Shape", start=axis, end=axis + 1)

    def join(self, *lengths: Value | int) -> Any:
        """A list of lengths, as operators take it."""
        if all(isinstance(length, int) for length in lengths):
            return lengths
        parts = ([length] if isinstance(length, int) else length for length in lengths)
        return self.graph.write("Concat", *parts, axis=0)[0]

    def reshape(self, *lengths: Value | int) -> Value:
        """As in NumPy, but 0 keeps the length of the axis in that place."""
        return self.op("Reshape", self.join(*lengths))

    def permute(self, *axes: int) -> Value:
        return self.op("Transpose", perm=axes)

    def unsqueeze(self, *axes: int) -> Value:
        return self.op("Unsqueeze", axes)

    def take(self, index: Any, axis: int) -> Value:
        return self.op("Gather", index, axis=axis)

    def narrow(self, axis: int, start: int, stop: Value | int) -> Value:
        return self.op("Slice", [start], self.join(stop), [axis])

    def pad(self, axis: int, before: int, after: Value | int) -> Value:
        """With zeros. Never right after `permute`: ONNX Runtime breaks that pair as it loads."""
        return self.op("Pad", self.join(before, after), None, [axis])

    def split(self, axis: int, *lengths: Value | int) -> list[Value]:
        if len(lengths) == 1:
            return [self]
        return self.graph.write("Split", self, self.join(*lengths), outputs=len(lengths), axis=axis)

    def arange(self) -> Value:
        """0, 1, 2 and so on, up to this length."""
        return self.graph.write("Range", 0, self.op("Squeeze"), 1)[0]


def concatenate(values: list[Value], axis: int) -> Value:
    return values[0].op("Concat", *values[1:], axis=axis)
