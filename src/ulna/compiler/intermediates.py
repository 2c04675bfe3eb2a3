"""Making a model's inner tensors its outputs. That happens before the passes, which then keep them like any output."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence

from ulna.errors import InputError
from ulna.formats.listing import Listing
from ulna.graph import Graph


def listed(read: Callable[[Listing | None], Graph], wanted: Sequence[str] = ()) -> tuple[Graph, Listing]:
    """The graph that `read` gives, with its layers and tensors."""
    listing = Listing(frozenset(wanted))
    graph = read(listing)
    if not listing.layers:
        listing.read_off(graph)
    return graph, listing


def with_extra_outputs(read: Callable[[Listing | None], Graph], names: Sequence[str]) -> Graph:
    """The graph that `read` gives, with the named tensors after its own outputs."""
    if not names:
        return read(None)
    graph, listing = listed(read, names)
    values = {value.name: value for value in graph.inputs}
    values |= {name: tensor.value for name, tensor in listing.tensors.items() if tensor.value}
    extra = [name for name in dict.fromkeys(names) if name not in graph.output_names]
    for name in extra:
        if name not in values:
            own = [tensor.name for tensor in listing.tensors.values() if tensor.layer.name == name]
            joined = [other for other in listing.tensors if other.startswith(f"{name};")]
            near = own or joined or difflib.get_close_matches(name, listing.tensors)
            hint = f"did you mean {' or '.join(map(repr, near))}?" if near else "`ulna inspect --json` lists them"
            raise InputError(f"no layer writes a tensor {name!r}; {hint}")
    outputs = [*graph.outputs, *(values[name] for name in extra)]
    return Graph(graph.inputs, outputs, [*graph.output_names, *extra], graph.states)
