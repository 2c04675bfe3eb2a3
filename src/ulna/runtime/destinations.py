"""The caller's own arrays as a run's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ulna.errors import InputError
from ulna.records import Array


def check_destinations(out: Any, names: Sequence[str], inputs: Sequence[Array]) -> Mapping[str, Array]:
    """`out` by name, with all checked that is known before the run."""
    if not isinstance(out, Mapping):
        if len(set(names)) != 1:
            raise InputError(f"pass `out` as a dict by name: the model's outputs are {list(names)}")
        out = {names[0]: out}
    earlier: dict[str, Array] = {}
    for name, array in out.items():
        if name not in names:
            raise InputError(f"there is no output {name!r}; the outputs are {list(names)}")
        if not isinstance(array, np.ndarray):
            raise InputError(f"the output {name!r} is written into a NumPy array, not {type(array).__name__}")
        if not array.flags.writeable:
            raise InputError(f"the array for the output {name!r} is read-only")
        if array.size and any(
            not stride and extent > 1 for stride, extent in zip(array.strides, array.shape, strict=True)
        ):
            raise InputError(f"the array for the output {name!r} is broadcast, so its elements share memory")
        if any(np.shares_memory(array, given) for given in inputs):
            raise InputError(f"the array for the output {name!r} overlaps an input")
        for other, taken in earlier.items():
            if np.shares_memory(array, taken):
                raise InputError(f"the arrays for the outputs {other!r} and {name!r} overlap")
        earlier[name] = array
    return out


def deliver(outputs: dict[str, Array], destinations: Mapping[str, Array]) -> dict[str, Array]:
    """Write all or nothing. A shape may depend on the data, so only a result can tell what fits."""
    for name, array in destinations.items():
        result = outputs[name]
        if array.dtype != result.dtype or array.shape != result.shape:
            raise InputError(
                f"the output {name!r} is {result.dtype}{list(result.shape)}, "
                f"but its array is {array.dtype}{list(array.shape)}"
            )
    for name, array in destinations.items():
        array[...] = outputs[name]
        outputs[name] = array
    return outputs
