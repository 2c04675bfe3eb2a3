"""What keeps a graph from being one native program, as an export and a compiled file must be."""

from __future__ import annotations

from ulna.backends import Options
from ulna.backends.cpu import selection, targets
from ulna.backends.cpu.backend import CpuBackend
from ulna.compiler.pipelines import Compiler
from ulna.graph import Graph
from ulna.graph.footprint import check_limits
from ulna.graph.refusals import refusal


def native_backend(options: Options) -> CpuBackend:
    """For any target, whether or not this machine can run its code."""
    backend = CpuBackend(options)
    is_own = options.target == targets.NATIVE
    vars(backend)["target"] = selection.runnable(options.target) if is_own else targets.named(options.target)
    return backend


def wholly_native(graph: Graph, backend: CpuBackend, verb: str) -> Compiler:
    """A compiler that has lowered all of the graph, or else one error that lists every layer in the way."""
    check_limits(graph)
    compiler = Compiler(graph, [backend])
    if compiler.routine is None:
        reasons = {
            node: a.late or "".join(reason for _, reason in a.declined) for node, a in compiler.assignments.items()
        }
        refused = [(node, reason) for node, reason in reasons.items() if reason]
        raise refusal(f"cannot be {verb}", refused or [(node, "it is too large for kernels") for node in reasons])
    return compiler
