"""From a graph to a plan: lower, fuse, place the buffers, and write a kernel for each primitive or loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.kernels import contraction, elementwise, library, procedures
from ulna.backends.opencl.kernels.attention import emit_attention
from ulna.backends.opencl.kernels.block_product import emit_block_product
from ulna.backends.opencl.kernels.kernel import Kernel
from ulna.backends.opencl.kernels.separable import emit_separable
from ulna.backends.opencl.layout import Layout
from ulna.backends.opencl.plan import TURNS_IN_A_LAUNCH, DevicePlan, Launch, Requirement
from ulna.backends.opencl.requirements import blamed, memory_requirements, operator_requirements, require_supported
from ulna.backends.opencl.restating import Veto, restated, without_rounding
from ulna.backends.opencl.separable import Separable
from ulna.backends.opencl.tiling import Tiling, describe, guess_for_steps, usual_sizes
from ulna.errors import UnsupportedError
from ulna.graph import Graph, Node, Source
from ulna.graph.dimensions import Sizes, bounds, minimum, product
from ulna.lowering.attention import Attend
from ulna.lowering.blend_pixels import BlendPixels
from ulna.lowering.block_product import BlockProduct
from ulna.lowering.butterflies import Butterflies
from ulna.lowering.fusion import fuse
from ulna.lowering.lower import lower, lower_alone
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.primitives import Convolution, Depthwise, Map, Primitive, RaggedReduce, Reduce
from ulna.lowering.procedures import Procedure, Scan, Scatter, Sort, Suppress
from ulna.lowering.routine import Repeat, Statement, Task, tasks
from ulna.lowering.views import Role

_EMITTERS: dict[type, Callable[..., None]] = {
    Map: elementwise.emit_map,
    BlendPixels: elementwise.emit_map,  # Once it is restated.
    Reduce: elementwise.emit_reduce,
    RaggedReduce: elementwise.emit_ragged_reduce,
    Butterflies: elementwise.emit_butterflies,
    Convolution: contraction.emit_convolution,
    Depthwise: contraction.emit_depthwise,
    MatrixProduct: contraction.emit_matrix_product,
    BlockProduct: emit_block_product,
    Separable: emit_separable,
    Attend: emit_attention,
    Scan: procedures.emit_scan,
    Scatter: procedures.emit_scatter,
    Sort: procedures.emit_sort,
    Suppress: procedures.emit_suppress,
}


def require_kernels(node: Node, device: Device) -> None:
    """Raises `UnsupportedError` with the reason why the device cannot run a node."""
    require_supported(without_rounding(lower_alone(node)), device, _EMITTERS)


class LoweredGraph:
    """All of a plan that no tiling changes."""

    def __init__(self, graph: Graph, device: Device, stays_apart: Veto = lambda _: False) -> None:
        self.graph, self.device, self.sizes = graph, device, usual_sizes(graph)
        lowered = without_rounding(lower(graph, in_place=False))
        require_supported(lowered, device, _EMITTERS)
        fused = [statement for statement in fuse(lowered) if isinstance(statement, Task | Repeat)]
        self._requirements = (*operator_requirements(lowered), *memory_requirements(fused))
        self.work = restated(fused, device, self.sizes, stays_apart)
        """What each launch does."""

    def plan(self, choose: Callable[[Primitive], Tiling]) -> DevicePlan:
        compilation = Compilation(self.work, self.device, self.sizes)
        launches = [
            compilation.launch(item, choose(item.primitive)) if isinstance(item, Task) else compilation.loop(item)
            for item in self.work
        ]
        blocks = {(buffer.role, buffer.position): place.block for buffer, place in compilation.layout.places.items()}
        return replace(
            compilation.plan(launches, self._requirements),
            inputs=tuple(blocks.get((Role.INPUT, position)) for position in range(len(self.graph.inputs))),
            outputs=tuple((value.type, blocks.get((Role.OUTPUT, n))) for n, value in enumerate(self.graph.outputs)),
        )


class Compilation:
    """The kernels of one OpenCL program. Those with equal text are one."""

    def __init__(self, routine: Sequence[Statement], device: Device, sizes: Sizes) -> None:
        """`sizes` are the usual ones."""
        self.device, self.sizes, self.layout = device, sizes, Layout(routine)
        self._names: dict[str, str] = {}
        self._problems: list[str] = []

    def launch(self, task: Task, tiling: Tiling) -> Launch:
        primitive, kernel = task.primitive, Kernel(self.device, self.layout, self._problems)
        _emit(kernel, task, tiling)
        if isinstance(primitive, Procedure):  # Its work items are not its output's elements, and may outnumber them.
            kernel.items *= minimum(product(primitive.output.shape), 1)
        return self._launch(
            kernel, type(primitive).__name__, tiling.group, task.sources, describe(primitive, self.sizes)
        )

    def loop(self, loop: Repeat) -> Launch:
        """One team runs every turn, so the host does nothing between them."""
        steps, kernel = list(tasks(loop.body)), Kernel(self.device, self.layout, self._problems)
        tilings = guess_for_steps([task.primitive for task in steps], self.device, self.sizes)
        kernel.team = group = tilings[0].group
        with kernel.turns(loop.index, loop.count, TURNS_IN_A_LAUNCH):
            for task, tiling in zip(steps, tilings, strict=True):
                with kernel.step():
                    _emit(kernel, task, tiling)
        sources = tuple(dict.fromkeys(source for task in steps for source in task.sources))
        return replace(self._launch(kernel, "Loop", group, sources, f"Loop of {len(steps)} steps"), turns=loop.count)

    def plan(self, launches: Iterable[Launch], requirements: Iterable[Requirement] = ()) -> DevicePlan:
        """With no inputs and outputs."""
        kernels = "\n".join(f"kernel void {name}{text}" for text, name in self._names.items())
        blocks, status = self.layout.blocks(), self.layout.status
        if (size := max(bounds(size)[0] for block in blocks for size in block.sizes)) > self.device.largest_block:
            raise UnsupportedError(f"the model needs a buffer of {size} bytes, more than {self.device.name} allows")
        source, word = library.prelude(kernels, self.device) + kernels, status.block if status else None
        return DevicePlan(source, blocks, (), (), tuple(launches), word, tuple(self._problems), tuple(requirements))

    def _launch(self, kernel: Kernel, stem: str, group: int, sources: tuple[Source, ...], description: str) -> Launch:
        name = self._names.setdefault(kernel.text(), f"{stem.lower()}{len(self._names)}")
        arguments = tuple(kernel.arguments.values())
        return Launch(name, arguments, kernel.items, kernel.team or group, sources, description, bool(kernel.team))


def _emit(kernel: Kernel, task: Task, tiling: Tiling) -> None:
    kernel.layers = blamed(task.sources, "")
    _EMITTERS[type(task.primitive)](kernel, task.primitive, tiling)
