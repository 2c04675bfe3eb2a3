"""The generator of random bits."""

from __future__ import annotations

import numpy as np

from ulna.graph import Node
from ulna.lowering.context import Context, lowers
from ulna.lowering.views import View
from ulna.ops.random import PARITY, ROTATIONS, ROUNDS, Threefry


@lowers(Threefry)
def lower_threefry(context: Context, node: Node, operator: Threefry) -> View:
    shape = node.output.shape
    key, counter = (context.stored(value, shape) for value in node.operands)
    first, second = key.cast(np.uint32), (key >> 32).cast(np.uint32)
    third = first ^ second ^ PARITY
    low, high = counter.cast(np.uint32) + first, (counter >> 32).cast(np.uint32) + second
    for block in range(ROUNDS // 4):
        for rotation in ROTATIONS[4:] if block % 2 else ROTATIONS[:4]:
            low += high
            high = (high << rotation | high >> 32 - rotation) ^ low
        first, second, third = second, third, first
        low, high = low + first, high + (second + (block + 1))
    return context.map(shape, high.cast(np.int64) << 32 | low.cast(np.int64))
