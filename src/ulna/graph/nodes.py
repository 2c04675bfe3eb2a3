"""Values, nodes and graphs.

A value knows the node that made it, and a graph is whatever its outputs depend on, so dead code never
exists. All three are immutable once built: a pass makes a new graph.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ulna import limits
from ulna.errors import ModelError
from ulna.forking import cached_property
from ulna.graph.dimensions import Shape, Symbolic
from ulna.graph.metadata import Metadata
from ulna.graph.operator import Operator, Tensor
from ulna.graph.types import DType, Element, Quantization, TensorType
from ulna.records import Array, Record, instances


@dataclass(frozen=True)
class Source(Record):
    """A layer of the user's model, as its file names and numbers it."""

    name: str
    operator: str
    index: int | None = None

    def __str__(self) -> str:
        operator = self.operator if self.operator.isprintable() else repr(self.operator)  # A file may name its own.
        return f"{operator} {self.name!r}" if self.name else f"{operator} #{self.index}"


@dataclass(eq=False, repr=False)
class Value:
    """A tensor in a graph: a node's output, a constant or an input. `name` and `index` are the file's."""

    type: TensorType
    name: str = ""
    index: int | None = None
    producer: Node | None = None
    data: Array | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def element(self) -> Element:
        return self.type.element

    @property
    def quantization(self) -> Quantization | None:
        return self.type.quantization

    @property
    def operator(self) -> Operator | None:
        """The operator that made this value."""
        return self.producer.operator if self.producer else None

    @property
    def tensor(self) -> Tensor:
        """A constant as an operand."""
        assert self.data is not None
        return Tensor(self.data, self.element)

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"


def constant(data: ArrayLike, quantization: Quantization | None = None, name: str = "") -> Value:
    array = np.asarray(data)
    return Value(Element(array.dtype, quantization).of_shape(array.shape), name, data=array)


def placeholder(type: TensorType, name: str = "") -> Value:
    """An input of a graph."""
    return Value(type, name)


_serial_numbers = itertools.count()


class Node:
    """An operator applied to values. Output types are inferred, unless the caller has them from a twin."""

    def __init__(
        self,
        operator: Operator,
        inputs: Iterable[Value | None],
        types: Sequence[TensorType] | None = None,
        sources: Iterable[Source] = (),
    ) -> None:
        self.operator = operator
        self.inputs = tuple(inputs)
        self.operands = list(filter(None, self.inputs))
        """The inputs that are present."""
        self.sources = tuple(sources)
        # A node is made after its inputs, so the order of creation is a valid order of execution.
        self.serial_number = next(_serial_numbers)
        if types is None:
            types = _as_tuple(operator.infer(*(value and value.type for value in self.inputs)))
            for type in types:
                limits.check_tensor(type.shape, type.dtype.itemsize)
        self.outputs = tuple([Value(type, producer=self) for type in types])

    @property
    def output(self) -> Value:
        (output,) = self.outputs
        return output

    @cached_property
    def subgraphs(self) -> tuple[Graph, ...]:
        return tuple(instances(self.operator, Graph))

    @cached_property
    def symbols(self) -> frozenset[str]:
        """The symbols in the operator's attributes."""
        return frozenset().union(*(dimension.symbols for dimension in instances(self.operator, Symbolic)))

    def evaluate(self, arrays: Sequence[Array | None]) -> tuple[Array, ...]:
        """The operator's NumPy meaning, for one array (or None) for each input."""
        pairs = zip(self.inputs, arrays, strict=True)
        tensors = [None if not value or array is None else Tensor(array, value.element) for value, array in pairs]
        with np.errstate(all="ignore"):
            return tuple(map(np.asarray, _as_tuple(self.operator.evaluate(*tensors))))

    def __str__(self) -> str:
        return ", ".join(map(str, self.sources)) or self.operator.name

    def __repr__(self) -> str:
        return f"{list(self.outputs)} = {self.operator}{self.inputs}"


_Results = TypeVar("_Results", bound=Value | Sequence[Value | None] | None)


class Attribution:
    """Says which layers of the user's model some nodes come from: `Attribution(*sources).of(apply(...))`.

    It covers the nodes that are made after it, so it must be made first.
    """

    def __init__(self, *sources: Source) -> None:
        self._sources = sources if len(sources) < 2 else tuple(dict.fromkeys(sources))
        self._start = next(_serial_numbers)

    def of(self, results: _Results) -> _Results:
        """Give the sources to the new nodes behind the results, in subgraphs too, that have none yet."""
        values: Any = [results] if isinstance(results, Value) else results or ()
        pending, seen = [value.producer for value in values if value], set()
        while pending:
            if (node := pending.pop()) and node.serial_number > self._start and node not in seen:
                seen.add(node)
                node.sources = node.sources or self._sources
                pending += [value.producer for value in node.inputs if value]
                pending += [inner for subgraph in node.subgraphs for inner in subgraph.nodes]
        return results


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


@dataclass(frozen=True, eq=False)
class State:
    """A tensor that lasts between runs: `before` holds `initial` at first, then the last run's `after`."""

    before: Value
    after: Value
    initial: Array
    is_entropy: bool = False
    """Whether the runtime replaces the first element of `initial` with random bits, or with those of a seed."""


@dataclass(eq=False, repr=False)
class Graph(Record):
    """A network: everything that its outputs and states depend on.

    An input is known by its value's name. An output has a name of its own, because one value may stand
    for several. A subgraph of a node is closed: all that it reads is among its inputs or constant.
    """

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    output_names: Sequence[str] = ()
    states: Sequence[State] = ()
    metadata: Metadata = field(default_factory=Metadata)
    """What a graph that is handed to a user keeps of its file's. It is saved beside the graph, not within it."""
    nodes: Sequence[Node] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs, self.outputs, self.states = tuple(self.inputs), tuple(self.outputs), tuple(self.states)
        self.output_names = tuple(self.output_names or (value.name for value in self.outputs))
        nodes: set[Node] = set()
        seen, pending = set(self.arguments), list(self.results)
        while pending:
            value = pending.pop()
            if value in seen or value.data is not None:
                continue
            if value.producer is None:
                raise ModelError(f"{value!r} is read, but is neither an input nor computed")
            seen.add(value)
            if value.producer not in nodes:
                nodes.add(value.producer)
                pending += value.producer.operands
        self.nodes = tuple(sorted(nodes, key=attrgetter("serial_number")))

    @property
    def arguments(self) -> tuple[Value, ...]:
        """The inputs, then each state as a run finds it."""
        return (*self.inputs, *(state.before for state in self.states))

    @property
    def results(self) -> tuple[Value, ...]:
        """The outputs, then each state as a run leaves it."""
        return (*self.outputs, *(state.after for state in self.states))

    @cached_property
    def uses(self) -> Counter[Value]:
        """How often each value is read, by nodes and as a result."""
        return Counter([*self.results, *[value for node in self.nodes for value in node.operands]])

    def stored_fields(self) -> dict[str, Any]:
        """Values are listed once and named by position. Nodes store no types: loading infers them again."""
        read = [*(value for node in self.nodes for value in node.operands), *self.results]
        leaves = list(dict.fromkeys([*self.arguments, *(value for value in read if value.data is not None)]))
        values = leaves + [value for node in self.nodes for value in node.outputs]
        arguments = set(self.arguments)
        position = {value: index for index, value in enumerate(values)}
        entropy = [index for index, state in enumerate(self.states) if state.is_entropy]
        return {
            **({"entropy": entropy} if entropy else {}),
            "leaves": [(value.type, None if value in arguments else value.data) for value in leaves],
            "names": [(value.name, value.index) for value in values],
            "nodes": [
                (node.operator, [position[value] if value else None for value in node.inputs], node.sources)
                for node in self.nodes
            ],
            "inputs": [position[value] for value in self.inputs],
            "outputs": [position[value] for value in self.outputs],
            "output_names": self.output_names,
            "states": [(position[state.before], position[state.after], state.initial) for state in self.states],
        }

    @classmethod
    def from_stored_fields(cls, fields: dict[str, Any]) -> Self:
        values = [Value(type, data=data) for type, data in fields["leaves"]]
        for value in values:
            if value.data is not None and (value.data.dtype, value.data.shape) != (value.dtype, value.shape):
                raise ModelError(f"a stored constant is not the {value.type} that it claims to be")
        for operator, inputs, sources in fields["nodes"]:
            operands = [None if index is None else values[index] for index in inputs]
            values += Node(operator, operands, sources=sources).outputs
        for value, (name, index) in zip(values, fields["names"], strict=True):
            value.name, value.index = name, index
        return cls(
            [values[index] for index in fields["inputs"]],
            [values[index] for index in fields["outputs"]],
            fields["output_names"],
            [
                State(values[before], values[after], initial, index in fields.get("entropy", ()))
                for index, (before, after, initial) in enumerate(fields["states"])
            ],
        )

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes: {list(self.inputs)} -> {list(self.outputs)}>"
