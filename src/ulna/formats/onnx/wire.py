"""Taking the weights out of an ONNX file before protobuf parses it, which would copy them.

A large tensor is made to look like one with external data, which lies in the file itself. Only the few fields that
lead to tensors are entered. Whatever is damaged is passed on as it is, for protobuf to refuse.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto

OWN_FILE = "\0"
"""The location of such a tensor's data. No file has this name."""

_SMALLEST = 4096
"""In bytes. Shorter messages are left as they are."""
_DEEPEST = 100
"""Protobuf refuses messages that nest further."""
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
"""By the numbers of their fields."""
_FLOAT_DATA, _RAW_DATA = 4, 9
_VARINT, _DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}


def without_weights(data: memoryview) -> bytes:
    """The serialized model, with the place in `data` of each large tensor instead of its content."""
    return _message(data, 0, len(data), "model", 0)


def _message(data: memoryview, start: int, end: int, kind: str, depth: int) -> bytes:
    if kind == "tensor":
        return _tensor(data, start, end)
    pieces: list[bytes | memoryview] = []
    for number, head, first, last in _large_fields(data, start, end):
        if depth < _DEEPEST and (child := _CHILDREN[kind].get(number)):
            content = _message(data, first, last, child, depth + 1)
            pieces += data[start:head], _encoded(number << 3 | _DELIMITED), _encoded(len(content)), content
            start = last
    return b"".join([*pieces, data[start:end]])


def _tensor(data: memoryview, start: int, end: int) -> bytes:
    """Packed floats are the same bytes as raw data would be."""
    for number, head, first, last in _large_fields(data, start, end):
        if number in (_RAW_DATA, _FLOAT_DATA):
            tensor = TensorProto.FromString(b"".join([data[start:head], data[last:end]]))
            is_elsewhere = tensor.HasField("raw_data") or tensor.float_data or tensor.data_location
            if is_elsewhere or (number == _FLOAT_DATA and tensor.data_type != TensorProto.FLOAT):
                break
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": OWN_FILE, "offset": first, "length": last - first}.items():
                tensor.external_data.add(key=key, value=str(value))
            return tensor.SerializeToString()
    return bytes(data[start:end])


def _large_fields(data: memoryview, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number of each long field, where its tag starts, and where its content starts and ends."""
    while position < end:
        head = position
        tag, position = _varint(data, position, end)
        if tag & 7 == _DELIMITED:
            length, first = _varint(data, position, end)
            position = first + length
            if length >= _SMALLEST and position <= end:
                yield tag >> 3, head, first, position
        elif tag & 7 == _VARINT:
            position = _varint(data, position, end)[1]
        else:
            position += _FIXED_WIDTHS.get(tag & 7, end)


def _varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    """The number and the position after it, which lies beyond `end` if the number is damaged."""
    number = 0
    for position in range(start, min(start + 10, end)):
        number |= (data[position] & 127) << 7 * (position - start)
        if data[position] < 128:
            return number, position + 1
    return 0, end + 1


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
