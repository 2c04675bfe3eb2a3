"""From a graph to a pipeline: optimize, partition, and compile each partition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulna.backends import Backend, BackendError
from ulna.backends.cpu.backend import CpuBackend
from ulna.compiler import partition
from ulna.compiler.islands import dissolve_islands
from ulna.compiler.partition import Assignment, all_nodes, symbols_of
from ulna.compiler.stages import Delegated, Hosted, Late, StoredGraph
from ulna.graph import Element, Graph, Node, Symbolic, Value, placeholder
from ulna.graph.dimensions import UndecidableError, symbol
from ulna.graph.footprint import check_limits
from ulna.graph.rewrite import copy_nodes, rewrite
from ulna.lowering.routine import Routine
from ulna.passes import optimize
from ulna.records import transform
from ulna.runtime.artifact import ConstantPool
from ulna.runtime.pipeline import Host, Pipeline, Placement, Runner, Stage, Work


def compile_graph(graph: Graph, backends: Sequence[Backend], pool: ConstantPool) -> tuple[Pipeline, list[Placement]]:
    try:
        compiler = placed(graph, backends)
        return compiler.pipeline(pool), compiler.placement()
    except BackendError:  # That backend now declines every node.
        return compile_graph(graph, backends, pool)


def start_graph(graph: Graph, host: Host) -> Runner:
    """Compile a graph in memory, on the host's backends."""
    pipeline, _ = compile_graph(graph, host.backends, pool := ConstantPool())
    return pipeline.start(host._replace(constants=pool.constants()))


def placed(graph: Graph, backends: Sequence[Backend]) -> Compiler:
    """A compiler that has a backend for every node, or else `UnsupportedError`."""
    check_limits(graph)
    compiler = Compiler(graph, backends)
    partition.require_supported(compiler.assignments)
    return compiler


class Compiler:
    """Making it optimizes the graph and gives each node a backend, so every refusal is known before any code is."""

    def __init__(self, graph: Graph, backends: Sequence[Backend]) -> None:
        self.backends = backends
        self.graph = _optimized(graph)
        self.assignments: dict[Node, Assignment] = {}
        self._stateless = Graph(self.graph.arguments, self.graph.results)
        first = backends[0]
        self.routine: Routine | None = first.lowered(self._stateless) if isinstance(first, CpuBackend) else None
        """The whole graph, lowered, if it is all for the cpu backend."""
        if self.routine is None:
            self._assign(self.graph)
        else:
            self.assignments = dict.fromkeys(all_nodes(self.graph.nodes), Assignment(first))

    def _assign(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.assignments[node] = Assignment(None)  # Refusals are listed in the graph's order.
            for subgraph in node.subgraphs:
                self._assign(subgraph)
            inner = [self.assignments[other] for subgraph in node.subgraphs for other in subgraph.nodes]
            self.assignments[node] = partition.assign(node, self.backends, inner)

    def placement(self) -> list[Placement]:
        return partition.placement(self.graph.nodes, self.assignments)

    def pipeline(self, pool: ConstantPool) -> Pipeline:
        if self.routine is None:
            return self._pipeline(self.graph, set(), pool)
        graph, backend = self._stateless, self.backends[0]
        assert isinstance(backend, CpuBackend)
        inputs, outputs = len(graph.inputs), len(graph.outputs)
        results = tuple(range(inputs, inputs + outputs))
        return Pipeline(
            None, (), (), (Stage(backend.plan(graph, pool, self.routine), tuple(range(inputs)), results),), results
        )

    def _pipeline(self, graph: Graph, given: set[str], pool: ConstantPool) -> Pipeline:
        """`given` are the symbols that an enclosing graph has values for."""
        constants = {value: value.data for value in graph.results if value.data is not None}
        slots = {value: slot for slot, value in enumerate((*graph.arguments, *constants))}
        measured = partition.measured_symbols(graph, given)
        dissolve_islands(graph, self.assignments, measured)
        known = given | symbols_of(graph.arguments)
        result_positions = {value: position for position, value in enumerate(graph.results)}
        stages = []
        for nodes in partition.partition(graph, self.assignments, measured):
            reads = Counter(value for node in nodes for value in node.operands)
            inputs = sorted((value for value in reads if value in slots and value.data is None), key=slots.__getitem__)
            outputs = [value for node in nodes for value in node.outputs]
            if not self.assignments[nodes[0]].is_alone:
                outputs = [value for value in outputs if graph.uses[value] > reads[value] or value.producer in measured]
                outputs.sort(key=lambda value: result_positions.get(value, -1))
            work = self._work(nodes, inputs, outputs, known, pool)
            known = known.union(*(measured.get(node, ()) for node in nodes))
            slots |= {value: len(slots) + index for index, value in enumerate(outputs)}
            reading, writing = (tuple(slots[value] for value in values) for values in (inputs, outputs))
            stages.append(Stage(work, reading, writing, tuple(value.type for value in outputs)))
        return Pipeline(
            tuple(value.type for value in graph.arguments),
            tuple(position for position, value in enumerate(graph.arguments) if not graph.uses[value]),
            tuple(constants.values()),
            tuple(stages),
            tuple(slots[value] for value in graph.results),
        )

    def _work(
        self, nodes: list[Node], inputs: list[Value], outputs: list[Value], known: set[str], pool: ConstantPool
    ) -> Work:
        copies: dict[Value | None, Value] = {value: Value(value.type, value.name, value.index) for value in inputs}
        copy_nodes(nodes, copies)
        subgraph = Graph([copies[value] for value in inputs], [copies[value] for value in outputs])
        first, assignment = nodes[0], self.assignments[nodes[0]]
        backend = assignment.backend
        assert backend
        mentioned = symbols_of(inputs).union(
            *(n.symbols | symbols_of((*n.operands, *n.outputs)) for n in all_nodes(nodes))
        )
        symbols = tuple(sorted(mentioned & known))
        if assignment.is_hosted:
            return Hosted(StoredGraph(subgraph), tuple(self._pipeline(inner, known, pool) for inner in first.subgraphs))
        if assignment.late:
            return Late(StoredGraph(subgraph), backend.name, symbols, assignment.late)
        if isinstance(backend, CpuBackend):
            shown = {extent.name for value in inputs for extent in value.shape if isinstance(extent, Symbolic)}
            given = tuple(name for name in symbols if name not in shown)
            carriers = [placeholder(Element(np.dtype(np.int64)).of_shape((symbol(name), 0))) for name in given]
            return replace(backend.plan(Graph([*subgraph.inputs, *carriers], subgraph.outputs), pool), given=given)
        try:
            program = backend.compile(subgraph)
        except UndecidableError as error:
            return Late(StoredGraph(subgraph), backend.name, symbols, f"{first} is on {backend.name}, and {error}")
        return Delegated(backend.name, program.save(), StoredGraph(subgraph), symbols, program)


def _optimized(graph: Graph) -> Graph:
    """With its subgraphs."""

    def with_optimized_subgraphs(node: Node, _: object) -> Sequence[Value] | None:
        if not node.subgraphs:
            return None
        operator = transform(node.operator, Graph, _optimized)
        return Node(operator, node.inputs, [value.type for value in node.outputs], node.sources).outputs

    graph = optimize(graph)
    return rewrite(graph, with_optimized_subgraphs) if any(node.subgraphs for node in graph.nodes) else graph
