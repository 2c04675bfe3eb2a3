"""A compiled graph: stages that pass arrays along in numbered slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ulna.backends import Backend
from ulna.errors import InputError
from ulna.graph import Symbolic, TensorType
from ulna.graph.axis_names import hint
from ulna.graph.dimensions import Sizes
from ulna.records import Array, Record

if TYPE_CHECKING:
    from ulna.compiler.stages import Work

Runner: TypeAlias = Callable[[Sequence[Array], Sizes], list[Array]]


@dataclass(frozen=True)
class Placement(Record):
    """Where one layer of the model runs."""

    layer: str
    operator: str
    backend: str
    declined: tuple[tuple[str, str], ...] = ()
    """Each backend that was preferred, with its reason for not taking the layer."""


@dataclass(frozen=True)
class Stage(Record):
    work: Work
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    output_types: tuple[TensorType, ...]


@dataclass(frozen=True, eq=False)
class Pipeline(Record):
    """Inert data, as the cache holds it. The first slots are the graph's arguments, then its constants."""

    argument_types: tuple[TensorType, ...]
    constants: tuple[Array, ...]
    stages: tuple[Stage, ...]
    results: tuple[int, ...]
    placement: tuple[Placement, ...]

    def start(self, backends: Sequence[Backend]) -> Runner:
        """A function from the graph's arguments to its results, which the caller then owns."""
        runners = [stage.work.start(backends) for stage in self.stages]
        match self.stages:
            case [only] if (
                (only.inputs, only.outputs) == (tuple(range(len(self.argument_types))), self.results)
                and only.work.owns_outputs
                and all(type.is_static for type in self.argument_types)
            ):
                return runners[0]

        last_use = {slot: stage for stage in self.stages for slot in stage.inputs if slot not in self.results}
        owned = {slot for stage in self.stages if stage.work.owns_outputs for slot in stage.outputs}
        copied = [slot not in owned or slot in self.results[:index] for index, slot in enumerate(self.results)]

        def run(arguments: Sequence[Array], outer_sizes: Sizes) -> list[Array]:
            slots = dict(enumerate((*arguments, *self.constants)))
            sizes = dict(outer_sizes)
            _bind(self.argument_types, arguments, sizes)
            for stage, runner in zip(self.stages, runners, strict=True):
                arrays = runner([slots[slot] for slot in stage.inputs], sizes)
                _bind(stage.output_types, arrays, sizes)
                slots.update(zip(stage.outputs, arrays, strict=True))
                for slot in stage.inputs:
                    if last_use.get(slot) is stage:
                        slots.pop(slot, None)
            pairs = zip(self.results, copied, strict=True)
            return [np.array(slots[slot], order="C") if copy else slots[slot] for slot, copy in pairs]

        return run


def _bind(types: Sequence[TensorType], arrays: Sequence[Array], sizes: dict[str, int]) -> None:
    """A symbol takes its value from an array that has it as an extent."""
    found: dict[str, int] = {}
    for type, array in zip(types, arrays, strict=True):
        for extent, size in zip(type.shape, array.shape, strict=False):
            if isinstance(extent, Symbolic) and extent.name and found.setdefault(extent.name, size) != size:
                raise InputError(f"got {list(array.shape)}, where {hint(extent.name)} = {found[extent.name]}")
    sizes |= found
