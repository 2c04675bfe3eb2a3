"""Reading a .tflite flatbuffer into plain, checked records. No other module touches its offsets."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers
from flatbuffers.number_types import Uint8Flags, Uint32Flags, Uint64Flags

from ulna import limits
from ulna.errors import ModelError, UnsupportedError
from ulna.formats.external import ExternalFiles
from ulna.formats.tflite import blockwise, slots, weights
from ulna.formats.translation import Layer
from ulna.graph import Element, Quantization, Source, TensorType, Value, require
from ulna.records import Array, as_dtype


def enumeration(schema_enum: type) -> dict[int, str]:
    """The names of a schema enumeration, by value."""
    return {value: name for name, value in vars(schema_enum).items() if not name.startswith("_")}


_OPERATORS = enumeration(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
_TYPES = enumeration(tflite.TensorType) | {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_PACKED = {"int2": ("int8", 2), "int4": ("int8", 4), "uint4": ("uint8", 4)}
"""Types narrower than a byte, with the type that their constants are widened to, and their bits."""
_PLAIN = {"bool", "bfloat16", "complex64", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}
_OPTIONS = enumeration(tflite.BuiltinOptions)
_LATER_OPTIONS = enumeration(tflite.BuiltinOptions2)
_EMPTY_TABLE = struct.pack("<IHHi", 8, 4, 4, 4)

# What the schema has gained since the `tflite` package was generated: enumerations' values, and fields' numbers.
_BLOCKWISE, _DETAILS = 2, {1: "custom", 3: "multi-axis"}
_QUANT_SPEC = 5
_TENSOR_EXTERNAL_BUFFER = 10
_MODEL_GROUPS, _MODEL_EXTERNAL_BUFFERS = 8, 9
_GROUP_NAME = 0
_EXTERNAL_ID, _EXTERNAL_GROUP, _EXTERNAL_OFFSET, _EXTERNAL_LENGTH, _EXTERNAL_PACKING = range(5)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """The generated accessors trust every offset, and fail in these ways on a wrong one."""
    try:
        yield
    except (struct.error, ValueError, TypeError, LookupError, OverflowError, AttributeError, RecursionError) as error:
        raise ModelError("the .tflite file is damaged or cut short") from error


def _vector(table: Any, name: str) -> list[Any]:
    return [] if getattr(table, f"{name}IsNone")() else getattr(table, f"{name}AsNumpy")().tolist()


def _tables(table: Any, name: str) -> Iterator[Any]:
    return map(getattr(table, name), range(getattr(table, f"{name}Length")()))


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


@functools.cache
def _field_count(table_name: str) -> int:
    """Of a table as the `tflite` package knows it. Only the function that starts writing one tells."""
    counts: list[int] = []
    getattr(tflite, f"{table_name}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


@dataclass(frozen=True)
class StoredTensor:
    subgraph: Subgraph
    name: str
    index: int
    table: Any

    @cached_property
    def type_name(self) -> str:
        with reading():
            return _TYPES.get(self.table.Type(), f"number {self.table.Type()}").lower()

    @cached_property
    def content(self) -> memoryview:
        """A constant's bytes; empty for any other tensor."""
        with reading():
            if external := slots.number(self.table._tab, _TENSOR_EXTERNAL_BUFFER, Uint32Flags):
                return self.subgraph.file.external_buffer(external)
            return self.subgraph.file.buffer(self.table.Buffer()) if self.table.Buffer() else memoryview(b"")

    @cached_property
    def is_variable(self) -> bool:
        with reading():
            return bool(self.table.IsVariable())

    @cached_property
    def open_axes(self) -> tuple[int, ...]:
        """The axes that the file allows to have any extent."""
        with reading():
            signature = _vector(self.table, "ShapeSignature")[: self.table.ShapeLength()]
            return tuple(axis for axis, extent in enumerate(signature) if extent == -1)

    @cached_property
    def refusal(self) -> str | None:
        """Why Ulna has no type for this tensor, if that is so."""
        if not (self.type_name in _PLAIN or (self.type_name in _PACKED and self.content)):
            return f"a tensor of type {self.type_name} is not supported"
        with reading():
            if (stored := self.table.Quantization()) and (kind := stored.DetailsType()):
                if kind != _BLOCKWISE:
                    return f"{_DETAILS.get(kind, 'an unknown kind of')} quantization is not supported"
                if not self.content:
                    return "blockwise quantization is supported only for constants"
                if slots.first_present(stored.Details(), blockwise.FIELD_COUNT):
                    return "a blockwise quantization has a field that is newer than Ulna"
        return None

    @cached_property
    def blocks(self) -> blockwise.Blockwise | None:
        with reading():
            stored = self.table.Quantization()
            if not stored or stored.DetailsType() != _BLOCKWISE:
                return None
            return blockwise.Blockwise.read(stored.Details(), len(_vector(self.table, "Shape")))

    @cached_property
    def type(self) -> TensorType:
        """What the file claims, or float32 for blockwise weights. Raises `UnsupportedError` for strings and such."""
        if self.refusal:
            raise UnsupportedError(f"the tensor {self.name!r}: {self.refusal}")
        dtype = np.dtype(np.float32) if self.blocks else self._dtype
        with reading():
            shape = _vector(self.table, "Shape")
            limits.check_tensor(shape, dtype.itemsize)
            return Element(dtype, self._quantization(len(shape)) if dtype.kind in "iu" else None).of_shape(shape)

    def constant(self) -> Value:
        """Packed, sparse and blockwise weights arrive as plain arrays."""
        array = self.codes()
        if self.blocks:
            scales, zero_points = self.block_parameters(self.blocks)
            array = self.blocks.dequantize(array, scales, zero_points)
        return Value(self.type, self.name, self.index, data=array)

    def packed(self) -> Value | None:
        """A blockwise matrix, in the form that layers read without expanding it."""
        blocks = self.blocks
        return blocks.packed(self.codes(), *self.block_parameters(blocks), self._bits) if blocks else None

    def codes(self) -> Array:
        """A constant's stored values, one to an element."""
        with reading():
            shape, sparsity = self.type.static_shape, self.table.Sparsity()
            if sparsity:
                order, blocks = _vector(sparsity, "TraversalOrder"), _vector(sparsity, "BlockMap")
                levels = [_level(dimension) for dimension in _tables(sparsity, "DimMetadata")]
                return weights.densify(self._elements, shape, order, blocks, levels)
            require(self.content or 0 in shape, f"the tensor {self.name!r} is read before anything writes it")
            return self._elements(math.prod(shape)).reshape(shape)

    def block_parameters(self, blocks: blockwise.Blockwise) -> tuple[Array, Array | None]:
        """The scales, and any zero points."""
        scales = self.subgraph.tensor(blocks.scales).codes()
        offsets = self.subgraph.tensor(blocks.zero_points) if blocks.zero_points >= 0 else None
        if offsets and offsets.index == 0:  # Also the default, so it counts only if tensor 0 can be nothing else.
            is_meant = offsets.content and not offsets.blocks and blocks.scales and offsets.type.shape == scales.shape
            offsets = offsets if is_meant else None
        return scales, offsets.codes() if offsets else None

    @property
    def _dtype(self) -> np.dtype[Any]:
        return as_dtype(_PACKED[self.type_name][0] if self.type_name in _PACKED else self.type_name)

    @property
    def _bits(self) -> int:
        return _PACKED[self.type_name][1] if self.type_name in _PACKED else 8 * self._dtype.itemsize

    def _elements(self, count: int) -> Array:
        dtype, bits = self._dtype, self._bits
        require(8 * len(self.content) >= count * bits, f"the tensor {self.name!r} has too few bytes for {self.type}")
        if bits < 8:
            return weights.unpack(self.content, count, bits, dtype)
        if dtype.kind == "b":  # Kernels count on a true value being 1.
            return np.frombuffer(self.content, np.uint8, count) != 0
        return np.require(np.frombuffer(self.content, dtype, count), requirements="A")

    def _quantization(self, rank: int) -> Quantization | None:
        stored = self.table.Quantization()
        scales = _vector(stored, "Scale") if stored else []
        if not any(scales):
            return None
        # Converters leave scales of zero on dead channels, and a weight tensor's axis on its 1-D bias.
        scales = [scale or np.finfo(np.float32).tiny for scale in scales]
        return Quantization(scales, _vector(stored, "ZeroPoint") or 0, 0 if rank == 1 else stored.QuantizedDimension())


def _level(dimension: Any) -> weights.Level:
    def integers(kind: int, stored: Any) -> Array:
        vector = _INDEX_VECTORS[kind]()
        vector.Init(stored.Bytes, stored.Pos)
        return np.array(_vector(vector, "Values"), np.int64)

    if dimension.Format() == tflite.DimensionType.DENSE:
        return int(dimension.DenseSize())
    return (
        integers(dimension.ArraySegmentsType(), dimension.ArraySegments()),
        integers(dimension.ArrayIndicesType(), dimension.ArrayIndices()),
    )


class StoredOperator:
    """The `content` of a layer."""

    def __init__(self, subgraph: Subgraph, table: Any) -> None:
        self.subgraph, self.table = subgraph, table

    @property
    def intermediates(self) -> list[StoredTensor]:
        with reading():
            return [self.subgraph.tensor(index) for index in _vector(self.table, "Intermediates")]

    @property
    def custom_bytes(self) -> bytes:
        with reading():
            if (offset := self.table.LargeCustomOptionsOffset()) > 1:
                return bytes(self.subgraph.file.data[offset : offset + self.table.LargeCustomOptionsSize()])
            return bytes(_vector(self.table, "CustomOptions"))

    def custom_options(self) -> dict[str, Any]:
        """A custom operator's options, where they are a FlexBuffers map."""
        with reading():
            options = flexbuffers.Loads(data) if (data := self.custom_bytes) else {}
        require(isinstance(options, dict), "its custom options are not a map")
        return options

    @property
    def refusal(self) -> str | None:
        """An option that `options` would not show, since it is newer than the `tflite` package."""
        with reading():
            for kind, stored in self._stored_options():
                if kind == "FullyConnectedOptions" and slots.numbers(stored, _QUANT_SPEC, Uint8Flags):
                    return "the option quant_spec is not supported"
                known = _QUANT_SPEC + 1 if kind == "FullyConnectedOptions" else _field_count(kind)
                if (slot := slots.first_present(stored, known)) is not None:
                    return f"field {slot} of {kind} is newer than Ulna"
        return None

    def _stored_options(self) -> list[tuple[str, Any]]:
        """Each table of options that the operator has, with the name of its type."""
        unions = (
            (_OPTIONS.get(self.table.BuiltinOptionsType(), "NONE"), self.table.BuiltinOptions()),
            (_LATER_OPTIONS.get(self.table.BuiltinOptions2Type(), "NONE"), self.table.BuiltinOptions2()),
        )
        return [(kind, stored) for kind, stored in unions if stored and kind != "NONE"]

    def options(self, schema_table: Any) -> SimpleNamespace:
        """The fields of its options by their accessors' names. A file without options means the defaults."""
        with reading():
            options = schema_table.GetRootAs(_EMPTY_TABLE)
            for kind, stored in self._stored_options():
                if kind == schema_table.__name__:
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
        self.tensor_count: int = table.TensorsLength()
        self.inputs: list[int] = _vector(table, "Inputs")
        self.outputs: list[int] = _vector(table, "Outputs")
        self._require_tensors([*self.inputs, *self.outputs])

    @cached_property
    def layers(self) -> list[Layer[int]]:
        with reading():
            count = self._table.OperatorsLength()
            require(4 * count <= len(self.file.data), "the .tflite file is damaged or cut short")
            limits.NODES.check(count, "the model has {} nodes")
            return [self._layer(position) for position in range(count)]

    def _layer(self, position: int) -> Layer[int]:
        table = self._table.Operators(position)
        inputs, outputs = ([None if key == -1 else key for key in _vector(table, f)] for f in ("Inputs", "Outputs"))
        self._require_tensors([key for key in (*inputs, *outputs) if key is not None])
        name = self.tensor(outputs[0]).name if outputs and outputs[0] is not None else ""
        source = Source(name, self.file.operator_name(table.OpcodeIndex()), position)
        return Layer(source, inputs, outputs, StoredOperator(self, table))

    def _require_tensors(self, indices: list[int]) -> None:
        for index in indices:
            require(0 <= index < self.tensor_count, f"there is no tensor {index}")

    def tensor(self, index: int) -> StoredTensor:
        if index not in self._tensors:
            with reading():
                self._require_tensors([index])
                table = self._table.Tensors(index)
                self._tensors[index] = StoredTensor(self, _text(table.Name()), index, table)
        return self._tensors[index]


@dataclass(frozen=True)
class Signature:
    """An entry point: a subgraph, with a name for some of its tensors."""

    subgraph: int
    inputs: list[tuple[str, int]]
    outputs: list[tuple[str, int]]


class File:
    def __init__(self, data: memoryview, external: ExternalFiles | None = None) -> None:
        self.data, self._external = data, external
        with reading():
            self._model = tflite.Model.GetRootAs(data)
            require(self._model.Version() == 3, f"the .tflite schema version is {self._model.Version()}, not 3")
            self.subgraph_count: int = self._model.SubgraphsLength()

    def subgraph(self, index: int) -> Subgraph:
        with reading():
            require(0 <= index < self.subgraph_count, f"there is no subgraph {index}")
            return Subgraph(self, index, self._model.Subgraphs(index))

    def signatures(self) -> dict[str, Signature]:
        def names(stored: Any, side: str) -> list[tuple[str, int]]:
            return [(_text(entry.Name()), entry.TensorIndex()) for entry in _tables(stored, side)]

        with reading():
            return {
                _text(stored.SignatureKey()): Signature(
                    stored.SubgraphIndex(), names(stored, "Inputs"), names(stored, "Outputs")
                )
                for stored in _tables(self._model, "SignatureDefs")
            }

    def metadata(self, name: str) -> memoryview | None:
        """The buffer that the file lists under this name."""
        with reading():
            entries = (entry for entry in _tables(self._model, "Metadata") if _text(entry.Name()) == name)
            return next((self.buffer(entry.Buffer()) for entry in entries), None)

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

    def data_files(self) -> list[str]:
        """The files that hold external buffers."""
        with reading():
            return [slots.text(group, _GROUP_NAME) for group in slots.children(self._model._tab, _MODEL_GROUPS)]

    @cached_property
    def _external_buffers(self) -> dict[int, Any]:
        buffers = slots.children(self._model._tab, _MODEL_EXTERNAL_BUFFERS)
        return {slots.number(stored, _EXTERNAL_ID, Uint32Flags): stored for stored in buffers}

    def external_buffer(self, id: int) -> memoryview:
        require(id in self._external_buffers, f"there is no external buffer {id}")
        stored = self._external_buffers[id]
        if (packing := slots.text(stored, _EXTERNAL_PACKING)) not in ("", "unpacked"):
            raise UnsupportedError(f"an external buffer has the packing {packing!r}, which is not supported")
        if not self._external:
            raise UnsupportedError("external buffers are read only by ulna.load, for layers that it translates at once")
        location = self.data_files()[slots.number(stored, _EXTERNAL_GROUP, Uint32Flags)]
        offset, length = (slots.number(stored, slot, Uint64Flags) for slot in (_EXTERNAL_OFFSET, _EXTERNAL_LENGTH))
        content = self._external.read(location)
        require(offset + length <= len(content), f"the file {location!r} is too short for external buffer {id}")
        return content[offset : offset + length]
