"""The counted loop that collects a result from each iteration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulna import limits
from ulna.errors import InputError
from ulna.graph import Graph, Shape, TensorType, require
from ulna.graph.dimensions import assume_equal
from ulna.ops.control import ControlFlow, Runner, _require_condition, _require_types
from ulna.records import Array


@dataclass(frozen=True)
class For(ControlFlow):
    """Takes an int64 limit on the iterations, a condition, the carried tensors, and tensors that stay the same.

    The body takes the iteration's number in place of the limit. It gives the next condition, the next carried
    tensors, and tensors to collect. The loop gives the last carried tensors, and each collection as one stack.
    """

    body: Graph
    carried: int
    shapes: tuple[Shape, ...]
    """Of the outputs. An extent that depends on how the loop runs is a symbol of its own."""

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        state, outputs = 1 + self.carried, self.body.outputs
        require(0 < state <= min(len(inputs) - 1, len(outputs)), f"a loop cannot carry {self.carried} tensors")
        require(inputs[0].dtype == np.int64 and not inputs[0].rank, f"a loop's limit cannot be {inputs[0]}")
        _require_condition(inputs[1])
        _require_types(inputs, self.body.inputs, "the body's inputs")
        _require_types(
            [value.type for value in outputs[:state]], self.body.inputs[1 : 1 + state], "the carried tensors"
        )
        require(len(self.shapes) == len(outputs) - 1, "a loop needs one shape for each output")
        for position, (shape, value) in enumerate(zip(self.shapes, outputs[1:], strict=True)):
            own = shape if position < self.carried else shape[1:]
            # A symbol here may be the loop's own, for an extent that changes from turn to turn.
            pairs = zip(own, value.shape, strict=False)
            fits = len(own) == value.rank and all(assume_equal(a, b) for a, b in pairs if isinstance(a, int))
            require(fits, f"a loop's output of {value.type} cannot be {list(shape)}")
        return tuple(value.type.with_shape(shape) for value, shape in zip(outputs[1:], self.shapes, strict=True))

    def direct(self, run: Runner, arrays: Sequence[Array]) -> Sequence[Array]:
        count = 1 + self.carried
        state, fixed = arrays[1 : 1 + count], arrays[1 + count :]
        collections: list[list[Array]] = [[] for _ in self.body.outputs[count:]]
        collected = 0
        for iteration in range(arrays[0].item()):
            if not state[0].item():
                break
            results = run(self.body, [np.array(iteration, np.int64), *state, *fixed])
            state = results[:count]
            collected += sum(array.nbytes for array in results[count:])
            limits.TENSOR_BYTES.check(collected, "a loop has collected {} bytes", InputError)
            for collection, array in zip(collections, results[count:], strict=True):
                collection.append(array)
        types = (value.type for value in self.body.outputs[count:])
        return [*state[1:], *map(_stacked, collections, types)]


def _stacked(arrays: Sequence[Array], type: TensorType) -> Array:
    if not arrays:
        return np.empty((0, *(extent if isinstance(extent, int) else 0 for extent in type.shape)), type.dtype)
    if any(array.shape != arrays[0].shape for array in arrays):
        raise InputError("a tensor that a loop collects changes its shape between iterations")
    return np.stack(arrays)
