"""Loops that carry sequences, as loops that carry and collect only tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from ulna.formats.onnx.sequences import Form, TensorList, joined, listing, refilled, tensors_in
from ulna.graph import Dimension, Value, require
from ulna.graph.dimensions import UndecidableError
from ulna.ops import layouts

Step: TypeAlias = Callable[[Value, Sequence[Value], Mapping[str, Value]], list[Value]]
"""From the iteration's number, the condition and the carried values, and those of the surroundings by name, to the
next condition, the next carried values, and the tensors to collect."""
Loop: TypeAlias = Callable[[Sequence[Value], Step], Sequence[Value]]
"""From the first condition and carried tensors, and a step, to the last carried tensors and the collected ones."""


def with_sequences(
    loop: Loop, state: Sequence[Value], step: Step, is_fixed: Callable[[Dimension], bool]
) -> Sequence[Value]:
    """What `loop` would give if it took sequences. `is_fixed` says whether an extent is the same in every turn."""
    if not any(isinstance(value, TensorList) for value in state):
        return loop(state, step)
    try:
        return _Appending(state, step).results(loop, is_fixed)
    except UndecidableError:
        return _carrying(loop, state, step)


def _carrying(loop: Loop, state: Sequence[Value], step: Step) -> Sequence[Value]:
    """Each turn sees the whole of every sequence, whose items must keep the form that the first ones have."""
    forms = {place: Form.of([value]) for place, value in enumerate(state) if isinstance(value, TensorList)}

    def held(values: Sequence[Value]) -> list[Value]:
        values = list(values)
        for place, form in forms.items():
            sequence = _sequence(values[place])
            sequence.require_whole()
            if Form.of([sequence, _sequence(state[place])]).layout != form.layout:
                raise UndecidableError("the items that a loop adds to a sequence differ from the first")
            values[place] = form.holding(sequence)
        return values

    first = held(state)

    def flat_step(counter: Value, tensors: Sequence[Value], outside: Mapping[str, Value]) -> list[Value]:
        return tensors_in(held(step(counter, refilled(first, tensors), outside)))

    return refilled(first[1:], loop(tensors_in(first), flat_step))


def _sequence(value: Value) -> TensorList:
    require(isinstance(value, TensorList), "a loop's body turns a sequence into a tensor")
    assert isinstance(value, TensorList)
    return value


class _Appending:
    """A loop that only appends to its sequences. Items of a fixed shape are collected, and others grow a tensor."""

    def __init__(self, state: Sequence[Value], step: Step) -> None:
        self.state, self.step = state, step
        self.sequences = {place: value for place, value in enumerate(state) if isinstance(value, TensorList)}
        self.places = [place for place in range(len(state)) if place not in self.sequences]
        self.added: dict[int, TensorList] = {}
        """What the turn that was translated last appends to each sequence."""
        self.collected: list[int] = []
        self.growing: dict[int, Form] = {}

    def results(self, loop: Loop, is_fixed: Callable[[Dimension], bool]) -> list[Value]:
        tensors = [self.state[place] for place in self.places]
        loop(tensors, self._turn)  # This shows what is appended.
        for place, added in self.added.items():
            form = Form.of([added], is_fixed) if added.parts else None
            if form and (added.layout, form.layout) == ("list", "stack"):
                self.collected.append(place)
            elif form:
                self.growing[place] = form
        empty = self._empty()
        results = refilled([*tensors[1:], *empty], loop([*tensors, *tensors_in(empty)], self._turn))
        count = len(tensors) - 1 + len(empty)
        values = dict(zip([*self.places[1:], *self.growing], results, strict=False))
        for place, turns in zip(self.collected, results[count:], strict=False):
            stack = layouts.reshape(turns, (turns.shape[0] * turns.shape[1], *turns.shape[2:]))
            values[place] = self.sequences[place].with_parts([stack], "stack")
        for place, first in self.sequences.items():
            values[place] = joined(first, _sequence(values[place])) if place in values else first
        return [*(values[place] for place in range(1, len(self.state))), *results[count + len(self.collected) :]]

    def _empty(self) -> list[TensorList]:
        return [form.holding(listing(self.sequences[place].element)) for place, form in self.growing.items()]

    def _turn(self, counter: Value, tensors: Sequence[Value], outside: Mapping[str, Value]) -> list[Value]:
        tails = {place: replace(listing(first.element), follows=object()) for place, first in self.sequences.items()}
        given: dict[int, Value] = {**dict(zip(self.places, tensors, strict=False)), **tails}
        results = self.step(counter, [given[place] for place in range(len(self.state))], outside)
        require(len(results) >= len(self.state), f"its body must have at least {len(self.state)} outputs")
        self.added = {place: _sequence(results[place]) for place in tails}
        if any(self.added[place].follows is not tail.follows for place, tail in tails.items()):
            raise UndecidableError("a loop replaces a sequence that it carries")
        so_far = refilled(self._empty(), tensors[len(self.places) :])
        grown = (
            joined(_sequence(head), form.holding(self.added[place]))
            for head, (place, form) in zip(so_far, self.growing.items(), strict=True)
        )
        stacks = (layouts.stack(self.added[place].parts, 0) for place in self.collected)
        return [*(results[place] for place in self.places), *tensors_in(grown), *stacks, *results[len(self.state) :]]
