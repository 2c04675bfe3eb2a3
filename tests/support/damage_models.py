"""Seeded damage to a model file of any format.

Most flipped bytes only break the file's framing. So most damage here is to its numbers, in a file that still parses:
that is what reaches operators and code generation.
"""

import json
import math
import random
import struct
import tempfile
from pathlib import Path

import numpy as np
import onnx

from ulna import archive, formats

NUMBERS = (0, 1, 2, 3, 5, -1, -2, 7, 64, 255, 1000, 2**15, 2**16 + 1, 2**20, 2**24, 2**30, 2**31 - 1, -(2**31))
WIDE_NUMBERS = (*NUMBERS, 2**31, 2**32, 2**40, 2**63 - 1, -(2**63))
REALS = (0.0, -1.0, 0.5, 1e-40, 1e-20, 1e4, 1e20, 3e38, math.inf, -math.inf, math.nan)
LARGEST_INPUT = 1 << 22


def damaged(data, seed):
    chance = random.Random(seed)
    if chance.random() < 0.1:
        return _with_other_bytes(data, chance)
    change = {"onnx": _with_other_fields, "ulna": _with_other_entries}.get(formats.identify(memoryview(data)))
    for _ in range(chance.choice((1, 1, 2, 3))):
        data = (change or _with_another_word)(data, chance)
    return data


def feed_for(model, intact):
    """The intact model's inputs where they still fit, and otherwise ones, so that a changed input is run too."""
    feed = {}
    for spec in model.inputs:
        array = intact.get(spec.name)
        own = array.shape if array is not None and array.ndim == len(spec.shape) else (2,) * len(spec.shape)
        shape = tuple(n if isinstance(n, int) else other for n, other in zip(spec.shape, own, strict=True))
        if array is not None and (array.dtype, array.shape) == (spec.dtype, shape):
            feed[spec.name] = array
        elif math.prod(filter(None, shape)) <= LARGEST_INPUT:
            feed[spec.name] = np.ones(shape, spec.dtype)
    return feed


def _with_other_bytes(data, chance):
    changed = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        changed[chance.randrange(len(data))] = chance.randrange(256)
    return bytes(changed[: chance.randrange(len(data))] if chance.random() < 0.2 else changed)


def _with_another_word(data, chance):
    """In a flatbuffer, offsets are multiples of four, so other small words are mostly sizes, indices and options."""
    words = np.frombuffer(data, "<i4", len(data) // 4)
    reals = words.view("<f4")
    integers = np.flatnonzero((words >= -4) & (words < 300) & ((words % 4 != 0) | (words < 9)))
    scales = np.flatnonzero((reals > 1e-6) & (reals < 100))
    if len(scales) and chance.random() < 0.15:
        at, word = chance.choice(scales), struct.pack("<f", chance.choice(REALS))
    else:
        at, word = chance.choice(integers), struct.pack("<i", chance.choice(NUMBERS))
    return data[: 4 * at] + word + data[4 * at + 4 :]


def _with_other_fields(data, chance):
    model = onnx.load_from_string(data)
    messages = list(_messages(model.graph))
    tensors = [message for message in messages if isinstance(message, onnx.TensorProto)]
    nodes = [message for message in messages if isinstance(message, onnx.NodeProto) and message.input]
    numbers = [
        (message, name)
        for message in messages
        for name in ("dim_value", "elem_type", "dims", *["i", "f", "ints", "floats"] * 4)
        if any(field.name == name and not field.message_type for field, _ in message.ListFields())
    ]
    way = chance.random()
    if way < 0.35 and tensors:
        tensor = chance.choice(tensors)
        if tensor.data_type in (1, 6, 7) and 0 < len(tensor.raw_data) < 4096:
            array = np.frombuffer(tensor.raw_data, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).copy()
            array[chance.randrange(len(array))] = chance.choice(
                {1: REALS, 6: NUMBERS, 7: WIDE_NUMBERS}[tensor.data_type]
            )
            tensor.raw_data = array.tobytes()
    elif way < 0.45 and nodes:
        names = ["", *(name for node in nodes for name in (*node.input, *node.output))]
        inputs = chance.choice(nodes).input
        inputs[chance.randrange(len(inputs))] = chance.choice(names)
    elif numbers:
        message, name = chance.choice(numbers)
        number = chance.choice(REALS if name[0] == "f" else range(25) if name == "elem_type" else WIDE_NUMBERS)
        if name.endswith("s"):
            getattr(message, name)[chance.randrange(len(getattr(message, name)))] = number
        else:
            setattr(message, name, number)
    return model.SerializeToString()


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for member in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(member)


def _with_other_entries(data, chance):
    """The checksum is made anew, as a faulty writer would make it."""
    document, arrays = archive.read(memoryview(data))
    document = json.loads(json.dumps(document))
    holder, key = chance.choice(list(_numbers(document["model"])) or [(document, "version")])
    old = holder[key]
    if isinstance(holder, list) and chance.random() < 0.1:
        holder[key : key + 1] = chance.choice(([], [old, old]))
    else:
        holder[key] = (
            not old if isinstance(old, bool) else chance.choice(WIDE_NUMBERS if isinstance(old, int) else REALS)
        )
    with tempfile.TemporaryDirectory() as folder:
        archive.write(path := Path(folder, "model.ulna"), document, arrays)
        return path.read_bytes()


def _numbers(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list) and key != "names":
            yield from _numbers(value)
        elif isinstance(value, int | float) and key != "index":
            yield holder, key
