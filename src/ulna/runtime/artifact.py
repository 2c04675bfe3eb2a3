"""The file of a compiled model, whether in the cache or from `ulna.compile`.

It is a header, the model's arrays, and then a JSON document that says what they are. Weights are written as they are
packed and read from the mapping, so neither side holds them twice, and processes share them.
"""

from __future__ import annotations

import json
import math
import os
import struct
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ulna import system
from ulna.errors import ModelError
from ulna.records import Array, as_dtype, decode, encode
from ulna.runtime.abi import ALIGNMENT, aligned

MAGIC = b"\x89Ulna compiled\r\n"
_HEADER = struct.Struct("<16sQQI28x")
"""The magic, where the document starts, the file's length, and the CRC of all that follows."""
_CHUNK_BYTES = 1 << 18


class Artifact(NamedTuple):
    item: Any
    constants: Array
    """All the bytes, from which the offsets that `ConstantPool.add` gave count."""


class ConstantPool:
    """The arrays of one model, each stored once. They go straight to the file if there is one."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        self.size, self._file, self._checksum = _HEADER.size, file, 0
        self._held: dict[int, Array] = {}
        self._offsets: dict[tuple[int, int], list[int]] = {}
        if file:
            file.write(bytes(_HEADER.size))

    def add(self, array: Array) -> int:
        """Its offset. The array must not change afterwards."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        similar = self._offsets.setdefault((len(data), zlib.crc32(data[:: len(data) // 1021 | 1].tobytes())), [])
        offset = next((offset for offset in similar[-4:] if self._holds(offset, data)), None)
        if offset is None:
            similar.append(offset := self._append(data))
        return offset

    def _append(self, data: Array) -> int:
        offset, self.size = self.size, self.size + aligned(len(data))
        if self._file:
            for part in (data.data, bytes(-len(data) % ALIGNMENT)):
                self._file.write(part)
                self._checksum = zlib.crc32(part, self._checksum)
        elif len(data):
            self._held[offset] = data
        return offset

    def _holds(self, offset: int, data: Array) -> bool:
        if not self._file:
            return not len(data) or self._held[offset].data == data.data
        self._file.flush()
        chunks = ((start, data[start : start + _CHUNK_BYTES].tobytes()) for start in range(0, len(data), _CHUNK_BYTES))
        return all(os.pread(self._file.fileno(), len(chunk), offset + start) == chunk for start, chunk in chunks)

    def constants(self) -> Array:
        """All that has been added, in one piece. Nothing more may be."""
        if self._file:
            self._file.flush()
            return np.asarray(system.Pages.of_file(self._file.fileno(), self.size))
        content = np.asarray(system.Pages.blank(self.size))
        while self._held:  # Each is let go as it is copied.
            offset, data = self._held.popitem()
            content[offset : offset + len(data)] = data
        content.flags.writeable = False
        return content

    def finish(self, item: Any, label: Any = None) -> Artifact:
        """Add the item, and give it back as a reader would get it. `label` is plain JSON that is read before it."""
        arrays: list[Array] = []
        document = {"label": label, "item": encode(item, arrays)}
        document["arrays"] = [(self.add(array), array.dtype.name, array.shape) for array in arrays]
        text = json.dumps(document, separators=(",", ":")).encode()
        start = self._append(np.frombuffer(text.ljust(aligned(len(text))), np.uint8))
        if self._file:
            self._file.seek(0)
            self._file.write(_HEADER.pack(MAGIC, start, self.size, self._checksum))
        return _decoded(json.loads(text), self.constants())


def in_memory(make: Callable[[ConstantPool], Any]) -> Artifact:
    pool = ConstantPool()
    return pool.finish(make(pool))


def read(file: BinaryIO, accept: Callable[[Any], object] = lambda label: None) -> Artifact:
    """`accept` sees the label of a whole file before its item is decoded, and may raise."""
    header = file.read(_HEADER.size)
    if not header.startswith(MAGIC):
        raise ModelError("it is not a compiled model")
    _, start, size, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
    if (length := os.fstat(file.fileno()).st_size) != size or not start < size:
        raise ModelError(f"it is damaged or cut short: it has {length:,} bytes")
    # Through a small buffer, since pages that a mapping has touched would count as this process's.
    found, chunk = 0, memoryview(bytearray(_CHUNK_BYTES))
    while count := file.readinto(chunk):  # type: ignore[attr-defined]
        found = zlib.crc32(chunk[:count], found)
    try:
        if found != checksum or any(header[-28:]):
            raise ValueError("its checksum does not match")
        document = json.loads(os.pread(file.fileno(), size - start, start))
    except ValueError as error:
        raise ModelError(f"it is damaged: {error}") from error
    accept(document["label"])
    return _decoded(document, np.asarray(system.Pages.of_file(file.fileno(), size)))


def _decoded(document: dict[str, Any], content: Array) -> Artifact:
    arrays = [
        content[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)
        for offset, name, shape in document["arrays"]
        for dtype in [as_dtype(name)]
    ]
    return Artifact(decode(document["item"], arrays), content)
