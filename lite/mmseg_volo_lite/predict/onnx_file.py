"""The little of ONNX's file format that is needed to load an export for windows of any size."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

QUERY_OUTPUTS = ("query_masks", "query_classes")  # a head with queries has these for `scores`

# Field numbers in onnx.proto.
_GRAPH, _METADATA = 7, 14  # of a model
_NODE, _INPUT, _OUTPUT = 1, 11, 12  # of a graph
_NAMES = {_NODE: 3, _OUTPUT: 1}  # the field that holds the name of each
_TYPE, _TENSOR_TYPE, _SHAPE = 2, 1, 2  # the way from an input to its shape

_VARINT, _SIZED = 0, 2  # the kinds of field that these messages have


class _Field(NamedTuple):
    number: int
    content: memoryview
    whole: memoryview  # with its header


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("it is cut short")


def _fields(message: memoryview) -> Iterator[_Field]:
    start = 0
    while start < len(message):
        tag, content_start = _read_varint(message, start)
        value, end = _read_varint(message, content_start)
        if tag & 7 == _SIZED:
            content_start, end = end, end + value
        elif tag & 7 != _VARINT:
            raise ValueError("it is no ONNX model")
        if end > len(message):
            raise ValueError("it is cut short")
        yield _Field(tag >> 3, message[content_start:end], message[start:end])
        start = end


def _first(message: memoryview, *numbers: int) -> memoryview:
    """The content of a field, or of a field within it. Empty if there is none."""
    for number in numbers:
        found = (field.content for field in _fields(message) if field.number == number)
        message = next(found, message[:0])
    return message


def _header(number: int, length: int) -> bytes:
    header = [number << 3 | _SIZED]
    while length >= 128:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes([*header, length])


def _field(number: int, content: bytes) -> bytes:
    return _header(number, len(content)) + content


def _float_tensor(name: str) -> bytes:
    """The declaration of a float32 input with four axes of any length."""
    holds_floats, free_axis = bytes([1 << 3 | _VARINT, 1]), _field(1, b"")
    tensor_type = holds_floats + _field(_SHAPE, free_axis * 4)
    return _field(1, name.encode()) + _field(_TYPE, _field(_TENSOR_TYPE, tensor_type))


def fingerprint(graph: bytes | memoryview, any_size: bool) -> dict[str, str]:
    """The metadata by which a loader knows that a serialised graph is the exported one."""
    crc = f"{zlib.crc32(graph):08x}"
    return {"checksum": f"{len(graph)}:{crc}"} | ({"any_size": crc} if any_size else {})


class OnnxFile:
    """A model's bytes. Raises `ValueError` if they are none."""

    def __init__(self, content: bytes) -> None:
        self._fields = list(_fields(memoryview(content)))
        self._graph = _first(memoryview(content), _GRAPH)
        if not self._graph:
            raise ValueError("it is no ONNX model")
        entries = (field.content for field in self._fields if field.number == _METADATA)
        self.metadata = {str(_first(e, 1), "utf-8"): str(_first(e, 2), "utf-8") for e in entries}
        self._found = fingerprint(self._graph, any_size=True)

    def input_shape(self) -> list[int]:
        """As declared, with 0 for a free axis."""
        axes = _fields(_first(self._graph, _INPUT, _TYPE, _TENSOR_TYPE, _SHAPE))
        return [_read_varint(_first(axis.content, 1) or memoryview(b"\0"), 0)[0] for axis in axes]

    def takes_any_size(self) -> bool:
        """Whether export found so, and no tool has changed the graph since."""
        return self.metadata.get("any_size") == self._found["any_size"]

    def is_damaged(self) -> bool:
        """Whether the graph has other bytes at the same length. A tool's rewriting changes both."""
        exported = self.metadata.get("checksum", "")
        return exported.startswith(f"{len(self._graph)}:") and exported != self._found["checksum"]

    def for_any_size(self) -> bytes:
        """The model without its input's declared size, and without the work for `logits`."""
        graph: list[bytes | memoryview] = []
        for field in _fields(self._graph):
            name = _first(field.content, _NAMES[field.number]) if field.number in _NAMES else b""
            if name[:6] != b"logits" and field.number != _INPUT:
                graph.append(field.whole)
        graph.append(_field(_INPUT, _float_tensor("image")))
        others = [field.whole for field in self._fields if field.number != _GRAPH]
        return b"".join([*others, _header(_GRAPH, sum(map(len, graph))), *graph])
