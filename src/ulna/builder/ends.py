"""Where a network begins and ends: its inputs and constants, and the graph of its outputs."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike, DTypeLike

from ulna.builder.steps import Extent, dimensions, element, step
from ulna.builder.tensor import Tensor, stored, value_of
from ulna.graph import Graph, Quantization, Symbolic, Value, placeholder, require

_serial_numbers = itertools.count()
_inputs: weakref.WeakKeyDictionary[Value, int] = weakref.WeakKeyDictionary()
"""The inputs that exist, with the order in which they were made."""


@step
def input(
    name: str, shape: Sequence[Extent], dtype: DTypeLike = "float32", quantization: Quantization | None = None
) -> Tensor:
    """An input of the network. An extent that is a name may differ from run to run."""
    require(isinstance(name, str) and name, f"an input needs a name, not {name!r}")
    value = placeholder(element(dtype, quantization).of_shape(dimensions(shape)), name)
    _inputs[value] = next(_serial_numbers)
    return Tensor(value)


@step
def constant(values: ArrayLike, dtype: DTypeLike | None = None, quantization: Quantization | None = None) -> Tensor:
    """A copy of the values. By default float64 becomes float32, and Python's integers int32.

    With a quantization, integers are taken as codes, and floats are quantized, by default to int8.
    """
    return Tensor(stored(values, dtype, quantization))


@step
def graph(outputs: Tensor | Mapping[str, Tensor], inputs: Sequence[Tensor] | None = None) -> Graph:
    """The network that computes the outputs, for `ulna.load` and `ulna.save`. A lone output is named "output".

    By default its inputs are those that the outputs depend on, in the order in which they were made.
    """
    named = {"output": outputs} if isinstance(outputs, Tensor) else outputs
    require(
        isinstance(named, Mapping)
        and named
        and all(isinstance(k, str) and isinstance(named[k], Tensor) for k in named),
        "the outputs must be a tensor, or a dict of tensors by name",
    )
    results = [value_of(tensor) for tensor in named.values()]
    if inputs is None:
        uses = Graph(list(_inputs), results).uses
        arguments = sorted((value for value in uses if value in _inputs), key=_inputs.__getitem__)
    else:
        arguments = [value_of(tensor) for tensor in ([inputs] if isinstance(inputs, Tensor) else inputs)]
        require(all(value in _inputs for value in arguments), "the inputs must be tensors that `input` made")
    names = [value.name for value in arguments]
    require(len(set(names)) == len(names), f"the inputs do not have distinct names: {names}")
    built = Graph(arguments, results, list(named))
    extents = [extent for value in arguments for extent in value.shape if isinstance(extent, Symbolic)]
    used = frozenset().union(*(extent.symbols for extent in extents), *(node.symbols for node in built.nodes))
    unknown = used - {extent.name for extent in extents}
    require(not unknown, f"no input has the size {min(unknown, default='')!r} as an extent")
    return built
