"""From a graph to a plan: lower, fuse, place the buffers, and write a kernel for each primitive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.kernels import library, procedures
from ulna.backends.opencl.kernels.contraction import emit_convolution, emit_depthwise, emit_matrix_product
from ulna.backends.opencl.kernels.elementwise import (
    emit_butterflies,
    emit_map,
    emit_ragged_reduce,
    emit_reduce,
    with_fewest_axes,
)
from ulna.backends.opencl.kernels.kernel import Kernel
from ulna.backends.opencl.layout import Layout
from ulna.backends.opencl.plan import DevicePlan, Launch, LaunchLoop
from ulna.backends.opencl.tiling import Tiling, describe
from ulna.errors import UnsupportedError
from ulna.graph import Graph
from ulna.graph.dimensions import bounds
from ulna.lowering.attention import without_attention
from ulna.lowering.blend_pixels import BlendPixels
from ulna.lowering.block_product import as_reductions
from ulna.lowering.butterflies import Butterflies
from ulna.lowering.context import decline_unless
from ulna.lowering.expression import Expression, walk
from ulna.lowering.fusion import fuse
from ulna.lowering.lower import lower
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.primitives import Contraction, Convolution, Depthwise, Map, Primitive, RaggedReduce, Reduce
from ulna.lowering.procedures import Scan, Scatter, Sort, Suppress
from ulna.lowering.routine import Check, Repeat, Routine, Statement, Task, statements, tasks
from ulna.lowering.views import Role

LARGEST_INDEX = 2**31 - 1
"""Kernels compute positions in `int`."""

_EMITTERS: dict[type, Callable[..., None]] = {
    Map: emit_map,
    BlendPixels: emit_map,  # Once it is restated.
    Reduce: emit_reduce,
    Convolution: emit_convolution,
    Depthwise: emit_depthwise,
    MatrixProduct: emit_matrix_product,
    RaggedReduce: emit_ragged_reduce,
    Butterflies: emit_butterflies,
    Scan: procedures.emit_scan,
    Scatter: procedures.emit_scatter,
    Sort: procedures.emit_sort,
    Suppress: procedures.emit_suppress,
}


def require_supported(routine: Routine, device: Device) -> None:
    """Raises `UnsupportedError` with the reason why the device cannot run these primitives."""
    is_plain = all(isinstance(item, Statement | Check) for item in statements(routine))
    decline_unless(is_plain, "a size in it depends on data")
    for primitive in (task.primitive for task in tasks(routine)):
        decline_unless(type(primitive) in _EMITTERS, f"there is no kernel for {type(primitive).__name__}")
        decline_unless(
            device.float64 or np.dtype(np.float64) not in _types(primitive), "it needs float64, which the device lacks"
        )
        for buffer in (view.buffer for view in (primitive.output, *primitive.reads())):
            least_bytes = bounds(buffer.size)[0] * buffer.dtype.itemsize
            decline_unless(least_bytes <= _largest_block(device), "a tensor is larger than a buffer of the device")
        if isinstance(primitive, Sort | Suppress):
            procedures.require_few_rounds(primitive)
        if isinstance(primitive, Contraction):
            padded = (
                sum(pair) + n for pair, n in zip(primitive.window.padding, primitive.input.shape[1:3], strict=True)
            )
            reach = max(*primitive.window.strides, *(bounds(extent)[0] for extent in padded))
            decline_unless(reach < LARGEST_INDEX // 32, "the window moves too far for 32-bit positions")


def compile_graph(graph: Graph, device: Device, choose: Callable[[Primitive], Tiling]) -> DevicePlan:
    for value in (*graph.inputs, *graph.outputs):
        value.type.static_shape  # noqa: B018  Raises UndecidableError before any work is done.
    routine = fuse(without_attention(as_reductions(lower(graph, checked=False))))
    require_supported(routine, device)
    compilation = Compilation(routine, device)
    plan = compilation.plan(compilation.launches(routine, choose))
    places = {
        (buffer.role, buffer.position): place for buffer, place in compilation.layout.places.items() if buffer.size
    }
    return replace(
        plan,
        inputs=tuple(places.get((Role.INPUT, position)) for position in range(len(graph.inputs))),
        outputs=tuple((value.type, places.get((Role.OUTPUT, n))) for n, value in enumerate(graph.outputs)),
    )


class Compilation:
    """The kernels of one OpenCL program. Those with equal text are one."""

    def __init__(self, routine: Routine, device: Device) -> None:
        self.device, self.layout = device, Layout(routine)
        self._names: dict[str, str] = {}
        self._problems: list[str] = []

    def launches(
        self, routine: Sequence[Statement], choose: Callable[[Primitive], Tiling]
    ) -> tuple[Launch | LaunchLoop, ...]:
        launches: list[Launch | LaunchLoop] = []
        for item in routine:
            if isinstance(item, Repeat):
                launches.append(LaunchLoop(item.index, int(item.count), self.launches(item.body, choose)))
            elif isinstance(item, Task):
                primitive = _restated(item.primitive)
                launches.append(self.launch(Task(primitive, item.sources), choose(primitive)))
        return tuple(launches)

    def launch(self, task: Task, tiling: Tiling) -> Launch:
        def number_problem(message: str) -> int:
            layers = ", ".join(map(str, task.sources))
            self._problems.append(f"{layers}: {message}" if layers else message)
            return len(self._problems) - 1

        primitive, kernel = task.primitive, Kernel(self.device, self.layout, number_problem)
        _EMITTERS[type(primitive)](kernel, primitive, tiling)
        name = self._names.setdefault(kernel.text(), f"{type(primitive).__name__.lower()}{len(self._names)}")
        arguments = tuple(kernel.arguments.values())
        group = kernel.team or tiling.group
        return Launch(name, arguments, kernel.items, group, task.sources, describe(primitive), bool(kernel.team))

    def plan(self, launches: Sequence[Launch | LaunchLoop]) -> DevicePlan:
        """With no inputs and outputs."""
        kernels = "\n".join(f"kernel void {name}{text}" for text, name in self._names.items())
        blocks = self.layout.blocks()
        if (size := max((block.size for block in blocks), default=0)) > _largest_block(self.device):
            raise UnsupportedError(f"the model needs a buffer of {size} bytes, more than {self.device.name} allows")
        source = library.prelude(kernels, self.device) + kernels
        return DevicePlan(source, blocks, (), (), tuple(launches), self.layout.status, tuple(self._problems))


def _restated(primitive: Primitive) -> Primitive:
    if isinstance(primitive, BlendPixels):
        return primitive.as_map()
    if isinstance(primitive, MatrixProduct) and primitive.output.shape[-2] == 1:
        return primitive.as_reduce()  # One row has too few results to fill a device, unless teams share them.
    return with_fewest_axes(primitive) if isinstance(primitive, Map) else primitive


def _largest_block(device: Device) -> int:
    return min(device.largest_buffer_bytes, LARGEST_INDEX)


def _types(primitive: Primitive) -> Iterator[np.dtype[np.generic]]:
    """Those that its kernel computes in. The ratio of a "round_product" reaches the device as integers."""
    for _, member in primitive.members():
        yield member.dtype
        for node in walk(member) if isinstance(member, Expression) else ():
            yield from (
                argument.dtype for argument in node.arguments[: 1 if node.function == "round_product" else None]
            )
