"""A compiled graph: stages that pass arrays along in numbered slots. A model that is wholly on `cpu` has one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from ulna.errors import SizeError
from ulna.graph import Symbolic, TensorType
from ulna.graph.dimensions import Sizes, substitute
from ulna.records import Array, Record

Runner: TypeAlias = Callable[[Sequence[Array], Sizes], list[Array]]


@dataclass(frozen=True)
class Placement(Record):
    """Where one layer of the model runs."""

    layer: str
    operator: str
    backend: str
    declined: tuple[tuple[str, str], ...] = ()
    """Each backend that was preferred, with its reason for not taking the layer."""


class Host(NamedTuple):
    """What a pipeline is started with."""

    constants: Array
    threads: int
    backends: Sequence[Any] = ()
    """For the stages that are not native code."""
    compile: Callable[[Any, Host], Runner] | None = None
    """Starts a graph that a stage has made during a run."""
    start: Callable[[Work, Host], Runner] = lambda work, host: work.start(host)
    """Starts each stage. A profiler has its own."""


class Work(Record):
    """What a stage does."""

    owns_outputs: ClassVar[bool] = True
    """Whether the arrays that it returns are always new."""
    checks_shapes: ClassVar[bool] = False
    """Whether it raises `SizeError` itself for inputs of the right rank that do not fit."""

    def start(self, host: Host) -> Runner:
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class Stage(Record):
    """A piece of work, with the slots that it reads and writes."""

    work: Work
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    output_types: tuple[TensorType, ...] = ()
    """Empty if no later stage needs the sizes that they show."""


@dataclass(eq=False, repr=False)
class Pipeline(Record):
    """Inert data, as an artifact holds it. The first slots are the graph's arguments, then its constants."""

    argument_types: tuple[TensorType, ...] | None
    """None if the one stage is the whole graph, and checks them itself."""
    unused: tuple[int, ...]
    """The arguments that nothing reads. Their axes may disagree with others of the same name."""
    constants: tuple[Array, ...]
    stages: tuple[Stage, ...]
    results: tuple[int, ...]

    def start(self, host: Host) -> Runner:
        """A function from the graph's arguments to its results, which the caller then owns."""
        runners, argument_types = [host.start(stage.work, host) for stage in self.stages], self.argument_types
        if argument_types is None:
            return runners[0]

        last_use = {slot: stage for stage in self.stages for slot in stage.inputs if slot not in self.results}
        owned = {slot for stage in self.stages if stage.work.owns_outputs for slot in stage.outputs}
        copied = [slot not in owned or slot in self.results[:index] for index, slot in enumerate(self.results)]
        used = [position for position in range(len(argument_types)) if position not in self.unused]

        def run(arguments: Sequence[Array], outer_sizes: Sizes) -> list[Array]:
            slots = dict(enumerate((*arguments, *self.constants)))
            sizes = dict(outer_sizes)
            for position in (*used, *self.unused):
                _bind(argument_types[position], arguments[position], sizes)
            for position in used:
                _check(argument_types[position], arguments[position], sizes)
            for stage, runner in zip(self.stages, runners, strict=True):
                arrays = runner([slots[slot] for slot in stage.inputs], sizes)
                for type, array in zip(stage.output_types, arrays, strict=False):
                    _bind(type, array, sizes)
                slots.update(zip(stage.outputs, arrays, strict=True))
                for slot in stage.inputs:
                    if last_use.get(slot) is stage:
                        slots.pop(slot, None)
            pairs = zip(self.results, copied, strict=True)
            return [np.array(slots[slot], order="C") if copy else slots[slot] for slot, copy in pairs]

        return run


def _bind(type: TensorType, array: Array, sizes: dict[str, int]) -> None:
    """A symbol takes its value from the first array that has it as an extent."""
    for extent, size in zip(type.shape, array.shape, strict=False):
        if isinstance(extent, Symbolic) and extent.name:
            sizes.setdefault(extent.name, size)


def _check(type: TensorType, array: Array, sizes: Sizes) -> None:
    if type.shape != array.shape and (expected := [substitute(n, sizes) for n in type.shape]) != list(array.shape):
        raise SizeError(f"the inputs' shapes do not fit the model or each other: {list(array.shape)} is not {expected}")
