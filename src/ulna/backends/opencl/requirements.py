"""What a device must be able to do for a routine, and what a run's sizes must then satisfy."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from ulna.backends.opencl.devices import LARGEST_INDEX, Device
from ulna.backends.opencl.kernels.procedures import require_few_rounds
from ulna.backends.opencl.plan import Requirement
from ulna.graph import Dimension, Source
from ulna.graph.dimensions import bounds, maximum, minimum, product, substitute
from ulna.lowering.context import decline_unless
from ulna.lowering.expression import Access, Expression, walk
from ulna.lowering.primitives import Contraction, Map, Primitive, Reduce
from ulna.lowering.procedures import Sort, Suppress
from ulna.lowering.routine import Check, Repeat, Statement, Task, tasks
from ulna.lowering.safety import accesses, margin

_FARTHEST_WINDOW = LARGEST_INDEX // 32


def require_supported(routine: Sequence[Statement], device: Device, kinds: Container[type]) -> None:
    """Raises `UnsupportedError` with the reason why the device cannot run this. `kinds` have kernels."""
    for statement in routine:
        decline_unless(
            isinstance(statement, Task | Check) or (isinstance(statement, Repeat) and _is_plain(statement)),
            "its sizes or its control flow depend on data",
        )
    for primitive in (task.primitive for task in tasks(routine)):
        decline_unless(type(primitive) in kinds, f"there is no kernel for {type(primitive).__name__}")
        decline_unless(
            device.float64 or np.dtype(np.float64) not in _types(primitive), "it needs float64, which the device lacks"
        )
        for buffer in (view.buffer for view in (primitive.output, *primitive.reads())):
            least_bytes = bounds(buffer.size)[0] * buffer.dtype.itemsize
            decline_unless(least_bytes <= device.largest_block, "a tensor is larger than a buffer of the device")
        if isinstance(primitive, Sort | Suppress):
            require_few_rounds(primitive)
        if isinstance(primitive, Contraction):
            reach = max(*primitive.window.strides, *(bounds(extent)[0] for extent in _padded(primitive)))
            decline_unless(reach < _FARTHEST_WINDOW, "the window moves too far for 32-bit positions")


def operator_requirements(routine: Sequence[Statement]) -> list[Requirement]:
    checks = (statement for statement in routine if isinstance(statement, Check))
    return _open([Requirement(check.margin, blamed(check.sources, check.problem)) for check in checks])


def memory_requirements(routine: Sequence[Statement]) -> list[Requirement]:
    """Each view of open geometry lies inside its buffer. Offsets are linear in a loop's index, so its ends decide."""
    found: dict[object, Requirement] = {}
    for statement in routine:
        ends: Sequence[Mapping[str, Dimension]] = [{}]
        turns: Dimension = 1
        if isinstance(statement, Repeat):
            ends, turns = [{statement.index: 0}, {statement.index: statement.count - 1}], statement.count
        for task in tasks([statement]):
            problem = blamed(task.sources, "it does not take inputs of these sizes")
            for access in accesses(task.primitive):
                view = access.view
                geometry = (view.buffer.size, view.offset, view.shape, view.strides, access.extents, access.steps)
                if (geometry, turns) in found or (view.is_whole and not access.extents):
                    continue
                count = turns * product((*view.shape, *access.extents))
                margins = (_margin(access, end) for end in ends)
                found[geometry, turns] = Requirement(minimum(next(margins), next(margins, 0)), problem, count)
            if isinstance(task.primitive, Contraction):
                for extent in _padded(task.primitive):
                    found.setdefault(extent, Requirement(_FARTHEST_WINDOW - extent, problem))
    return _open(list(found.values()))


def blamed(sources: Sequence[Source], problem: str) -> str:
    return f"{', '.join(map(str, sources))}: {problem}" if sources else problem


def _margin(access: Access, turn: Mapping[str, Dimension]) -> Dimension:
    return margin(access, lambda dimension: substitute(dimension, turn) if turn else dimension, minimum, maximum)


def _open(requirements: Sequence[Requirement]) -> list[Requirement]:
    """Without those that always hold, or repeat an earlier one."""
    distinct: dict[tuple[Dimension, Dimension], Requirement] = {}
    for each in requirements:
        if each.count != 0 and bounds(each.margin)[0] < 0:
            distinct.setdefault((each.margin, each.count), each)
    return list(distinct.values())


def _is_plain(loop: Repeat) -> bool:
    """Whether one group can run it: it has only primitives whose work items need no group of their own."""
    return not loop.carried and all(
        isinstance(step, Task) and isinstance(step.primitive, Map | Reduce | Contraction) for step in loop.body
    )


def _padded(primitive: Contraction) -> list[Dimension]:
    return [sum(pair) + n for pair, n in zip(primitive.window.padding, primitive.input.shape[1:3], strict=True)]


def _types(primitive: Primitive) -> Iterator[np.dtype[np.generic]]:
    """Those that its kernel computes in. The ratio of a "round_product" reaches the device as integers."""
    for _, member in primitive.members():
        yield member.dtype
        for node in walk(member) if isinstance(member, Expression) else ():
            yield from (
                argument.dtype for argument in node.arguments[: 1 if node.function == "round_product" else None]
            )
