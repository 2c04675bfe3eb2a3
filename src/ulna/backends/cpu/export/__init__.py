"""Ahead-of-time compilation: a graph as an object file and a C header, for any named target."""

from __future__ import annotations

from ulna.backends.cpu import llvm
from ulna.backends.cpu.compiler import Compilation
from ulna.backends.cpu.export import arithmetic
from ulna.backends.cpu.export.entries import module_text
from ulna.backends.cpu.export.header import header_text
from ulna.backends.cpu.export.layout import Layout
from ulna.backends.cpu.targets import Target, check_float16
from ulna.graph import Graph


def compile_files(graph: Graph, target: Target, name: str, threads: int, *, float16: bool) -> tuple[bytes, str]:
    """The object and the header for a static graph of nodes that lower. `name` is a C identifier."""
    if float16:
        check_float16(target)
    compilation = Compilation(Graph(graph.arguments, graph.results), target, float16=float16)
    layout = Layout(graph, compilation.plan_without_code(), target, threads)
    text = module_text(compilation, layout, name)
    code = llvm.compile_object(text, *target.machine)
    if missing := arithmetic.definitions_for(code):
        code = llvm.compile_object(f"{text}\n{missing}", *target.machine)
    # LLVM would need seconds and gigabytes to parse the weights as text, so it only leaves room for them.
    start = code.index(layout.signature) + len(layout.signature)
    return b"".join([code[:start], *layout.data, code[start + layout.data_bytes :]]), header_text(graph, layout, name)
