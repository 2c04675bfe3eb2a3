"""Writing small .armnn files. Tags and slots are spelled out here, and nothing uses Ulna."""

import itertools
from dataclasses import dataclass

import flatbuffers
import numpy as np

TAGS = {
    "Activation": 1,
    "Addition": 2,
    "Constant": 5,
    "Convolution2d": 6,
    "DepthwiseConvolution2d": 7,
    "FullyConnected": 8,
    "Input": 9,
    "Output": 11,
    "Permute": 12,
    "Pooling2d": 13,
    "Pad": 22,
    "StridedSlice": 28,
    "Mean": 30,
    "Splitter": 33,
    "QuantizedLstm": 36,
    "Concat": 41,
    "TransposeConvolution2d": 44,
    "Abs": 47,
    "StandIn": 54,
    "ElementwiseUnary": 55,
    "Transpose": 56,
    "Cast": 62,
    "UnidirectionalSequenceLstm": 64,
    "BatchMatMul": 69,
    "ElementwiseBinary": 70,
    "ReverseV2": 71,
    "ScatterNd": 73,
}
_DATA_TYPES = {"float16": 0, "float32": 1, "int32": 3, "bool": 4, "uint8": 6, "int16": 7, "int8": 8, "int64": 10}
byte, uint, real = np.uint8, np.uint32, np.float32


def uints(*numbers):
    return np.array(numbers, np.uint32).ravel()


@dataclass
class Connection:
    layer: int
    slot: int = 0


def info(shape, dtype="float32", scale=1.0, offset=0, axis=0):
    """A TensorInfo. A table is a list of its slots, in which None is an absent field."""
    several = np.ndim(scale) > 0
    scales = np.float32(scale) if several else None
    return [
        uints(*shape),
        byte(_DATA_TYPES[dtype]),
        real(1 if several else scale),
        np.int32(offset),
        scales,
        uint(axis),
    ]


def tensor(values, dtype="float32", **quantization):
    array = np.array(values, dtype)
    return [
        info(array.shape, dtype, **quantization),
        byte(array.itemsize.bit_length()),
        [array.ravel().view(f"i{array.itemsize}")],
    ]


class Network:
    def __init__(self, *, old=False):
        self.old, self.layers, self.ids = old, [], {"Input": [], "Output": []}
        self._bindings = itertools.count(7)

    def add(self, type, inputs, outputs, *fields, name=None):
        """The connection of the layer's output, or a list of them. `fields` are its slots after the base."""
        index = len(self.layers)
        input_slots = tuple([uint(position), source] for position, source in enumerate(inputs))
        output_slots = tuple([uint(position), output] for position, output in enumerate(outputs))
        base = [uint(index), type.lower() if name is None else name, None, input_slots, output_slots]
        if type in self.ids:
            base = [base, np.int32(binding := next(self._bindings))]
            self.ids[type].append(index if self.old else binding)
        self.layers.append([byte(TAGS[type]), [base, *fields]])
        return Connection(index) if len(outputs) == 1 else [Connection(index, slot) for slot in range(len(outputs))]

    def input(self, type, name="x"):
        return self.add("Input", [], [type], name=name)

    def constant(self, values, dtype="float32", **quantization):
        stored = tensor(values, dtype, **quantization)
        return self.add("Constant", [], [stored[0]], stored)

    def pack(self, *outputs, name="y"):
        for position, output in enumerate(outputs):
            self.add("Output", [output], [], name=f"{name}{position or ''}")
        versions = None if self.old else [uint(1)] * 3
        builder = flatbuffers.Builder()
        builder.Finish(_write(builder, [tuple(self.layers), *map(np.int32, self.ids.values()), versions]))
        return bytes(builder.Output())


def _write(builder, item):
    if isinstance(item, str):
        return builder.CreateString(item)
    if isinstance(item, np.ndarray):
        return builder.CreateNumpyVector(item)
    inline = (type(None), np.generic, Connection)
    offsets = [None if isinstance(member, inline) else _write(builder, member) for member in item]
    if isinstance(item, tuple):
        builder.StartVector(4, len(item), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    builder.StartObject(len(item))
    for slot, (member, offset) in enumerate(zip(item, offsets, strict=True)):
        if isinstance(member, Connection):
            builder.Prep(4, 8)
            builder.PrependUint32(member.slot)
            builder.PrependUint32(member.layer)
            builder.PrependStructSlot(slot, builder.Offset(), 0)
        elif isinstance(member, np.generic):
            getattr(builder, f"Prepend{member.dtype.name.title()}Slot")(slot, member.item(), None)
        elif member is not None:
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    return builder.EndObject()
