"""Turning primitives into the forms that suit a GPU."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.kernels.elementwise import with_fewest_axes
from ulna.backends.opencl.separable import Separable
from ulna.backends.opencl.tiling import choices, guess
from ulna.graph.dimensions import Sizes, product, symbol
from ulna.lowering.blend_pixels import BlendPixels
from ulna.lowering.block_product import BlockProduct, RoundRuns
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.primitives import Convolution, Depthwise, Map, Primitive, Reduce
from ulna.lowering.routine import Repeat, Routine, Statement, Task, tasks
from ulna.lowering.views import Role, View
from ulna.ops.windows import Window

Veto: TypeAlias = Callable[[Separable], bool]

MOST_SMALL_WORK = 2048
"""The elements or terms of a primitive that is too small to be worth a launch of its own."""
MOST_VIEWS = 32
"""In a kernel of several primitives. Each takes arguments, and a device need offer only 1,024 bytes of those."""


def without_rounding(routine: Sequence[Statement]) -> Routine:
    """Block products take their inputs as floats, since only a processor gains by rounding them."""
    plain: Routine = []
    for item in routine:
        if isinstance(item, Task) and isinstance(item.primitive, BlockProduct):
            plain.append(replace(item, primitive=replace(item.primitive, rounded=None)))
        elif not (isinstance(item, Task) and isinstance(item.primitive, RoundRuns)):
            plain.append(item)
    return plain


def restated(routine: Sequence[Task | Repeat], device: Device, sizes: Sizes, stays_apart: Veto) -> list[Task | Repeat]:
    """A fused routine as the work of each launch."""

    def restate(task: Task) -> Task:
        return replace(task, primitive=_restated(task.primitive))

    work = [
        restate(item) if isinstance(item, Task) else replace(item, body=list(map(restate, tasks(item.body))))
        for item in routine
    ]
    return list(_with_small_ones_joined(_with_separables(work, device, sizes, stays_apart)))


def _with_separables(
    work: Sequence[Task | Repeat], device: Device, sizes: Sizes, stays_apart: Veto
) -> list[Task | Repeat]:
    """Each depthwise layer joins its pointwise one, where local memory has room for the tile that this one wants."""
    uses = Counter(view.buffer for task in tasks(work) for view in (task.primitive.output, *task.primitive.reads()))
    waiting: dict[View, Task] = {}
    joined: dict[Task | Repeat, Task | Repeat] = {}
    for item in work:
        joined[item] = item
        written = {task.primitive.output.buffer for task in tasks([item])}
        waiting = {
            view: task
            for view, task in waiting.items()
            if written.isdisjoint(read.buffer for read in task.primitive.reads())
        }
        if isinstance(item, Repeat):
            continue
        primitive, output = item.primitive, item.primitive.output
        if isinstance(primitive, Depthwise) and output.is_whole and output.buffer.role is Role.TEMPORARY:
            waiting |= {output: item} if uses[output.buffer] == 2 else {}
        elif isinstance(primitive, Convolution) and (first := waiting.pop(primitive.input, None)):
            assert isinstance(first.primitive, Depthwise)
            pair = Separable(output, primitive.expression, first.primitive, primitive)
            if primitive.window == Window.valid((1, 1)) and choices(pair, device) and not stays_apart(pair):
                tiling, alone = guess(pair, device, sizes), guess(primitive, device, sizes)
                if 2 * tiling.lanes * tiling.rows >= alone.lanes * alone.rows and 2 * tiling.group >= alone.group:
                    del joined[first]
                    joined[item] = Task(pair, tuple(dict.fromkeys((*first.sources, *item.sources))))
    return list(joined.values())


def _with_small_ones_joined(work: Sequence[Task | Repeat]) -> Iterator[Task | Repeat]:
    """Neighbours that each cost less than their launch become the steps of a loop with one turn."""
    for are_small, items in itertools.groupby(work, _is_small):
        if not are_small:
            yield from items
            continue
        runs: list[list[Task]] = [[]]
        for task in tasks(list(items)):
            if runs[-1] and sum(1 + len(each.primitive.reads()) for each in (*runs[-1], task)) > MOST_VIEWS:
                runs.append([])
            runs[-1].append(task)
        yield from (run[0] if len(run) == 1 else Repeat(str(symbol()), 1, run) for run in runs)


def _is_small(item: Task | Repeat) -> bool:
    if not (isinstance(item, Task) and isinstance(primitive := item.primitive, Map | Reduce)):
        return False
    shape, extents = primitive.output.shape, primitive.extents if isinstance(primitive, Reduce) else ()
    geometry = [n for view in (primitive.output, *primitive.reads()) for n in (*view.strides, view.offset)]
    if not all(isinstance(n, int) for n in (*shape, *extents, *geometry)):
        return False
    # The members of a team share a reduction only if it has one result.
    return product((*shape, *extents)) <= MOST_SMALL_WORK and (product(shape) == 1 or product(extents) <= 64)


def _restated(primitive: Primitive) -> Primitive:
    if isinstance(primitive, BlendPixels):
        return primitive.as_map()
    if isinstance(primitive, MatrixProduct) and primitive.output.shape[-2] == 1:
        return primitive.as_reduce()  # One row has too few results to fill a device, unless teams share them.
    return with_fewest_axes(primitive) if isinstance(primitive, Map) else primitive
