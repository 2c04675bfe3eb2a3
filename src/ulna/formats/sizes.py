"""A layer's parameters as sizes.

An entry of a parameter is a number, a formula in the model's sizes, or data. Data becomes a size of its own, which a
`Measure` node defines, so only a rank or an axis has to be known at import.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ulna.formats.formulas import Formulas, Unread, least_size, simplified, tensor_of
from ulna.graph import Attribution, Dimension, Element, Graph, Node, Shape, Symbolic, Value, require
from ulna.graph.dimensions import UndecidableError, symbol
from ulna.graph.rewrite import apply
from ulna.graph.types import DType
from ulna.ops import layouts
from ulna.ops.cast import Cast
from ulna.ops.control import ControlFlow, Deferred, Opaque
from ulna.ops.extents import After, Extents, Measure
from ulna.records import Array

Entry: TypeAlias = "Dimension | Value"
"""An integer of a parameter. Data is an int64 scalar."""

of = tensor_of
_MOST_TERMS = 12
_INT64 = Element(np.dtype(np.int64))


@dataclass(eq=False, repr=False, kw_only=True)
class Probe(Value):
    """An input of resumed layers. If the importer looks at its array, the result holds for that array only."""

    array: Array
    consulted: bool = False


def known(value: Value, *, from_inputs: bool = False) -> Array:
    """The content of a parameter that cannot wait for the run, such as axes, even if nodes compute it from constants.

    With `from_inputs` they may compute it from the inputs of resumed layers too.
    """
    nodes: set[Node] = set()
    leaves, pending = set(), [value]
    while pending:
        source = pending.pop()
        node = source.producer
        if source.data is not None or (isinstance(source, Probe) and (from_inputs or source is value)):
            leaves.add(source)
        elif not node or isinstance(node.operator, Opaque | ControlFlow) or node.symbols:
            name = repr(value.name) if value.name else "a parameter"
            raise UndecidableError(f"{name} is not known until the model runs")
        elif node not in nodes:
            nodes.add(node)
            pending += node.operands
    arrays = {leaf: _content(leaf) for leaf in leaves}
    for node in sorted(nodes, key=lambda node: node.serial_number):
        results = node.evaluate([arrays[operand] if operand else None for operand in node.inputs])
        arrays.update(zip(node.outputs, results, strict=True))
    return arrays[value]


def _content(leaf: Value) -> Array:
    if isinstance(leaf, Probe):
        leaf.consulted = True
        return leaf.array
    return leaf.tensor.array


def symbols_of(values: Iterable[Value]) -> set[str]:
    """Those in the tensors' shapes, and in their entries if they are formulas."""
    return {
        name
        for value in values
        for extent in (value.operator.entries if isinstance(value.operator, Extents) else value.shape)
        if isinstance(extent, Symbolic)
        for name in extent.symbols
    }


class SizeTable:
    """The sizes of one graph that is being imported: those that it is given, and those that its nodes measure."""

    def __init__(self, given: Iterable[Value], outer: SizeTable | None = None) -> None:
        self.formulas: Formulas = outer.formulas if outer else Formulas()
        self.given: set[str] = symbols_of(given) | (outer.given | outer.measurers.keys() if outer else set())
        self.of_inputs: set[str] = outer.of_inputs if outer else self.given
        """The sizes that the model's inputs tell."""
        self.measurers: dict[str, Value] = {}
        """For each size that depends on data, the value that defines it."""
        self.reads_inputs: bool = bool(outer and outer.reads_inputs)
        """Whether parameters are read from the inputs of resumed layers, instead of being measured."""
        self._least: dict[str, int] = dict(outer._least) if outer else {}
        """For some symbols, the value below which a tensor of the graph would have a negative extent."""
        self._made: dict[Hashable, Value] = {}

    def knows(self, extent: Dimension) -> bool:
        """Whether this graph has values for all symbols in the extent."""
        return isinstance(extent, int) or all(name in self.given or name in self.measurers for name in extent.symbols)

    def simplified(self, formula: Dimension) -> Dimension:
        """Slices and pads leave minima and maxima, which would hide that two extents are equal."""
        if isinstance(formula, int) or len(formula.symbols) > 1:
            return formula
        return simplified(formula, self._least.get(min(formula.symbols), 0))

    def of_shape(self, extents: Shape | Dimension, dtype: DType = _INT64.dtype) -> Value:
        """A vector of some tensor's extents, or one as a scalar."""
        self.formulas.extents.update(extents if isinstance(extents, tuple) else [extents])
        return of(extents, dtype)

    def numbers(self, value: Value) -> list[Dimension | float | Value]:
        """The entries of a parameter, flattened. Data is a scalar of the parameter's type."""
        if self.reads_inputs or not isinstance(value, Probe):
            with contextlib.suppress(UndecidableError):
                return known(value, from_inputs=self.reads_inputs).ravel().tolist()
        entries = self.formulas.entries(value)
        return [self._scalar(entry, value.element) if isinstance(entry, Unread) else entry for entry in entries]

    def entries(self, value: Value) -> list[Entry]:
        """The entries of a parameter of integers, flattened."""
        require(value.dtype.kind in "iu", f"a parameter must hold integers, not {value.dtype}")
        numbers = self.numbers(value)
        return [self._as(number, _INT64) if isinstance(number, Value) else number for number in numbers]  # type: ignore[misc]

    def measured(self, entry: Entry) -> Dimension:
        """The entry as a size. If it is data, the run fails where it is negative."""
        if not isinstance(entry, Value):
            return entry
        if entry.data is not None or isinstance(entry.operator, Extents):
            return self.entries(entry)[0]  # type: ignore[return-value]
        return self._measure(entry)

    def _measure(self, scalar: Value) -> Dimension:
        measurer = self.once((Measure, scalar), lambda: apply(Measure(symbol()), scalar))
        self.measurers[str(measurer.shape[0])] = measurer
        return measurer.shape[0]

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Layers that measure the same data share the result, and so their sizes are known to be equal."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _scalar(self, entry: Unread, element: Element) -> Value:
        def make() -> Value:
            return layouts.subscript(layouts.reshape(entry.tensor, [entry.tensor.type.size]), [entry.position])

        return self._as(self.once(entry, make), element)

    def _as(self, scalar: Value, element: Element) -> Value:
        if scalar.element == element:
            return scalar
        return self.once((element, scalar), lambda: apply(Cast(element), scalar))

    def note(self, values: Iterable[Value]) -> None:
        """Learn what a layer's outputs say of the sizes, and which nodes define the new ones."""
        for value in values:
            for extent in value.shape:
                if isinstance(extent, Symbolic) and len(extent.symbols) == 1:
                    name = min(extent.symbols)
                    self._least[name] = max(self._least.get(name, 0), least_size(extent))
            for name in () if value.type.is_static else symbols_of([value]) - self.given - self.measurers.keys():
                first = value
                while first.producer and (earlier := [v for v in first.producer.operands if name in symbols_of([v])]):
                    first = earlier[0]
                self.measurers[name] = first

    def shortened(self, value: Value) -> Value:
        """The tensor with a symbol for each extent that is a long formula in sizes from data."""

        def short(extent: Dimension) -> Dimension:
            if isinstance(extent, int) or len(extent.terms) <= _MOST_TERMS or extent.symbols <= self.given:
                return extent
            return self._measure(self.once(extent, lambda: of(extent)))

        shape = tuple(map(short, value.shape))
        return value if shape == value.shape else layouts.reshape(value, shape)

    def anchored(self, outputs: Sequence[Value], inputs: Sequence[Value], checked: Iterable[Value] = ()) -> list[Value]:
        """Outputs that depend on the nodes which define their sizes, so that no pass can drop those.

        They also depend on the `checked` inputs, whose extents are then held to their types.
        """
        outputs, kept = list(outputs), list(checked)
        places = [place for place, value in enumerate(outputs) if not isinstance(value.operator, Deferred)]
        if not places or not (kept or self.measurers):
            return outputs
        uses = Graph(inputs, outputs).uses
        kept = [value for value in kept if not uses[value]]
        while self.measurers:
            used = _mentioned(Graph(inputs, [*outputs, *kept]))
            measurers = dict.fromkeys(value for name, value in self.measurers.items() if name in used)
            if not (missing := [value for value in measurers if value not in kept and value not in outputs]):
                break
            kept += missing
        if kept:
            carrier = outputs[place := min(places, key=lambda place: outputs[place].data is not None)]
            attribution = Attribution(*(carrier.producer.sources if carrier.producer else ()))
            outputs[place] = attribution.of(apply(After(), carrier, *kept))
        return outputs


def _mentioned(graph: Graph) -> set[str]:
    """The symbols in the attributes of a graph's nodes."""
    return {name for node in graph.nodes for name in node.symbols.union(*map(_mentioned, node.subgraphs))}
