"""From a lowered graph to a plan: stage, emit a kernel for each primitive, form chains, and write the programs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ulna import system
from ulna.backends.cpu import chains, ir, objects
from ulna.backends.cpu.chains import Chain, form_chains
from ulna.backends.cpu.checks import Problems
from ulna.backends.cpu.interface import Bounds, Ends
from ulna.backends.cpu.kernels.catalog import Catalog
from ulna.backends.cpu.kernels.kernel import Location, Problem
from ulna.backends.cpu.recipes import recipes_for
from ulna.backends.cpu.schedule import Schedule
from ulna.backends.cpu.staging import Border, Staging
from ulna.backends.cpu.steps import IMAGE, Constant, Feed, Step
from ulna.backends.cpu.targets import NATIVE, Target, check_float16
from ulna.backends.cpu.uses import Item
from ulna.graph import Dimension, Graph, Source, Symbolic
from ulna.graph.axis_names import default_of
from ulna.graph.dimensions import product, substitute, symbol
from ulna.lowering.expression import Expression, rebuild, size
from ulna.lowering.lower import lower
from ulna.lowering.primitives import Contraction, Primitive, with_views
from ulna.lowering.routine import Repeat, Routine, Statement, Task, bodies, with_bodies
from ulna.lowering.views import Buffer, Role, View
from ulna.runtime.artifact import ConstantPool
from ulna.runtime.native import NativePlan

USUAL_SIDE, USUAL_LENGTH = 256, 64
"""Of a picture, and of any other axis that varies but the batch. Chains are formed for these."""
USUAL_THREADS = 4


class Compilation:
    """A graph's kernels as IR, and its steps. Packed weights go into the pool as each kernel is written."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        pool: ConstantPool,
        *,
        float16: bool = False,
        routine: Routine | None = None,
        written: Callable[[str, ir.Function], None] = lambda name, kernel: None,
    ) -> None:
        """`routine` is the lowered graph, if the caller has it. `written` is told of each new kernel."""
        self.graph, self.target, self.recipes = graph, target, recipes_for(target)
        self.steps: list[Step] = []
        self.problems = Problems()
        self._pool, self._catalog = pool, Catalog(self.recipes, written)
        self.kernels = self._catalog.kernels
        self._usual_sizes = _usual_sizes(graph)
        self._usual = functools.cache(self._at_usual_sizes)
        if float16:
            check_float16(target)
        halved = float16 and "fullfp16" in target.features
        staging = Staging(lower(graph) if routine is None else routine, self.recipes, float16=halved)
        self._feeds = staging.feeds
        self._routine = self._with_steps(staging.routine)
        self._feeds = {}

    def schedules(self, bounds: Bounds | None = None) -> list[Schedule]:
        """For one thread, and for more. One serves both where their chains are the same."""
        if bounds:
            self._usual_sizes |= bounds.symbols
        threads = max(system.usable_cores(), 2) if self.target.name == NATIVE else USUAL_THREADS
        threads = bounds.threads if bounds else threads
        is_short = self._cycles(self._routine) < chains.PHASES_TO_START * chains.PHASE_CYCLES
        alone, shared = (self._with_chains(self._routine, count) for count in (1, 1 if is_short else threads))
        ways = [(shared, threads > 1)] if _cuts(alone) == _cuts(shared) else [(alone, False), (shared, True)]
        cache_bytes, ends = self.target.level_2_cache_bytes, self._ends()
        return [
            Schedule(
                items, ends, self.problems, is_shared=many, is_short=is_short, cache_bytes=cache_bytes, bounds=bounds
            )
            for items, many in ways
        ]

    def _ends(self) -> Ends:
        graph = self.graph
        used = [a.buffer for step in self.steps for a in step.arguments if isinstance(a, Location)]
        used += [buffer.reuses for buffer in used if buffer.reuses]
        buffers: dict[tuple[Role, int], Buffer] = {
            (b.role, b.position): b for b in used if b.role in (Role.INPUT, Role.OUTPUT)
        }
        inputs, outputs = ([value.type for value in values] for values in (graph.inputs, graph.outputs))
        return Ends(inputs, outputs, buffers, frozenset(n for n, x in enumerate(graph.inputs) if not graph.uses[x]))

    def _at_usual_sizes(self, dimension: Dimension) -> int:
        names = dimension.symbols if isinstance(dimension, Symbolic) else ()
        return max(int(substitute(dimension, {name: self._usual_sizes.get(name, USUAL_LENGTH) for name in names})), 0)

    def _cycles(self, routine: Sequence[Statement]) -> int:
        return sum(
            self._usual(item.images) * self._usual(item.extent.cycles)
            if isinstance(item, Step)
            else sum(map(self._cycles, bodies(item))) * (self._usual(item.count) if isinstance(item, Repeat) else 1)
            for item in routine
        )

    def _with_chains(self, routine: Sequence[Statement], threads: int) -> list[Item]:
        items: list[Item] = []
        for are_steps, group in itertools.groupby(routine, lambda item: isinstance(item, Step)):
            if are_steps:
                steps = [item for item in group if isinstance(item, Step)]
                items += form_chains(steps, self._usual, threads, self.target.level_2_cache_bytes)
            else:
                items += [with_bodies(item, lambda body: self._with_chains(body, threads)) for item in group]
        return items

    def _with_steps(self, routine: Sequence[Statement]) -> Routine:
        return [
            self._step(item, following) if isinstance(item, Task) else with_bodies(item, self._with_steps)
            for item, following in zip(routine, [*routine[1:], None], strict=False)
        ]

    def _step(self, task: Task, following: Statement | None) -> Step:
        primitive, writes = task.primitive, self._feed_of(following)
        images: Dimension = 1
        if writes or isinstance(primitive, Contraction):
            images, primitive = primitive.output.shape[0], _one_image(primitive)
        call = self._catalog.call(primitive, by_rows=bool(writes))
        sources = task.sources or (following.sources if writes and isinstance(following, Task) else ())
        step = Step(
            task.primitive,
            sources,
            len(self.steps),
            call.kernel,
            tuple(self._argument(argument, sources) for argument in call.arguments),
            images,
            call.extent,
            product(primitive.output.shape) * primitive.output.dtype.itemsize,
            self._feed_of(task),
            writes,
        )
        self.steps.append(step)
        return step

    def _feed_of(self, consumer: Statement | None) -> Feed | None:
        if not (isinstance(consumer, Task) and consumer in self._feeds and isinstance(consumer.primitive, Contraction)):
            return None
        view, window = consumer.primitive.input, consumer.primitive.window
        border: Border = self._feeds[consumer]
        (top, bottom), (left, right) = border.padding
        pixel = view.shape[3] * view.dtype.itemsize
        pitch, width = view.shape[2] * pixel, (view.shape[2] - left - right) * pixel
        return Feed(
            view.buffer, pitch, top, bottom, left * pixel, width, border.fill, window.strides[0], window.spans[0]
        )

    def _argument(
        self, argument: Location | Problem | Dimension, sources: Sequence[Source]
    ) -> Location | Constant | Dimension:
        if isinstance(argument, Problem):
            return self.problems.status(sources, argument.message)
        if isinstance(argument, Location) and argument.buffer.data is not None:
            return Constant(self._pool.add(argument.buffer.data) + argument.offset * argument.buffer.dtype.itemsize)
        return argument


class Notes(NamedTuple):
    """How a plan was made."""

    graph: Graph
    steps: Sequence[Step]
    schedules: Sequence[Schedule]


def compile_plan(
    graph: Graph, target: Target, pool: ConstantPool, *, float16: bool = False, routine: Routine | None = None
) -> NativePlan:
    with objects.Builder(target) as builder:
        compilation = Compilation(graph, target, pool, float16=float16, routine=routine, written=builder.add)
        schedules = compilation.schedules()
        kernels, machine = builder.finish()
    return NativePlan(
        machine,
        kernels,
        tuple(schedule.program for schedule in schedules),
        tuple(value.dtype for value in graph.outputs),
        tuple(compilation.problems.numbers),
        notes=Notes(graph, compilation.steps, schedules),
    )


def _usual_sizes(graph: Graph) -> dict[str, int]:
    return {
        extent.name: default_of(extent) or (1 if axis == 0 else USUAL_SIDE if value.rank > 3 else USUAL_LENGTH)
        for value in reversed(graph.inputs)
        for axis, extent in enumerate(value.shape)
        if isinstance(extent, Symbolic) and extent.name
    }


def _cuts(items: Sequence[Item]) -> list[object]:
    return [len(item.steps) if isinstance(item, Chain) else list(map(_cuts, bodies(item))) for item in items]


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
