"""A model as its file has it: its layers, their tensors, and the work that they stand for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ulna.compiler.intermediates import listed, with_extra_outputs
from ulna.compiler.sources import fix_shapes, import_graph, read_graph, read_source
from ulna.formats.listing import Listing, NamedTensor
from ulna.graph import Dimension, Graph, Node, Source, Value
from ulna.graph.dimensions import product
from ulna.guard import guarded
from ulna.loading import Origin
from ulna.ops.attention import Attention
from ulna.ops.blocks import BlockDense
from ulna.ops.control import Opaque
from ulna.ops.linear import SumOfProducts, TransposedConvolution
from ulna.ops.recurrent import Operands, Recurrent
from ulna.options import checked_shapes


@dataclass(frozen=True)
class Imported:
    graph: Graph
    listing: Listing

    @classmethod
    @guarded("read")
    def of(cls, source: Any, shapes: Mapping[str, Any] | None, signature: str | None) -> Imported:
        shapes = checked_shapes(shapes or {})
        graph, listing = listed(_reader(source, shapes, signature))
        return cls(fix_shapes(graph, shapes), listing)

    @classmethod
    def again(cls, origin: Origin) -> Imported:
        return cls.of(origin.source, origin.options["shapes"], origin.options["signature"])

    def computable_tensors(self) -> list[NamedTensor]:
        """Those that depend on the inputs or state, and on no layer that Ulna lacks: unused ones may be such."""
        needed = {source for node in self.graph.nodes for source in node.sources}
        values = [tensor.value for tensor in self.listing.tensors.values() if tensor.value]
        nodes: set[Node] = set()
        varying: set[Value] = set()
        while values:
            value = values.pop()
            if not value.producer and value.data is None:
                varying.add(value)
            elif value.producer and value.producer not in nodes:
                nodes.add(value.producer)
                values += value.producer.operands
        lost: set[Value] = set()
        for node in sorted(nodes, key=lambda node: node.serial_number):
            if type(node.operator) is Opaque or not lost.isdisjoint(node.operands):
                lost.update(node.outputs)
            elif node.symbols or not varying.isdisjoint(node.operands):
                varying.update(node.outputs)
        tensors = self.listing.tensors.values()
        return [tensor for tensor in tensors if (tensor.value in varying if tensor.value else tensor.layer in needed)]


def _reader(source: Any, shapes: Mapping[str, Any], signature: str | None) -> Callable[[Listing | None], Graph]:
    if isinstance(source, Graph):
        return lambda _: source
    return functools.partial(read_graph, *read_source(source), shapes, signature, None)


def graph_of(origin: Origin, shapes: Mapping[str, Any]) -> Graph:
    """What `load` would compile, to run on inputs that have these shapes in place of their defaults."""
    source, (fixed, signature, extra) = (
        origin.source,
        (origin.options[name] for name in ("shapes", "signature", "extra_outputs")),
    )
    if isinstance(source, Graph):
        return fix_shapes(with_extra_outputs(lambda _: source, extra), fixed)
    data, path = read_source(source)
    graph = import_graph(data, path, fixed, signature, extra, keeps_open=True)
    is_pinned = any(value.type.is_static for value in graph.inputs if value.name in shapes)
    return import_graph(data, path, {**fixed, **shapes}, signature, extra) if is_pinned else graph


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from all_nodes(subgraph)


def multiply_adds(node: Node) -> Dimension:
    """By the operator's definition, padding included. Only products with weights or of matrices count."""
    match node.operator:
        case TransposedConvolution():
            x, weights = node.operands[:2]
            return product(x.shape[:-1]) * weights.type.size
        case SumOfProducts():
            x, weights = node.operands[:2]
            summed = node.operator.summed_axes(x.rank, weights.rank)[1]
            return node.output.type.size * product([weights.shape[axis] for axis in summed])
        case BlockDense():
            return node.output.type.size * node.operator.blocks.depth
        case Attention():
            query, key, value = node.operands[:3]
            return product((*query.shape[:3], key.shape[2], key.shape[3] + value.shape[3]))
        case Recurrent():
            given: Operands[Any] = Operands(*node.inputs)
            matrices = (given.weights, given.recurrent_weights, given.projection)
            return product(given.x.shape[:2]) * sum(matrix.type.size for matrix in matrices if matrix)
    return 0


def label(source: Source) -> str:
    """ONNX layers need have no name."""
    return source.name or f"#{source.index}"
