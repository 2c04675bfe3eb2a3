"""Giving each contraction the input that its kernel wants: padded, contiguous and in the dot product's type.

The conversion is a `Map` into a new buffer. Fusion then folds it into the layer before, which so writes the
wanted form directly, and the program keeps only a band of that buffer's rows at a time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulna.backends.cpu.recipes.portable import Recipes
from ulna.graph.types import code_range, is_float
from ulna.lowering.expression import load
from ulna.lowering.fusion import fuse
from ulna.lowering.primitives import Contraction, Map, Reduce
from ulna.lowering.routine import Routine, Statement, Task, tasks, with_bodies
from ulna.lowering.safety import require_safe
from ulna.lowering.views import Buffer, Role, View
from ulna.ops.windows import Padding, Window


@dataclass(frozen=True)
class Border:
    """The padding of a staged buffer, which the program fills."""

    padding: Padding = ((0, 0), (0, 0))
    fill: int = 0


def _fits_float16(primitive: Contraction) -> bool:
    return all((np.abs(array) <= np.finfo(np.float16).max).all() for array in (primitive.weights, primitive.bias))


class Staging:
    def __init__(self, routine: Routine, recipes: Recipes, *, float16: bool = False) -> None:
        """With `float16`, which the target must have, float contractions are given that type."""
        self._recipes, self._float16 = recipes, float16
        self._borders: dict[Buffer, Border] = {}
        self.feeds: dict[Task, Border] = {}
        """The tasks whose whole input is written by the task before them, and read by no other."""
        fused = fuse(self._staged(fuse(routine)), keeping_shape=self._borders)
        require_safe(fused)
        self._writers = Counter(task.primitive.output.buffer for task in tasks(fused))
        self._readers = Counter(view.buffer for task in tasks(fused) for view in task.primitive.reads())
        self.routine = self._chained(fused)

    def _staged(self, routine: Sequence[Statement]) -> Routine:
        staged: Routine = []
        for item in routine:
            if not isinstance(item, Task):
                staged.append(with_bodies(item, self._staged))
            elif isinstance(item.primitive, Contraction):
                *copies, contraction = self._with_staging(item.primitive)
                staged += [*(Task(copy, ()) for copy in copies), Task(contraction, item.sources)]
            else:
                staged.append(item)
        return staged

    def _with_staging(self, primitive: Contraction) -> list[Map | Contraction]:
        view, window, zero_point = primitive.input, primitive.window, primitive.zero_point
        halved = self._float16 and is_float(view.dtype) and _fits_float16(primitive)
        dot = self._recipes.dot_for(primitive, np.dtype(np.float16) if halved else view.dtype)
        # Wide types hold the input less its zero point. Bytes are only moved to the other signedness.
        shift = zero_point if dot.input.itemsize > 1 else code_range(view.dtype)[0] - code_range(dot.input)[0]
        reads_past_end = view.shape[3] % dot.depth != 0 and view.buffer.role is not Role.TEMPORARY
        contiguous = view.strides[3] == 1 or view.shape[3] == 1
        if contiguous and view.dtype == dot.input and not (window.is_padded or shift or reads_past_end):
            return [primitive]

        if window.size == (1, 1) and not window.is_padded:  # Convert only the pixels that a stride meets.
            for axis, stride in enumerate(window.strides, 1):
                view = view.slice(axis, 0, primitive.output.shape[axis], stride)
            window = Window.valid((1, 1))
        (top, bottom), (left, right) = window.padding
        batch, height, width, channels = view.shape
        padded = View.allocate(dot.input, (batch, top + height + bottom, left + width + right, channels))
        self._borders[padded.buffer] = Border(window.padding, (zero_point - shift) % 256)
        stored = (load(view) if is_float(view.dtype) else load(view).cast(np.int16) - shift).cast(dot.input)
        valid = Window.valid(window.size, window.strides, window.dilations)
        return [
            Map(padded.region((0, top, left, 0), view.shape), stored),
            replace(primitive, input=padded, window=valid, zero_point=zero_point - shift, origin=view.dtype),
        ]

    def _chained(self, routine: Sequence[Statement]) -> Routine:
        """Move each producer that feeds a contraction to just before it, and note the pair."""
        pending = list(routine)
        ordered: Routine = []
        written = {item.primitive.output.buffer: item for item in routine if isinstance(item, Task)}
        placed: set[Statement] = set()
        while pending:
            item = pending.pop()
            if item in placed:
                continue
            placed.add(item)
            ordered.append(with_bodies(item, self._chained))
            if isinstance(item, Task) and isinstance(item.primitive, Contraction):
                producer = written.get(item.primitive.input.buffer)
                if producer and producer not in placed and self._feeds(producer, item.primitive):
                    self.feeds[item] = self._borders.get(item.primitive.input.buffer, Border())
                    pending.append(producer)
        return ordered[::-1]

    def _feeds(self, producer: Task, consumer: Contraction) -> bool:
        buffer = consumer.input.buffer
        if buffer in self._borders:
            return True
        alone = buffer.role is Role.TEMPORARY and self._readers[buffer] == self._writers[buffer] == 1
        # Buffers that are written more than once are the only ones whose order of use matters.
        movable = all(self._writers[view.buffer] <= 1 for view in producer.primitive.reads())
        return (
            alone
            and movable
            and producer.primitive.output == consumer.input
            and consumer.input.is_whole
            and isinstance(producer.primitive, Contraction | Map | Reduce)
        )
