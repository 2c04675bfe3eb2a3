"""Reshaping, slicing, joining and padding."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.formats import parameters, terms
from ulna.formats.onnx.rows.call import Call, is_constant, row
from ulna.formats.onnx.rows.quantization import rearranged
from ulna.formats.sizes import Entry
from ulna.graph import Dimension, Value, require, required
from ulna.graph.dimensions import broadcast, ceiling_divide, product
from ulna.graph.rewrite import apply
from ulna.ops import layouts
from ulna.ops.layouts import normalized_axis
from ulna.ops.movement import Pad, PadMode

_PAD_MODES = {"constant": PadMode.CONSTANT, "reflect": PadMode.REFLECT, "edge": PadMode.EDGE, "wrap": PadMode.WRAP}


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    normalized = [normalized_axis(axis, rank) for axis in axes]
    require(len(set(normalized)) == len(normalized), f"the axes {list(axes)} repeat")
    return normalized


@row("Reshape")
def reshape(call: Call) -> Value:
    return parameters.reshape(call.sizes, call[0], call.entries(1), zero_copies=not call.flag("allowzero"))


@row("Flatten")
def flatten(call: Call) -> Value:
    x, axis = call[0], call.attribute("axis")
    require(-x.rank <= axis <= x.rank, f"{x.type} has no axis {axis}")
    return layouts.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@row("Squeeze")
def squeeze(call: Call) -> Value:
    return layouts.squeeze(call[0], call.listed("axes", 1) or None)


@row("Unsqueeze")
def unsqueeze(call: Call) -> Value:
    x, axes = call[0], required(call.listed("axes", 1), "the axes are missing")
    shape = list(x.shape)
    for axis in sorted(distinct_axes(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return layouts.reshape(x, shape)


@row("Transpose")
def transpose(call: Call) -> Value:
    order = call.attribute("perm", range(call[0].rank)[::-1])
    return rearranged(call[0], lambda x: layouts.transpose(x, order))


@row("Expand")
def expand(call: Call) -> Value:
    return terms.broadcast_to(call[0], broadcast(call[0].shape, tuple(call.dimensions(1))))


@row("Tile")
def tile(call: Call) -> Value:
    return layouts.tile(call[0], call.dimensions(1))


@row("Concat")
def concatenate(call: Call) -> Value:
    return layouts.concatenate(call.operands, call.attribute("axis"))


@row("Split")
def split(call: Call) -> Sequence[Value]:
    x, axis, count = call[0], normalized_axis(call.attribute("axis"), call[0].rank), len(call.node.output)
    sizes = call.dimensions(1) if call.optional(1) else call.attribute("split", None)
    require(call.attribute("num_outputs", count) == count == len(sizes or range(count)), f"it has {count} output(s)")
    require(-1 not in (sizes or ()), "a part's size must not be negative")
    if not sizes and call.version >= 18:
        sizes = [*[ceiling_divide(x.shape[axis], count)] * (count - 1), -1]
    return layouts.split(x, sizes or count, axis)


@row("Slice")
@row("DynamicSlice", unofficial=True)
def slice_(call: Call) -> Value:
    x = call[0]
    has_attributes = call.name == "Slice" and call.version < 10
    starts, ends = map(call.attribute, ("starts", "ends")) if has_attributes else map(call.entries, (1, 2))
    axes = call.listed("axes", 3) or range(len(starts))
    steps: Sequence[Entry] = call.entries(4) if call.optional(4) else [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "the starts, ends, axes and steps differ in length")
    ranges = {}
    for axis, start, end, step in zip(distinct_axes(axes, x.rank), starts, ends, steps, strict=True):
        if not isinstance(step, int) or step < 0:
            # Unlike Python, ONNX moves a start that lies before the first element onto it.
            start = parameters.larger(start, -x.shape[axis])
        if isinstance(start, Value) or isinstance(end, Value) or not isinstance(step, int):
            x = parameters.slice_axis(call.sizes, x, axis, start, end, step)
            continue
        first, count = map(call.sizes.simplified, layouts.slice_bounds(x.shape[axis], start, end, step))
        ranges[axis] = first, count, 1 if count in (0, 1) else step
    return layouts.slice_axes(x, ranges) if ranges or x is call[0] else x


@row("Pad")
def pad(call: Call) -> Value:
    x, mode, fill = call[0], call.choice("mode", _PAD_MODES), call.optional(2)
    amounts = call.attribute("pads") if call.version < 11 else call.entries(1)
    axes = distinct_axes(call.integers(3), x.rank) if call.optional(3) else range(x.rank)
    require(len(amounts) == 2 * len(axes), f"{len(axes)} axes need {2 * len(axes)} pads, not {len(amounts)}")
    added: list[tuple[Dimension, Dimension]] = [(0, 0)] * x.rank
    cuts = {}

    def positive(*pair: Entry) -> tuple[Dimension, Dimension]:
        before, after = (call.sizes.measured(parameters.larger(amount, 0)) for amount in pair)
        return call.sizes.simplified(before), call.sizes.simplified(after)

    for axis, *pair in zip(axes, amounts, amounts[len(axes) :], strict=False):
        added[axis], cuts[axis] = positive(*pair), positive(*(parameters.difference(0, amount) for amount in pair))

    def cropped(x: Value) -> Value:
        kept = {axis: (cut[0], x.shape[axis] - sum(cut), 1) for axis, cut in cuts.items() if cut != (0, 0)}
        return layouts.slice_axes(x, kept) if kept else x

    value, padding = call.attribute("value", 0), tuple(added)
    if mode is not PadMode.CONSTANT:
        return apply(Pad(padding, mode=mode), cropped(x))
    if not fill or fill.type.size == 0:
        return cropped(apply(Pad(padding, value), x))
    if is_constant(fill):
        return cropped(apply(Pad(padding, call.number(2)), x))
    inside = apply(Pad(padding), terms.filled(x.shape, True, bool))
    return cropped(terms.select(inside, apply(Pad(padding), x), layouts.reshape(fill, ())))


@row("DepthToSpace")
def depth_to_space(call: Call) -> Value:
    blocks_last = call.choice("mode", {"DCR": False, "CRD": True}, "DCR")
    x = layouts.depth_to_space(terms.channels_last(call[0]), call.attribute("blocksize"), blocks_last=blocks_last)
    return terms.channels_first(x)


@row("SpaceToDepth")
def space_to_depth(call: Call) -> Value:
    block = call.attribute("blocksize")
    x = layouts.space_to_depth(terms.channels_last(call[0]), block)
    if call.choice("mode", {"DCR": False, "CRD": True}, "DCR"):
        x = layouts.channel_shuffle(x, block * block, -1)
    return terms.channels_first(x)
