"""Reading a .tflite flatbuffer into plain, checked records. No other module touches its offsets."""

from __future__ import annotations

import contextlib
import inspect
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import tflite

from ulna.errors import ModelError, UnsupportedError
from ulna.formats.translation import Layer
from ulna.graph import Element, Quantization, Source, TensorType, Value, require
from ulna.records import as_dtype


def enumeration(schema_enum: type) -> dict[int, str]:
    """The names of a schema enumeration, by value."""
    return {value: name for name, value in vars(schema_enum).items() if not name.startswith("_")}


_OPERATORS = enumeration(tflite.BuiltinOperator)
_TYPES = enumeration(tflite.TensorType)
_OPTIONS = enumeration(tflite.BuiltinOptions)
_EMPTY_TABLE = struct.pack("<IHHi", 8, 4, 4, 4)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """The generated accessors trust every offset, and fail in these ways on a wrong one."""
    try:
        yield
    except (struct.error, ValueError, TypeError, IndexError, OverflowError, AttributeError) as error:
        raise ModelError("the .tflite file is damaged or cut short") from error


def _vector(table: Any, name: str) -> list[Any]:
    return [] if getattr(table, f"{name}IsNone")() else getattr(table, f"{name}AsNumpy")().tolist()


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    index: int
    table: Any

    @cached_property
    def type(self) -> TensorType:
        """What the file claims. Raises `UnsupportedError` for strings and the like."""
        with _reading():
            name = _TYPES.get(self.table.Type(), f"number {self.table.Type()}").lower()
            if name in ("string", "resource", "variant", "int4", "complex128") or name.startswith("number"):
                raise UnsupportedError(f"the tensor {self.name!r} is of type {name}")
            dtype, shape = as_dtype(name), _vector(self.table, "Shape")
            return Element(dtype, self._quantization(len(shape)) if dtype.kind in "iu" else None).of_shape(shape)

    def _quantization(self, rank: int) -> Quantization | None:
        stored = self.table.Quantization()
        scales = _vector(stored, "Scale") if stored else []
        if not any(scales):
            return None
        # Converters leave scales of zero on dead channels, and a weight tensor's axis on its 1-D bias.
        scales = [scale or np.finfo(np.float32).tiny for scale in scales]
        return Quantization(scales, _vector(stored, "ZeroPoint") or 0, 0 if rank == 1 else stored.QuantizedDimension())


class StoredOperator:
    """The `content` of a layer."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def options(self, schema_table: Any) -> SimpleNamespace:
        """The fields of its options by their accessors' names. A file without options means the defaults."""
        with _reading():
            options = schema_table.GetRootAs(_EMPTY_TABLE)
            stored = self.table.BuiltinOptions()
            if stored and _OPTIONS.get(self.table.BuiltinOptionsType()) == schema_table.__name__:
                options.Init(stored.Bytes, stored.Pos)
            fields = {}
            for name, member in vars(schema_table).items():
                if hasattr(schema_table, f"{name}AsNumpy"):
                    fields[name] = _vector(options, name)
                elif inspect.isfunction(member) and member.__code__.co_argcount == 1:
                    fields[name] = member(options)
            return SimpleNamespace(**fields)


class Subgraph:
    def __init__(self, file: File, index: int, table: Any) -> None:
        self.file, self.index, self._table = file, index, table
        self._tensors: dict[int, StoredTensor] = {}
        self.inputs: list[int] = _vector(table, "Inputs")
        self.outputs: list[int] = _vector(table, "Outputs")
        self.layers = [self._layer(position) for position in range(table.OperatorsLength())]

    def _layer(self, position: int) -> Layer[int]:
        table = self._table.Operators(position)
        inputs, outputs = ([None if key == -1 else key for key in _vector(table, f)] for f in ("Inputs", "Outputs"))
        name = self.tensor(outputs[0]).name if outputs and outputs[0] is not None else ""
        source = Source(name, self.file.operator_name(table.OpcodeIndex()), position)
        return Layer(source, inputs, outputs, StoredOperator(table))

    def tensor(self, index: int) -> StoredTensor:
        if index not in self._tensors:
            with _reading():
                require(0 <= index < self._table.TensorsLength(), f"there is no tensor {index}")
                table = self._table.Tensors(index)
                self._tensors[index] = StoredTensor(_text(table.Name()), index, table)
        return self._tensors[index]

    def constant(self, index: int) -> Value:
        tensor = self.tensor(index)
        with _reading():
            data, type = self.file.buffer(tensor.table.Buffer()), tensor.type
            if tensor.table.Sparsity():
                raise UnsupportedError(f"the tensor {tensor.name!r} is sparse")
            require(data or not type.size, f"the tensor {tensor.name!r} is read before anything writes it")
            require(len(data) >= type.static_bytes, f"the tensor {tensor.name!r} has too few bytes for {type}")
            array = np.frombuffer(data[: type.static_bytes], type.dtype).reshape(type.static_shape)
            return Value(type, tensor.name, index, data=np.require(array, requirements="A"))


class File:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        with _reading():
            self._model = tflite.Model.GetRootAs(data)
            require(self._model.Version() == 3, f"the .tflite schema version is {self._model.Version()}, not 3")

    def subgraph(self, index: int) -> Subgraph:
        with _reading():
            require(0 <= index < self._model.SubgraphsLength(), f"there is no subgraph {index}")
            return Subgraph(self, index, self._model.Subgraphs(index))

    def operator_name(self, index: int) -> str:
        require(index < self._model.OperatorCodesLength(), f"there is no operator code {index}")
        stored = self._model.OperatorCodes(index)
        # Old files have only the 8-bit field, and new ones cap it at 127. Slot 10 is the 32-bit field, read
        # directly because the package's accessor prefers the 8-bit one even where that is absent.
        wide = stored._tab.Offset(10)
        code = max(
            stored.DeprecatedBuiltinCode(),
            struct.unpack_from("<i", self.data, stored._tab.Pos + wide)[0] if wide else 0,
        )
        name = _OPERATORS.get(code, f"operator {code}")
        return _text(stored.CustomCode()) if name == "CUSTOM" else name

    def buffer(self, index: int) -> memoryview:
        require(index < self._model.BuffersLength(), f"there is no buffer {index}")
        stored = self._model.Buffers(index)
        if stored.Offset() > 1:  # Models over 2 GB keep their weights after the flatbuffer.
            return self.data[stored.Offset() : stored.Offset() + stored.Size()]
        return memoryview(b"") if stored.DataIsNone() else stored.DataAsNumpy().data
