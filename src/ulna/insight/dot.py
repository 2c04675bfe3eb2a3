"""Drawing a graph in Graphviz's language."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from ulna.compiler.partition import Assignment
from ulna.graph import Graph, Node, Value
from ulna.insight.layers import label
from ulna.ops.control import Deferred
from ulna.text import printable

LAYERS_NAMED = 6
LONGEST_LINE = 400
"""Graphviz cannot lay out much wider boxes."""
_PREFERRED, _FALLBACK, _REFUSED = "#dbeafe", "#fef3c7", "#fecaca"


def draw(graph: Graph, assignments: Mapping[Node, Assignment] | None = None) -> str:
    """With `assignments`, each node shows its backend."""
    header = [
        "digraph model {",
        'graph [fontname="Helvetica", fontsize=11, color="#94a3b8"]',
        'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", fillcolor="#f1f5f9"]',
        'edge [fontname="Helvetica", fontsize=9, color="#64748b"]',
    ]
    return "\n".join([*header, *_Drawing(assignments or {}).statements(graph), "}\n"])


class _Drawing:
    """Identifiers are numbers, so text from the model appears only within labels."""

    def __init__(self, assignments: Mapping[Node, Assignment]) -> None:
        self.assignments = assignments
        self.numbers = itertools.count()

    def statements(self, graph: Graph) -> Iterator[str]:
        makers: dict[Value, int] = {}

        def edge(value: Value, reader: int) -> Iterator[str]:
            if value in makers:
                yield f"{makers[value]} -> {reader} [label={_quoted(f' {value.type}')}]"

        for value in graph.arguments:
            makers[value] = next(self.numbers)
            yield _end(makers[value], "input" if value in graph.inputs else "state", value.name)
        for node in graph.nodes:
            number = next(self.numbers)
            yield self._box(number, node)
            for value in node.operands:
                yield from edge(value, number)
            makers |= dict.fromkeys(node.outputs, number)
            for position, subgraph in enumerate(node.subgraphs):
                anchor = next(self.numbers)
                yield f"subgraph cluster_{anchor} {{"
                yield f"label={_quoted(f'{node.operator.name}, subgraph {position}')}"
                yield f"{anchor} [shape=point]"
                yield from self.statements(subgraph)
                yield f"}}\n{number} -> {anchor} [style=dashed, arrowhead=none]"
        for name, value in zip(graph.output_names, graph.outputs, strict=True):
            yield _end(number := next(self.numbers), "output", name)
            yield from edge(value, number)
        for state in graph.states:
            if state.after in makers:
                yield f"{makers[state.after]} -> {makers[state.before]} [style=dashed, constraint=false]"

    def _box(self, number: int, node: Node) -> str:
        title, colour = node.operator.name, ""
        if (assignment := self.assignments.get(node)) and not isinstance(node.operator, Deferred):
            title += f" on {assignment.backend.name}" if assignment.backend else ": cannot run"
            colour = _REFUSED if not assignment.backend else _FALLBACK if assignment.declined else _PREFERRED
        lines = [title, *(f"{source.operator} {label(source)}" for source in node.sources[:LAYERS_NAMED])]
        if len(node.sources) > LAYERS_NAMED:
            lines.append(f"and {len(node.sources) - LAYERS_NAMED} more layers")
        if constants := [str(value.type) for value in node.operands if value.data is not None]:
            lines.append(", ".join(constants))
        return f"{number} [label={_quoted(*lines)}{f', fillcolor={_quoted(colour)}' if colour else ''}]"


def _end(number: int, role: str, name: str) -> str:
    return f'{number} [label={_quoted(f"{role} {name}".strip())}, shape=ellipse, fillcolor="white"]'


def _quoted(*lines: str) -> str:
    """Graphviz gives backslashes and character entities a meaning, even within quotes."""
    shown = (line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}..." for line in map(printable, lines))
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in shown)
    return '"' + "\\n".join(escaped) + '"'
