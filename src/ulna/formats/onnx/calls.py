"""Holding a model's graphs and functions, and the calls between them, to the limits before any is translated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx import ModelProto, NodeProto

from ulna import limits


@dataclass(eq=False)
class _Body:
    """The nodes of a graph or a function, as something that can be told from its equals."""

    nodes: Sequence[NodeProto]


def check_calls(model: ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): _Body(f.node) for f in model.functions}

    def callees(node: NodeProto) -> Iterator[_Body]:
        if functions and (function := functions.get((node.domain, node.op_type, node.overload))):
            yield function
        for attribute in node.attribute:
            if attribute.HasField("g"):  # A loop's body is translated a second time if it changes a shape.
                yield from [_Body(attribute.g.node)] * (2 if node.op_type == "Loop" else 1)

    def contents(body: _Body) -> tuple[int, list[_Body]]:
        return len(body.nodes), [callee for node in body.nodes for callee in callees(node)]

    limits.check_calls(_Body(model.graph.node), contents)
