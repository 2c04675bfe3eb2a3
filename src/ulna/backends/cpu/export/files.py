"""Making an export's two files."""

from __future__ import annotations

from ulna.backends.cpu import arithmetic, llvm
from ulna.backends.cpu.compiler import Compilation
from ulna.backends.cpu.export.entries import module_text
from ulna.backends.cpu.export.header import header_text
from ulna.backends.cpu.export.layout import Layout
from ulna.backends.cpu.interface import Bounds
from ulna.backends.cpu.targets import Target
from ulna.graph import Graph
from ulna.lowering.routine import Routine
from ulna.runtime.artifact import ConstantPool


def compile_files(
    graph: Graph, routine: Routine, target: Target, name: str, bounds: Bounds, *, float16: bool
) -> tuple[bytes, str]:
    """The object and the header for a graph and its lowered form. `name` is a C identifier."""
    pool = ConstantPool()
    compilation = Compilation(Graph(graph.arguments, graph.results), target, pool, float16=float16, routine=routine)
    layout = Layout(graph, compilation, pool, bounds)
    text = module_text(compilation, layout, name)
    code = llvm.compile_object(text, *target.machine)
    if missing := arithmetic.definitions_for(code):
        code = llvm.compile_object(f"{text}\n{missing}", *target.machine)
    # LLVM would need seconds and gigabytes to parse the weights as text, so it only leaves room for them.
    start = code.index(layout.signature) + len(layout.signature)
    return b"".join([code[:start], layout.data.data, code[start + len(layout.data) :]]), header_text(
        graph, layout, name
    )
