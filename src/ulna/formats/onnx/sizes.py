"""Shape arithmetic, done at import on symbolic dimensions, and reading the parameters that come out of it.

`Shape` gives an `Extents` node. An operator whose inputs are all such nodes or constants gives another, so a
whole chain ends as formulas in the attributes of the operator that needed it, and its nodes are never run.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ulna.formats import translation
from ulna.formats.onnx.file import dtype_of
from ulna.graph import Dimension, Graph, Node, Symbolic, Value, constant
from ulna.graph.dimensions import UndecidableError, bounds, ceiling_divide, maximum, minimum
from ulna.graph.rewrite import apply
from ulna.graph.types import DType, is_float
from ulna.ops.control import ControlFlow, Opaque
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.extents import After, Extents
from ulna.records import Array

if TYPE_CHECKING:
    from ulna.formats.onnx.rows.call import Call, Row

_MOST_ENTRIES = 256
_INDEX_TYPES = ({np.dtype(np.int32)}, {np.dtype(np.int64)})


def known(value: Value, *, from_inputs: bool = False) -> Array:
    """The content of a parameter, even if nodes compute it from constants.

    With `from_inputs` they may compute it from the run's inputs too, and the result holds for those only.
    """
    if not value.producer:
        return translation.known(value)
    nodes: set[Node] = set()
    leaves, pending = set(), [value]
    while pending:
        source = pending.pop()
        node = source.producer
        if source.data is not None or (from_inputs and isinstance(source, translation.Probe)):
            leaves.add(source)
        elif not node or isinstance(node.operator, Opaque | ControlFlow) or node.symbols:
            return translation.known(value)
        elif node not in nodes:
            nodes.add(node)
            pending += node.operands
    arrays = {leaf: translation.known(leaf) for leaf in leaves}
    for node in sorted(nodes, key=lambda node: node.serial_number):
        results = node.evaluate([arrays[operand] if operand else None for operand in node.inputs])
        arrays.update(zip(node.outputs, results, strict=True))
    return arrays[value]


def of(entries: Any, dtype: DType | type = np.int64) -> Value:
    """A tensor of dimensions."""
    array = np.array(entries, object)
    if any(isinstance(entry, Symbolic) for entry in array.flat):
        flat = tuple(entry if isinstance(entry, Symbolic) else int(entry) for entry in array.flat)
        return apply(Extents(flat, array.shape, np.dtype(dtype)))
    return constant(array.astype(np.int64).astype(dtype))


def formulas(value: Value) -> Array | None:
    """The dimensions in a tensor, as objects, if some of them are symbolic."""
    extents = value.operator
    return np.array(extents.entries, object).reshape(extents.shape) if isinstance(extents, Extents) else None


def _quotient(dividend: Dimension, divisor: Dimension) -> Dimension:
    """Division toward zero, whatever the sign of the dividend turns out to be."""
    if divisor == 1:
        return dividend
    if divisor < 0:
        return -_quotient(dividend, -divisor)
    return maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Neg": operator.neg,
    "Abs": lambda size: maximum(size, -size),
    "Min": lambda *sizes: functools.reduce(minimum, sizes),
    "Max": lambda *sizes: functools.reduce(maximum, sizes),
}
_RELATIONS: dict[str, Callable[..., Any]] = {
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_MOVERS = ("Expand", "Flatten", "Gather", "GatherElements", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose")
_MOVED_INPUTS = dict.fromkeys((*_MOVERS, "Unsqueeze"), slice(1)) | {"Concat": slice(None), "Where": slice(1, None)}


def folded(call: Call, row: Row) -> list[Value] | None:
    """The node's outputs as formulas or constants, if it is shape arithmetic that can be done now."""
    operands = [value for value in call.inputs if value]
    try:
        if call.name in ("Cast", "Floor", "Ceil"):
            result = _rounded(call)
        elif not (any(isinstance(value.operator, Extents) for value in operands) and all(map(_is_whole, operands))):
            return None
        elif call.name in _MOVED_INPUTS:
            return _moved(call, row, range(len(call.inputs))[_MOVED_INPUTS[call.name]])
        else:
            result = _computed(call, operands) if {value.dtype for value in operands} in _INDEX_TYPES else None
    except UndecidableError:
        return None
    return [result] if result else None


def _is_whole(value: Value) -> bool:
    """Whether this is a small tensor of formulas or of whole numbers."""
    if value.data is None:
        return isinstance(value.operator, Extents)
    if value.data.size > _MOST_ENTRIES:
        return False
    return not is_float(value.dtype) or all(
        float(entry).is_integer() and abs(entry) < 2**24 for entry in value.data.flat
    )


def _objects(value: Value) -> Array:
    """The entries of a tensor of formulas or of a constant."""
    entries = formulas(value)
    return value.tensor.array.astype(np.int64).astype(object) if entries is None else entries


def _fractions(x: Value) -> tuple[Array, Array] | None:
    """Numerators and denominators, if x is sizes, or sizes scaled in floats by factors that cause no rounding."""
    if isinstance(x.operator, Extents):
        return _objects(x), np.array(1, object)
    if not (x.producer and isinstance(x.operator, Binary) and x.dtype in (np.float32, np.float64)):
        return None
    function, (scaled, factor) = x.operator.function, x.producer.operands
    if function is Arithmetic.MULTIPLY and scaled.data is not None:
        scaled, factor = factor, scaled
    if not isinstance(scaled.operator, Extents) or factor.data is None or x.type.size > _MOST_ENTRIES:
        return None
    sixty_fourths = factor.data * 64
    if not ((sixty_fourths > 0) & (sixty_fourths < 2**16) & (sixty_fourths == np.floor(sixty_fourths))).all():
        return None
    whole = np.asarray(sixty_fourths).astype(np.int64).astype(object)
    if function is Arithmetic.MULTIPLY:
        return _objects(scaled) * whole, np.array(64, object)
    return (_objects(scaled) * 64, whole) if function is Arithmetic.DIVIDE else None


def _rounded(call: Call) -> Value | None:
    """Exporters scale sizes in floats, and round them back."""
    x = call[0]
    if not (fractions := _fractions(x)):
        return None
    if call.name != "Cast":
        rounding = operator.floordiv if call.name == "Floor" else ceiling_divide
        return of(np.frompyfunc(rounding, 2, 1)(*fractions), x.dtype)
    target = dtype_of(call.attribute("to"))
    if {target} not in _INDEX_TYPES and not (target in (np.float32, np.float64) and isinstance(x.operator, Extents)):
        return None
    call.ignore("saturate", "round_mode")
    return of(np.frompyfunc(_quotient, 2, 1)(*fractions), target)


def _computed(call: Call, operands: Sequence[Value]) -> Value | None:
    name, dtype, arrays = call.name, operands[0].dtype, list(map(_objects, operands))

    def is_size(entry: Dimension) -> bool:
        return entry in call.scope.extents or bounds(entry)[0] >= 0

    def equal(left: Dimension, right: Dimension) -> bool:
        return not (is_size(left) and bounds(right)[1] < 0) and not left - right

    if name == "Equal":
        return of(np.frompyfunc(equal, 2, 1)(*arrays), bool)
    if name in ("Mod", "Div") and all(is_size(entry) for array in arrays for entry in array.flat):
        call.ignore("fmod")
        return of(np.frompyfunc(operator.mod if name == "Mod" else operator.floordiv, 2, 1)(*arrays), dtype)
    if function := _ARITHMETIC.get(name) or _RELATIONS.get(name):
        return of(np.frompyfunc(function, len(arrays), 1)(*arrays), bool if name in _RELATIONS else dtype)
    if name in ("ReduceProd", "ReduceSum") and arrays[0].ndim == 1 and not call.attribute("noop_with_empty_axes", 0):
        if call.listed("axes", 1) not in (None, [], [0], [-1]):
            return None
        total = functools.reduce(operator.mul if name == "ReduceProd" else operator.add, arrays[0])
        return of([total] if call.attribute("keepdims") else total, dtype)
    return None


def _moved(call: Call, row: Row, positions: Sequence[int]) -> list[Value] | None:
    """The operator's own row, given each entry's place in a table instead of the entry, says where it goes."""
    if len({call[position].dtype for position in positions}) > 1:
        return None
    inputs = list(call.inputs)
    table: list[Dimension] = []
    for position in positions:
        entries = _objects(call[position])
        inputs[position] = constant(np.arange(len(table), len(table) + entries.size).reshape(entries.shape))
        table += entries.ravel().tolist()
    results = row(replace(call, inputs=inputs))
    places = [value.data if value else None for value in ([results] if isinstance(results, Value) else results)]
    if any(place is None or place.size > _MOST_ENTRIES for place in places):
        return None
    return [of(np.array(table, object)[place], call[positions[0]].dtype) for place in places]


def symbols_of(values: Iterable[Value]) -> set[str]:
    return {name for value in values for n in value.shape if isinstance(n, Symbolic) for name in n.symbols}


def anchored(outputs: Sequence[Value], inputs: Sequence[Value], measurers: dict[str, Value]) -> list[Value]:
    """Outputs that also depend on each node which is needed only for a size that it measures."""
    outputs = list(outputs)
    while outputs and measurers:
        nodes = Graph(inputs, outputs).nodes
        used = {name for node in nodes for name in _mentioned(node)} & measurers.keys()
        if not (missing := [measurers[name] for name in sorted(used) if measurers[name].producer not in nodes]):
            break
        outputs[0] = apply(After(), outputs[0], *missing)
    return outputs


def _mentioned(node: Node) -> set[str]:
    return set(node.symbols).union(*(_mentioned(inner) for graph in node.subgraphs for inner in graph.nodes))
