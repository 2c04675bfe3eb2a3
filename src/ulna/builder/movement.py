"""Functions that rearrange or index tensors. Images are [batch, *space, channels]."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence

from ulna.builder.steps import Extent, Widths, axis_of, dimensions, integers, one_of, pairs, result, step
from ulna.builder.tensor import Operand, Tensor, alike, value_of
from ulna.graph import Element, Quantization, Value, require
from ulna.graph.rewrite import apply
from ulna.ops import layouts
from ulna.ops.elementwise import is_real
from ulna.ops.indexing import Gather, GatherND, Merge, ScatterND
from ulna.ops.movement import Broadcast, Pad, PadMode

_PAD_MODES = {mode.name.lower(): mode for mode in PadMode}
_MERGES = {merge.name.lower(): merge for merge in Merge}


@step
def pad(x: Operand, widths: Widths, mode: str = "constant", *, value: float = 0) -> Tensor:
    """As `numpy.pad`. The value is a real number, so by default a quantized tensor gets its zero point."""
    source = value_of(x)
    number = float(value) if is_real(source.element) else value_of(value, source).tensor.array.item()
    return Tensor(apply(Pad(pairs(widths, source.rank), number, one_of(_PAD_MODES, mode)), source))


def _parts(tensors: Sequence[Operand], quantization: Quantization | None) -> tuple[list[Value], Element]:
    parts = alike(*tensors)
    require(parts, "there is nothing to join")
    return parts, result(parts[0], quantization, keeps_range=len({part.element for part in parts}) == 1)


@step
def concatenate(tensors: Sequence[Operand], axis: int = 0, *, quantization: Quantization | None = None) -> Tensor:
    """Join along an axis that exists."""
    parts, output = _parts(tensors, quantization)
    return Tensor(layouts.concatenate(parts, operator.index(axis), output))


@step
def stack(tensors: Sequence[Operand], axis: int = 0, *, quantization: Quantization | None = None) -> Tensor:
    """Join along a new axis."""
    parts, output = _parts(tensors, quantization)
    return Tensor(layouts.stack(parts, operator.index(axis), output))


@step
def split(x: Operand, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """As `numpy.split`: into that many equal parts, or at those indices."""
    source = value_of(x)
    axis = axis_of(source, axis)
    if isinstance(sections, Iterable):
        cuts = [None, *dimensions(sections), None]
        leading = [slice(None)] * axis
        parts = [layouts.subscript(source, [*leading, slice(*ends)]) for ends in itertools.pairwise(cuts)]
    else:
        parts = layouts.split(source, operator.index(sections), axis)
    return list(map(Tensor, parts))


@step
def tile(x: Operand, repetitions: int | Sequence[int]) -> Tensor:
    """As `numpy.tile`."""
    source, multiples = value_of(x), dimensions(repetitions)
    source = layouts.reshape(source, (1,) * (len(multiples) - source.rank) + source.shape)
    return Tensor(layouts.tile(source, (1,) * (source.rank - len(multiples)) + multiples))


@step
def broadcast_to(x: Operand, shape: Sequence[Extent]) -> Tensor:
    """As `numpy.broadcast_to`. Of a number, it fills a tensor."""
    return Tensor(apply(Broadcast(dimensions(shape)), value_of(x)))


@step
def take(x: Operand, indices: Operand, axis: int) -> Tensor:
    """As `numpy.take`. An index that is out of range fails the run."""
    source = value_of(x)
    gather = Gather(axis_of(source, axis), wraps_negative=True)
    return Tensor(apply(gather, source, value_of(indices)))


@step
def gather_nd(x: Operand, indices: Operand) -> Tensor:
    """The elements or slices of x whose coordinates lie along the last axis of `indices`."""
    return Tensor(apply(GatherND(wraps_negative=True), value_of(x), value_of(indices)))


@step
def scatter_nd(x: Operand, indices: Operand, updates: Operand, mode: str = "update") -> Tensor:
    """A copy of x, changed where `gather_nd` would read: "update", "add", "subtract", "multiply", "maximum"..."""
    source, changes = alike(x, updates)
    scatter = ScatterND(merge=one_of(_MERGES, mode), wraps_negative=True)
    return Tensor(apply(scatter, source, value_of(indices), changes))


@step
def space_to_depth(x: Operand, block: int) -> Tensor:
    """Move each square of pixels into the channels, in the order (block row, block column, channel)."""
    return Tensor(layouts.space_to_depth(value_of(x), operator.index(block)))


@step
def depth_to_space(x: Operand, block: int) -> Tensor:
    """The inverse of `space_to_depth`."""
    return Tensor(layouts.depth_to_space(value_of(x), operator.index(block)))


@step
def space_to_batch(x: Operand, blocks: Sequence[int], padding: Widths = 0) -> Tensor:
    """Pad the spatial axes with zeros, and move each position within a block into the batch."""
    sizes = integers(blocks)
    return Tensor(layouts.space_to_batch(value_of(x), sizes, pairs(padding, len(sizes))))


@step
def batch_to_space(x: Operand, blocks: Sequence[int], crops: Widths = 0) -> Tensor:
    """The inverse of `space_to_batch`."""
    sizes = integers(blocks)
    return Tensor(layouts.batch_to_space(value_of(x), sizes, pairs(crops, len(sizes))))


@step
def channel_shuffle(x: Operand, groups: int, axis: int = -1) -> Tensor:
    """Deal the channels out so that neighbours come from different groups."""
    return Tensor(layouts.channel_shuffle(value_of(x), operator.index(groups), operator.index(axis)))
