"""What a model keeps between runs: recurrent state, the keys of random numbers, and carried inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ulna.errors import InputError
from ulna.records import Array, Record
from ulna.runtime.specs import TensorSpec


@dataclass(eq=False, repr=False)
class Carried(Record):
    """An input that an output feeds."""

    spec: TensorSpec
    position: int
    """Among the states."""
    axis: int | None
    """Along which it is a store with room to spare. The next state's first extent then says how much is filled."""


@dataclass(eq=False, repr=False)
class StateLayout(Record):
    """What a model keeps from one run to the next."""

    initial: tuple[Array, ...] = ()
    entropy: tuple[int, ...] = ()
    """The positions of the states that begin with random bits: see `State.is_entropy`."""
    carried: tuple[Carried, ...] = ()


class Memory:
    """Its model's lock guards it."""

    def __init__(self, layout: StateLayout, seed: int | None) -> None:
        self.layout, self._seed = layout, seed
        self.reset()

    def reset(self) -> None:
        arrays = list(self.layout.initial)
        for position in self.layout.entropy:
            arrays[position] = arrays[position].copy()
            arrays[position].flat[0] = np.random.default_rng(self._seed).integers(2**63)
        self._arrays = arrays
        self._awaited = [entry.spec for entry in self.layout.carried if str in map(type, entry.spec.shape)]

    def recall(self, given: Mapping[str, Array]) -> list[Array]:
        """The state for a run, with those carried inputs that the run gives."""
        if missing := [spec for spec in self._awaited if spec.name not in given]:
            raise InputError(f"the carried input {missing[0]} has an open shape, so the first run must give it")
        if not any(entry.spec.name in given for entry in self.layout.carried if given):
            return self._arrays
        arrays = list(self._arrays)
        for entry in self.layout.carried:
            position, array = entry.position, given.get(entry.spec.name)
            if entry.axis is None:
                arrays[position] = arrays[position] if array is None else array
            else:  # Stores grow together, so all start again with no room to spare.
                held = range(len(arrays[position + 1]))
                array = arrays[position].take(held, entry.axis) if array is None else np.array(array, order="C")
                arrays[position : position + 2] = array, np.empty((array.shape[entry.axis], 0), np.int64)
        return arrays

    def keep(self, arrays: list[Array]) -> None:
        self._arrays, self._awaited = arrays, []

    def fits(self, other: StateLayout) -> bool:
        """Whether the model, compiled again with that layout, can go on from this state."""

        def form(layout: StateLayout) -> object:
            carried = {entry.position: entry.axis for entry in layout.carried}
            return carried, [array.shape for position, array in enumerate(layout.initial) if position not in carried]

        return form(self.layout) == form(other)
