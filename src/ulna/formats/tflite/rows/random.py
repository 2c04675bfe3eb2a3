"""Random numbers. `Flow` gives each of these layers the generator's state as its last input."""

from __future__ import annotations

import tflite

from ulna.formats import terms
from ulna.formats.tflite.rows.call import Call, row
from ulna.graph import Value, require
from ulna.ops import random


def _key(call: Call, inputs: int) -> Value:
    """Two seeds of zero mean that there is none."""
    require(len(call.inputs) == inputs + 1, f"it takes {inputs} input(s)")
    state, options = call[inputs], call.options(tflite.RandomOptions)
    call.write(inputs, terms.add(state, 1))
    if not (options.Seed or options.Seed2):
        return random.key_of(state, None)
    return random.split(random.key_of(state, int(options.Seed)), int(options.Seed2))


@row("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def noise(call: Call) -> Value:
    draw = random.uniform if call.name == "RANDOM_UNIFORM" else random.normal
    return draw(_key(call, 1), tuple(call.dimensions(0)), call.result.dtype)


@row("MULTINOMIAL")
def multinomial(call: Call) -> Value:
    return random.categorical(_key(call, 2), call[0], call.dimension(1), call.result.dtype)
