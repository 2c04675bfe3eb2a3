"""Choosing a backend for each node, and grouping the nodes into as few partitions as their order allows."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ulna.backends import Backend, Support
from ulna.backends.cpu.backend import CpuBackend
from ulna.graph import Graph, Node, Source, Value
from ulna.graph.dimensions import UndecidableError, symbols_in
from ulna.graph.refusals import refusal
from ulna.ops.control import ControlFlow, Deferred, Opaque
from ulna.ops.extents import Measure
from ulna.runtime.pipeline import Placement


@dataclass(frozen=True)
class Assignment:
    """A node's backend, or None if all declined."""

    backend: Backend | None
    declined: tuple[tuple[str, str], ...] = ()
    is_hosted: bool = False
    """Python runs the node itself, and the pipelines of its subgraphs."""
    late: str | None = None
    """Why it can be compiled only during a run, if that is so."""

    @property
    def is_alone(self) -> bool:
        """Whether the node is a stage by itself."""
        return self.is_hosted or bool(self.late)

    @property
    def is_native(self) -> bool:
        return isinstance(self.backend, CpuBackend) and not self.is_alone


def assign(node: Node, backends: Sequence[Backend], inner: Iterable[Assignment] = ()) -> Assignment:
    """`inner` are the assignments of the nodes in its subgraphs."""
    if isinstance(node.operator, Deferred):
        return Assignment(backends[0], late=node.operator.reason)
    if isinstance(node.operator, Opaque):
        return Assignment(None, tuple((backend.name, node.operator.reason) for backend in backends))
    if isinstance(node.operator, ControlFlow | Measure):
        cpu = next((backend for backend in backends if isinstance(backend, CpuBackend)), None)
        is_native = cpu and all(assignment.is_native for assignment in inner)
        return Assignment(cpu) if is_native else Assignment(backends[0], is_hosted=True)
    declined: list[tuple[str, str]] = []
    for backend in backends:
        try:
            support = backend.supports(node)
        except UndecidableError as error:
            if symbols_of(node.operands) or node.symbols - symbols_of(node.outputs):
                return Assignment(backend, tuple(declined), late=f"{node} needs its sizes to be compiled: {error}")
            support = Support(str(error))
        if support:
            return Assignment(backend, tuple(declined))
        declined.append((backend.name, str(support.reason)))
    return Assignment(None, tuple(declined))


def sources(node: Node) -> Sequence[Source]:
    return node.sources or [Source(node.outputs[0].name, node.operator.name)]


def require_supported(assignments: dict[Node, Assignment]) -> None:
    """Raise one error for all the layers without a backend."""
    refused = []
    for node, assignment in assignments.items():
        if not assignment.backend:
            names_by_reason = defaultdict(list)
            for name, reason in assignment.declined:
                names_by_reason[reason].append(name)
            reasons = "; ".join(f"{', '.join(names)}: {reason}" for reason, names in names_by_reason.items())
            refused.append((node, reasons))
    if refused:
        raise refusal("cannot run on the chosen backends", refused)


def placement(nodes: Sequence[Node], assignments: dict[Node, Assignment]) -> list[Placement]:
    """One entry for each layer of the model, or several for a layer that is split between backends."""
    entries = {
        (source, backend.name): Placement(source.name, source.operator, backend.name, assignments[node].declined)
        for node in all_nodes(nodes)
        for source in sources(node)
        if (backend := assignments[node].backend)
    }
    return list(entries.values())


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each, and then those of its subgraphs."""
    for node in nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from all_nodes(subgraph.nodes)


def symbols_of(values: Iterable[Value]) -> set[str]:
    return symbols_in(*(value.shape for value in values))


def measured_symbols(graph: Graph, given: set[str]) -> dict[Node, set[str]]:
    """The sizes that depend on data, under the node that first has each as an extent of its output.

    `given` are the symbols that an enclosing graph has values for.
    """
    seen, measured = given | symbols_of(graph.arguments), {}
    for node in graph.nodes:
        if new := symbols_of(node.outputs) - seen:
            measured[node] = new
            seen |= new
    return measured


def partition(
    graph: Graph, assignments: dict[Node, Assignment], measured: dict[Node, set[str]]
) -> Iterator[list[Node]]:
    """Groups of nodes for one backend each, in an order in which they can run.

    A node that needs a size which depends on data starts after the partition that measures it, unless both are native.
    """
    measured_by = {name: node for node, names in measured.items() for name in names}
    followers: dict[Node, list[Node]] = defaultdict(list)
    awaited: dict[Node, int] = {}
    for node in graph.nodes:
        needs = {value.producer for value in node.operands}
        needs |= {measured_by.get(name) for name in node.symbols} if measured_by else set()
        earlier = [other for other in needs if other and other is not node]
        awaited[node] = len(earlier)
        for other in earlier:
            followers[other].append(node)

    ready: dict[Backend | Node | None, list[tuple[int, Node]]] = defaultdict(list)

    def offer(node: Node) -> None:
        queue = ready[node if assignments[node].is_alone else assignments[node].backend]
        heapq.heappush(queue, (node.serial_number, node))

    def finish(node: Node) -> None:
        for follower in followers[node]:
            awaited[follower] -= 1
            if not awaited[follower]:
                offer(follower)

    for node in graph.nodes:
        if not awaited[node]:
            offer(node)
    while ready:
        owner = min(ready, key=lambda owner: ready[owner][0][0])
        group = []
        while ready[owner]:
            group.append(node := heapq.heappop(ready[owner])[1])
            if node not in measured or assignments[node].is_native:
                finish(node)
        del ready[owner]
        for node in group:
            if node in measured and not assignments[node].is_native:
                finish(node)
        yield group
