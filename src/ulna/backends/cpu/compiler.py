"""From a graph to a plan: lower, stage, emit a kernel for each primitive, and gather their constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulna.backends.cpu import ir
from ulna.backends.cpu.kernels.dispatch import emit_kernel
from ulna.backends.cpu.kernels.kernel import Location, Problem
from ulna.backends.cpu.parallel import compile_kernels
from ulna.backends.cpu.plan import (
    ARENA,
    CONSTANTS,
    FIRST_INPUT,
    IMAGE,
    Address,
    Feed,
    Plan,
    Step,
    StepLoop,
    Storage,
    kernel_name,
)
from ulna.backends.cpu.recipes import recipes_for
from ulna.backends.cpu.staging import Border, Staging
from ulna.backends.cpu.targets import Target
from ulna.graph import Dimension, Graph
from ulna.graph.dimensions import product, symbol
from ulna.lowering.expression import Expression, rebuild, size
from ulna.lowering.lower import lower
from ulna.lowering.memory import aligned, aligned_bytes
from ulna.lowering.primitives import (
    Contraction,
    Primitive,
    Repeat,
    Task,
    with_views,
)
from ulna.lowering.views import Buffer, Role, View
from ulna.records import Array


class Compilation:
    """A graph's kernels as IR, and everything else that goes into its plan."""

    def __init__(self, graph: Graph, target: Target, *, float16: bool = False) -> None:
        self.graph, self.target, self.recipes = graph, target, recipes_for(target)
        self.kernels: dict[str, ir.Function] = {}
        self._kernel_numbers: dict[str, int] = {}
        self._buffers: dict[Buffer, int] = {}
        self._storage: list[Storage] = []
        self._constants: list[tuple[int, Array]] = []
        self._constant_bytes = 0
        self._problems: list[str] = []
        self._staging = Staging(lower(graph), self.recipes, float16=float16 and "fullfp16" in target.features)
        self._steps = self._steps_of(self._staging.routine)

    def plan(self) -> Plan:
        code = compile_kernels(self.kernels, self.target)
        return replace(self.plan_without_code(), code=code)

    def plan_without_code(self) -> Plan:
        constants = aligned_bytes(self._constant_bytes)
        for offset, array in self._constants:
            constants[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        inputs, outputs = (tuple(value.type for value in values) for values in (self.graph.inputs, self.graph.outputs))
        storage, problems = tuple(self._storage), tuple(self._problems)
        return Plan(inputs, outputs, (), len(self.kernels), constants, storage, self._steps, problems)

    def _steps_of(self, routine: Sequence[Task | Repeat]) -> tuple[Step | StepLoop, ...]:
        return tuple(
            StepLoop(item.index, item.count, self._steps_of(item.body))
            if isinstance(item, Repeat)
            else self._step(item, following if following in self._staging.feeds else None)
            for item, following in zip(routine, [*routine[1:], None], strict=False)
        )

    def _step(self, task: Task, fed: Task | None) -> Step:
        """`fed` is the next task, if this one writes its whole input."""
        primitive = task.primitive
        images: Dimension = 1
        if fed or isinstance(primitive, Contraction):
            images, primitive = primitive.output.shape[0], _one_image(primitive)
        kernel, extent = emit_kernel(primitive, self.recipes, by_rows=bool(fed))
        number = self._kernel_numbers.setdefault(kernel.text("kernel"), len(self._kernel_numbers))
        self.kernels.setdefault(kernel_name(number), kernel)
        border = self._staging.feeds.get(task)
        return Step(
            number,
            tuple(self._argument(argument, task) for argument in kernel.arguments),
            images,
            extent.rows,
            extent.grain,
            extent.panels,
            extent.cycles,
            extent.weight_bytes,
            product(primitive.output.shape) * primitive.output.dtype.itemsize,
            self._feed(primitive, border) if border and isinstance(primitive, Contraction) else None,
            task.sources or (fed.sources if fed else ()),
            extent.description,
        )

    def _feed(self, consumer: Contraction, border: Border) -> Feed:
        view, window = consumer.input, consumer.window
        (top, bottom), (left, right) = border.padding
        pixel = view.shape[3] * view.dtype.itemsize
        pitch, width = view.shape[2] * pixel, (view.shape[2] - left - right) * pixel
        number = self._buffer(view.buffer)
        return Feed(number, pitch, top, bottom, left * pixel, width, border.fill, window.strides[0], window.spans[0])

    def _argument(self, argument: Location | Problem | Dimension, task: Task) -> Address | Dimension:
        if isinstance(argument, Location):
            return Address(self._buffer(argument.buffer), argument.offset * argument.buffer.dtype.itemsize)
        if isinstance(argument, Problem):
            layers = ", ".join(map(str, task.sources))
            self._problems.append(f"{layers}: {argument.message}" if layers else argument.message)
            return len(self._problems)
        return argument

    def _buffer(self, buffer: Buffer) -> int:
        if buffer not in self._buffers:
            self._buffers[buffer] = len(self._storage)
            if buffer.data is not None:
                self._storage.append(Storage(CONSTANTS, self._constant_bytes))
                self._constants.append((self._constant_bytes, buffer.data))
                self._constant_bytes += aligned(buffer.data.nbytes)
            elif buffer.role is Role.TEMPORARY:
                self._storage.append(Storage(ARENA, size=buffer.size * buffer.dtype.itemsize))
            else:
                before = len(self.graph.inputs) if buffer.role is Role.OUTPUT else 0
                self._storage.append(Storage(FIRST_INPUT + before + buffer.position))
        return self._buffers[buffer]


def _one_image(primitive: Primitive) -> Primitive:
    """The primitive for the index of axis 0 that the symbol `IMAGE` has."""
    if primitive.output.shape[0] == 1:
        return primitive
    image = symbol(IMAGE)

    def cut(member: View | Expression) -> View | Expression:
        if isinstance(member, View):
            return member.slice(0, image, 1)
        member = rebuild(member, lambda n: size(image) if n.function == "coordinate" and n.detail == 0 else n)
        return with_views(member, lambda view: view.slice(0, image, 1))

    return replace(primitive, **{name: cut(member) for name, member in primitive.members()})  # type: ignore[arg-type]
