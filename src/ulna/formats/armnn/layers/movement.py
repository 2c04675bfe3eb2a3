"""Layers that make, rearrange or index tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ulna.formats.armnn.layers.call import Call, maps, relabelled, requantized
from ulna.formats.translation import known
from ulna.graph import Element, Quantization, Value, constant, require
from ulna.graph.dimensions import LARGEST_SIZE
from ulna.graph.rewrite import apply
from ulna.graph.types import FLOAT32
from ulna.ops import layouts
from ulna.ops.indexing import Gather, GatherND, Merge, ScatterND
from ulna.ops.movement import Broadcast, Pad, PadMode, Reshape

_MERGES = {
    "Update": Merge.UPDATE,
    "Add": Merge.ADD,
    "Sub": Merge.SUBTRACT,
    "Mul": Merge.MULTIPLY,
    "Max": Merge.MAXIMUM,
    "Min": Merge.MINIMUM,
}


def _copied(call: Call, x: Value) -> Value:
    """For the layers that copy bytes in Arm NN, and so never requantize."""
    return relabelled(x, call.result)


def _integers(x: Value) -> list[int]:
    require(x.dtype.kind == "i", f"expected integers, not {x.dtype}")
    return known(x).ravel().tolist()


def _filled(call: Call, value: float) -> Value:
    """Arm NN's shapes are fixed, so one that arrives at run time can only repeat the declared one."""
    shape = call.declared_shape if call[0].data is None else None
    shape = tuple(_integers(call[0])) if shape is None else shape
    require(math.prod(shape) <= LARGEST_SIZE, f"a tensor of shape {list(shape)} is too large")
    return apply(Broadcast(shape), constant(call.result.encode(value), call.result.quantization))


@maps("Constant")
def constant_layer(call: Call) -> Value:
    return relabelled(call.member("Value"), call.layer.outputs[0].element)


@maps("Fill")
def fill(call: Call) -> Value:
    return _filled(call, call.options.Value)


@maps("Shape")
def shape(call: Call) -> Value:
    return constant(np.array(call[0].type.static_shape, np.int32))


@maps("Rank")
def rank(call: Call) -> Value:
    return constant(np.int32(call[0].rank))


@maps("Reshape")
def reshape(call: Call) -> Value:
    return _copied(call, apply(Reshape(tuple(call.options.TargetShape)), call[0]))


@maps("Transpose")
def transpose(call: Call) -> Value:
    """Each mapping says where an output axis comes from."""
    return _copied(call, layouts.transpose(call[0], call.options.DimMappings))


@maps("Permute")
def permute(call: Call) -> Value:
    """Each mapping says where an input axis goes."""
    targets = list(call.options.DimMappings)
    require(sorted(targets) == list(range(call[0].rank)), f"{targets} does not permute the axes of {call[0].type}")
    return _copied(call, layouts.transpose(call[0], np.argsort(targets).tolist()))


@maps("BroadcastTo")
def broadcast_to(call: Call) -> Value:
    return apply(Broadcast(tuple(call.options.BroadcastToShape)), call[0])


@maps("Tile")
def tile(call: Call) -> Value:
    return layouts.tile(call[0], call.options.Multiples)


@maps("ReverseV2")
def reverse(call: Call) -> Value:
    return layouts.reverse(call[0], _integers(call[1]))


@maps("Pad")
def pad(call: Call) -> Value:
    """The value is a stored code, where Ulna's is a real number."""
    result, value = call.result, call.options.PadValue
    if result.quantization:
        value = float(result.decode(Element(result.dtype, Quantization(1)).encode(value)))
    padding = tuple((before, after) for before, after in call.options.PadList)
    return apply(Pad(padding, value, PadMode[call.options.PaddingMode.upper()]), requantized(call[0], result))


@maps("Slice")
def slice_layer(call: Call) -> Value:
    return _copied(call, _block(call[0], call.options.Begin, call.options.Size))


def _block(x: Value, origin: Sequence[int], size: Sequence[int], whole: Sequence[int] = ()) -> Value:
    require(len(origin) == len(size) == x.rank, f"a view of {x.type} needs {x.rank} coordinates and sizes")
    return layouts.slice_axes(x, {axis: (origin[axis], size[axis], 1) for axis in range(x.rank) if axis not in whole})


@maps("StridedSlice")
def strided_slice(call: Call) -> Value:
    options = call.options
    sliced = layouts.strided_slice(
        call[0],
        options.Begin,
        options.End,
        options.Stride,
        begin_mask=options.BeginMask,
        end_mask=options.EndMask,
        ellipsis_mask=options.EllipsisMask,
        new_axis_mask=options.NewAxisMask,
        shrink_axis_mask=options.ShrinkAxisMask,
    )
    return _copied(call, sliced)


@maps("Splitter")
def splitter(call: Call) -> list[Value]:
    origins, sizes = call.options.ViewOrigins, call.options.ViewSizes
    require(len(origins) == len(sizes), "each view needs an origin and a size")
    uncut = [axis for axis, starts in enumerate(zip(*origins, strict=False)) if not any(starts)]
    whole = uncut if call.resized or not call[0].type.is_static else ()
    return [_block(call[0], origin, size, whole) for origin, size in zip(origins, sizes, strict=True)]


@maps("Concat")
def concatenate(call: Call) -> Value:
    """Arm NN goes by the views' origins, which may be in any order and differ on several axes."""
    origins, parts = call.options.ViewOrigins, [requantized(part, call.result) for part in call.operands]
    require(
        parts and len(origins) == len(parts) and len({*map(len, origins), *(part.rank for part in parts)}) == 1,
        "each input needs an origin, with one coordinate for each axis",
    )

    def joined(views: list[tuple[Sequence[int], Value]], axis: int) -> Value:
        if axis == parts[0].rank:
            require(len(views) == 1, "two views have the same origin")
            return views[0][1]
        starts = sorted({origin[axis] for origin, _ in views})
        blocks = [joined([view for view in views if view[0][axis] == start], axis + 1) for start in starts]
        ends = list(itertools.accumulate((block.shape[axis] for block in blocks[:-1]), initial=0))
        fixed = not call.resized and all(block.type.is_static for block in blocks)
        require(starts == ends or not fixed, f"the views overlap or leave a gap along axis {axis}")
        return layouts.concatenate(blocks, axis) if len(blocks) > 1 else blocks[0]

    return joined(list(zip(origins, parts, strict=True)), 0)


@maps("Stack")
def stack(call: Call) -> Value:
    return layouts.stack([requantized(part, call.result) for part in call.operands], call.options.Axis)


@maps("ChannelShuffle")
def channel_shuffle(call: Call) -> Value:
    return layouts.channel_shuffle(call[0], call.options.NumGroups, call.options.Axis)


@maps("SpaceToDepth")
def space_to_depth(call: Call) -> Value:
    return call.in_layout(layouts.space_to_depth(call.image, call.options.BlockSize))


@maps("DepthToSpace")
def depth_to_space(call: Call) -> Value:
    return _copied(call, call.in_layout(layouts.depth_to_space(call.image, call.options.BlockSize)))


@maps("SpaceToBatchNd")
def space_to_batch(call: Call) -> Value:
    return call.in_layout(layouts.space_to_batch(call.image, call.options.BlockShape, call.options.PadList))


@maps("BatchToSpaceNd")
def batch_to_space(call: Call) -> Value:
    return call.in_layout(layouts.batch_to_space(call.image, call.options.BlockShape, call.options.Crops))


@maps("Gather")
def gather(call: Call) -> Value:
    return apply(Gather(layouts.normalized_axis(call.options.Axis, call[0].rank)), call[0], call[1])


@maps("GatherNd")
def gather_nd(call: Call) -> Value:
    return apply(GatherND(), call[0], call[1])


@maps("ScatterNd")
def scatter_nd(call: Call) -> Value:
    require(not call.options.AxisEnabled, "Arm NN does not define scattering along an axis")
    x, updates = call[0] if call.options.InputEnabled else _filled(call, 0), call[2]
    operator = ScatterND(merge=_MERGES[call.options.Function])
    if x.element == updates.element == call.result:
        return apply(operator, x, call[1], updates)
    return apply(operator, requantized(x, FLOAT32), call[1], requantized(updates, FLOAT32))
