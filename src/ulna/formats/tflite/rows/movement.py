"""Operators that rearrange a tensor, or describe its shape."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tflite

from ulna.formats import parameters
from ulna.formats.tflite.rows.call import Call, activated, row
from ulna.graph import Shape, Value, require
from ulna.graph.dimensions import assume_equal, broadcast, product
from ulna.graph.rewrite import apply
from ulna.ops import layouts
from ulna.ops.movement import Broadcast, Pad, PadMode
from ulna.ops.windows import Padding


def as_output(call: Call, x: Value) -> Value:
    """The codes of x under the output's quantization: LiteRT moves them without looking at scales."""
    return layouts.reinterpret(x, call.result.quantization)


def _pairs(call: Call, position: int) -> Padding:
    widths = call.dimensions(position)
    require(len(widths) % 2 == 0, f"input {position} must hold pairs")
    return tuple(zip(widths[::2], widths[1::2], strict=True))


@row("RESHAPE")
def reshape(call: Call) -> Value:
    operand = call.optional(1)
    if operand and operand.rank == 1 and operand.dtype in (np.int32, np.int64):
        shape, is_stored = call.entries(1), bool(call.stored(1).content)
    else:
        shape, is_stored = call.options(tflite.ReshapeOptions).NewShape, True
        shape = [] if shape == [0] else shape  # Old converters wrote a scalar so.
    numbers = [entry for entry in shape if isinstance(entry, int)]
    if is_stored and numbers == shape and _was_frozen_for_one_item(call, numbers):
        shape = [numbers[0] * call.translator.batch, *numbers[1:]]
    return parameters.reshape(call.sizes, call[0], shape)


def _was_frozen_for_one_item(call: Call, shape: Sequence[int]) -> bool:
    """Whether a reshape now gets a batch along its first axis that its target shape does not allow for."""
    batch, x, stored = call.translator.batch, call[0], call.stored(0)
    if batch == 1 or not shape or shape[0] == -1 or not x.rank:
        return False
    leading = stored.type.shape[0] if stored.type.rank == x.rank else 1
    if x.shape[0] != leading * batch:
        return False
    # A converter that left the first axis open meant a -1 elsewhere to take it in.
    return 0 not in stored.open_axes if -1 in shape else product(shape) * batch == x.type.size


@row("SQUEEZE")
def squeeze(call: Call) -> Value:
    return layouts.squeeze(call[0], call.options(tflite.SqueezeOptions).SqueezeDims or None)


@row("EXPAND_DIMS")
def expand_dims(call: Call) -> Value:
    return layouts.expand_dims(call[0], call.integer(1))


@row("TRANSPOSE")
def transpose(call: Call) -> Value:
    return layouts.transpose(call[0], call.integers(1))


@row("DENSIFY")
def densify(call: Call) -> Value:
    """Sparse constants are dense once they are read."""
    return call[0]


@row("PAD", "PADV2")
def pad(call: Call) -> Value:
    x, fill = as_output(call, call[0]), call.optional(2)
    if not fill:
        return apply(Pad(_pairs(call, 1)), x)
    require(fill.dtype == x.dtype and fill.type.size == 1, f"cannot pad {x.type} with {fill.type}")
    if fill.data is not None:
        return apply(Pad(_pairs(call, 1), x.element.decode(fill.data).item()), x)
    padding, fill = _pairs(call, 1), layouts.reshape(as_output(call, fill), ())
    Pad(padding).infer(x.type)
    for axis, pair in enumerate(padding):
        before, after = (apply(Broadcast((*x.shape[:axis], width, *x.shape[axis + 1 :])), fill) for width in pair)
        x = x if pair == (0, 0) else layouts.concatenate([before, x, after], axis)
    return x


@row("MIRROR_PAD")
def mirror_pad(call: Call) -> Value:
    modes = {tflite.MirrorPadMode.REFLECT: PadMode.REFLECT, tflite.MirrorPadMode.SYMMETRIC: PadMode.SYMMETRIC}
    mode = call.options(tflite.MirrorPadOptions).Mode
    require(mode in modes, "the mode is neither REFLECT nor SYMMETRIC")
    return apply(Pad(_pairs(call, 1), mode=modes[mode]), call[0])


@row("CONCATENATION")
def concatenation(call: Call) -> Value:
    """LiteRT rescales uint8 inputs. It refuses int8 and int16 ones that would need it; Ulna rescales those too."""
    options, quantized = call.options(tflite.ConcatenationOptions), call.result.quantization
    parts = [x if quantized and x.element.quantization else as_output(call, x) for x in call.operands]
    return activated(layouts.concatenate(parts, options.Axis, call.result), options)


@row("PACK")
def pack(call: Call) -> Value:
    options = call.options(tflite.PackOptions)
    require(options.ValuesCount == len(call.inputs), f"it packs {len(call.inputs)} values, not {options.ValuesCount}")
    return layouts.stack([as_output(call, x) for x in call.operands], options.Axis)


@row("UNPACK")
def unpack(call: Call) -> list[Value]:
    x, axis = call[0], call.options(tflite.UnpackOptions).Axis
    count = len(call.declared)
    fits = assume_equal(x.shape[layouts.normalized_axis(axis, x.rank)], count)
    require(fits, f"cannot unpack axis {axis} of {x.type} into {count} outputs")
    return [layouts.squeeze(part, [axis]) for part in layouts.split(x, [1] * count, axis)]


@row("SPLIT")
def split(call: Call) -> list[Value]:
    return layouts.split(call[1], len(call.declared), call.integer(0))


@row("SPLIT_V")
def split_v(call: Call) -> list[Value]:
    x, axis = call[0], layouts.normalized_axis(call.integer(2), call[0].rank)
    return layouts.split(x, parameters.parts(call.sizes, call.entries(1), x.shape[axis]), axis)


@row("REVERSE_V2")
def reverse(call: Call) -> Value:
    return layouts.reverse(call[0], call.integers(1))


@row("TILE")
def tile(call: Call) -> Value:
    return layouts.tile(call[0], call.dimensions(1))


@row("BROADCAST_TO")
def broadcast_to(call: Call) -> Value:
    return apply(Broadcast(tuple(call.dimensions(1))), call[0])


@row("FILL")
def fill(call: Call) -> Value:
    return apply(Broadcast(tuple(call.dimensions(0))), layouts.reshape(call[1], ()))


@row("SPACE_TO_DEPTH")
def space_to_depth(call: Call) -> Value:
    return layouts.space_to_depth(call[0], call.options(tflite.SpaceToDepthOptions).BlockSize)


@row("DEPTH_TO_SPACE")
def depth_to_space(call: Call) -> Value:
    return layouts.depth_to_space(call[0], call.options(tflite.DepthToSpaceOptions).BlockSize)


@row("SPACE_TO_BATCH_ND")
def space_to_batch(call: Call) -> Value:
    return layouts.space_to_batch(as_output(call, call[0]), call.integers(1), _pairs(call, 2))


@row("BATCH_TO_SPACE_ND")
def batch_to_space(call: Call) -> Value:
    return layouts.batch_to_space(call[0], call.integers(1), _pairs(call, 2))


def _sizes(call: Call, extents: Shape | int) -> Value:
    require(call.result.dtype in (np.int32, np.int64), f"sizes must be int32 or int64, not {call.result.dtype}")
    return call.sizes.of_shape(extents, call.result.dtype)


@row("SHAPE")
def shape(call: Call) -> Value:
    return _sizes(call, call[0].shape)


@row("RANK")
def rank(call: Call) -> Value:
    return _sizes(call, call[0].rank)


@row("BROADCAST_ARGS")
def broadcast_args(call: Call) -> Value:
    return _sizes(call, broadcast(tuple(call.dimensions(0)), tuple(call.dimensions(1))))
