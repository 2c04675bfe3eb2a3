"""From a graph to a pipeline: optimize, partition, and compile each partition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ulna.backends import Backend, BackendError
from ulna.compiler import partition
from ulna.compiler.islands import dissolve_islands
from ulna.compiler.partition import Assignment
from ulna.compiler.stages import Compiled, Resumed, Sealed, Steered, Work
from ulna.errors import ModelError
from ulna.graph import Graph, Node, Value
from ulna.graph.dimensions import UndecidableError, collecting_assumptions
from ulna.graph.footprint import check_limits
from ulna.graph.rewrite import copy_nodes
from ulna.ops.control import Deferred
from ulna.passes import optimize
from ulna.runtime.model import CompiledModel, describe
from ulna.runtime.pipeline import Pipeline, Stage


def compile_graph(graph: Graph, backends: Sequence[Backend]) -> Pipeline:
    try:
        return placed(graph, backends).pipeline(graph, set())
    except BackendError:  # That backend now declines every node.
        return compile_graph(graph, backends)


def placed(graph: Graph, backends: Sequence[Backend]) -> Compiler:
    """A compiler that has a backend for every node, or else `UnsupportedError`."""
    check_limits(graph)
    compiler = Compiler(backends)
    compiler.prepare(graph)
    partition.require_supported(compiler.assignments)
    return compiler


class Compiler:
    """Works in two rounds, so that no code is generated before every unsupported layer has been seen."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self.backends = backends
        self.optimized: dict[Graph, Graph] = {}
        self.assignments: dict[Node, Assignment] = {}

    def prepare(self, graph: Graph) -> None:
        """Optimize the graph and its subgraphs, and give each node a backend."""
        if graph not in self.optimized:
            self.optimized[graph] = optimize(graph)
            for node in self.optimized[graph].nodes:
                self.assignments[node] = partition.assign(node, self.backends)
                for subgraph in node.subgraphs:
                    self.prepare(subgraph)

    def pipeline(self, original: Graph, given: set[str]) -> Pipeline:
        """`given` are the symbols that an enclosing graph has values for."""
        graph = self.optimized[original]
        constants = {value: value.data for value in graph.results if value.data is not None}
        slots = {value: slot for slot, value in enumerate((*graph.arguments, *constants))}
        measured = partition.measured_symbols(graph, given)
        dissolve_islands(graph, self.assignments, measured)
        known = given | partition.symbols_of(graph.arguments)
        result_positions = {value: position for position, value in enumerate(graph.results)}
        stages, placement = [], []
        for nodes in partition.partition(graph, self.assignments, measured):
            reads = Counter(value for node in nodes for value in node.operands)
            inputs = sorted((value for value in reads if value in slots and value.data is None), key=slots.__getitem__)
            outputs = [value for node in nodes for value in node.outputs]
            if not partition.is_steered_by_runtime(nodes[0]):
                outputs = [value for value in outputs if graph.uses[value] > reads[value] or value.producer in measured]
                outputs.sort(key=lambda value: result_positions.get(value, -1))
            work = self._work(nodes, inputs, outputs, known)
            known = known.union(*(measured.get(node, ()) for node in nodes))
            slots |= {value: len(slots) + index for index, value in enumerate(outputs)}
            reading, writing = (tuple(slots[value] for value in values) for values in (inputs, outputs))
            stages.append(Stage(work, reading, writing, tuple(value.type for value in outputs)))
            placement += partition.placement(nodes, self.assignments)
            if isinstance(work, Steered):
                placement += [entry for pipeline in work.pipelines for entry in pipeline.placement]
        types, results = (
            tuple(value.type for value in graph.arguments),
            tuple(slots[v] for v in graph.results),
        )
        return Pipeline(types, tuple(constants.values()), tuple(stages), results, tuple(placement))

    def _work(self, nodes: list[Node], inputs: list[Value], outputs: list[Value], known: set[str]) -> Work:
        copies: dict[Value | None, Value] = {value: Value(value.type, value.name, value.index) for value in inputs}
        with collecting_assumptions() as assumptions:
            copy_nodes(nodes, copies)
            subgraph = Graph([copies[value] for value in inputs], [copies[value] for value in outputs])
            first, backend = nodes[0], self.assignments[nodes[0]].backend
            if isinstance(first.operator, Deferred):
                return Resumed(Sealed(subgraph))
            if partition.is_steered_by_runtime(first):
                return Steered(Sealed(subgraph), tuple(self.pipeline(inner, known) for inner in first.subgraphs))
            assert backend
            symbols = partition.symbols_of(inputs).union(*(node.symbols for node in nodes)) & known
            try:
                program = backend.compile(subgraph)
            except UndecidableError:
                return Compiled(backend.name, None, Sealed(subgraph), tuple(sorted(symbols)), None)
        saved = program.save()
        sealed = Sealed(subgraph) if symbols or not saved else None
        checks = tuple(margin for margin in assumptions if margin.symbols <= symbols)
        return Compiled(backend.name, saved, sealed, tuple(sorted(symbols)), checks, program)


def compile_model(graph: Graph, backends: Sequence[Backend]) -> CompiledModel:
    names = [value.name for value in graph.inputs]
    if len(set(names)) < len(names):
        raise ModelError(f"the model's inputs do not have distinct names: {names}")
    return CompiledModel(
        tuple(describe(value.name, value.type) for value in graph.inputs),
        tuple(describe(name, value.type) for name, value in zip(graph.output_names, graph.outputs, strict=True)),
        tuple(state.initial for state in graph.states),
        compile_graph(graph, backends),
        entropy=tuple(position for position, state in enumerate(graph.states) if state.is_entropy),
    )
