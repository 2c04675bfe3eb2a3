"""Replace elementwise operators that all depend on one 8-bit tensor, and end in another, with one table.

That covers chains of activations, x * sigmoid(x), and float operators between Dequantize and Quantize.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ulna.errors import InputError
from ulna.graph import Attribution, Graph, Node, Value
from ulna.graph.rewrite import apply
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Binary, Clamp, Convert
from ulna.ops.logic import Compare, Select
from ulna.ops.tables import LookUp, all_codes
from ulna.ops.unary import Unary
from ulna.passes.matching import Uses, has_one_scale, simplify
from ulna.records import Array

_ELEMENTWISE = (Unary, Binary, Clamp, Convert, Cast, Compare, Select, LookUp)
_DEEPEST_SEARCH = 32


class _Table(NamedTuple):
    """A value as a function of `argument`, and the nodes that compute it."""

    argument: Value
    entries: Array
    nodes: tuple[Node, ...]


def merge_tables(graph: Graph) -> Graph:
    return simplify(graph, _merge)


def _merge(node: Node, uses: Uses) -> Value | None:
    if not (isinstance(node.operator, _ELEMENTWISE) and _is_byte(node.output)):
        return None
    table = _of_node(node, uses, _DEEPEST_SEARCH)
    if not table or len(table.nodes) < 2:
        return None
    entries = Value(node.output.element.of_shape([256]), data=table.entries)
    return Attribution(*(source for merged in table.nodes for source in merged.sources)).of(
        apply(LookUp(), table.argument, entries)
    )


def _is_byte(value: Value) -> bool:
    return value.dtype in (np.int8, np.uint8)


def _of_value(value: Value, uses: Uses, depth: int) -> _Table | None:
    if value.producer and uses[value] == 1 and depth and (table := _of_node(value.producer, uses, depth - 1)):
        return table
    return _Table(value, all_codes(value.dtype), ()) if _is_byte(value) else None


def _of_node(node: Node, uses: Uses, depth: int) -> _Table | None:
    if not (isinstance(node.operator, _ELEMENTWISE) and has_one_scale(node)):
        return None
    tables, arrays = [], []
    for position, value in enumerate(node.operands):
        if isinstance(node.operator, LookUp) and position:
            if value.data is None:
                return None
            arrays.append(value.data)
        elif value.data is not None and value.data.size == 1:
            arrays.append(value.data.reshape(1))
        elif value.shape == node.output.shape and (table := _of_value(value, uses, depth)):
            tables.append(table)
            arrays.append(table.entries)
        else:
            return None
    if len({table.argument for table in tables}) != 1:
        return None
    try:
        (entries,) = node.evaluate(arrays)
    except InputError:  # Some code divides by zero, which only a run can report.
        return None
    return _Table(tables[0].argument, entries, (*(earlier for table in tables for earlier in table.nodes), node))
