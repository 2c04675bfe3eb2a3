"""The backend that writes vector code for the processor at hand.

Loading from the cache needs only `plan`, `schedule` and `program`, so the compiler is imported late.
"""

from __future__ import annotations

from ulna.backends import Backend, Options, Program, Support
from ulna.backends.cpu import llvm, selection, targets
from ulna.backends.cpu.plan import Plan
from ulna.backends.cpu.program import CpuProgram
from ulna.errors import UnsupportedError
from ulna.graph import Graph, Node
from ulna.graph.dimensions import UndecidableError
from ulna.records import Record


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.target = selection.runnable(options.target)
        if options.float16:
            targets.check_float16(self.target)

    def supports(self, node: Node) -> Support:
        from ulna.lowering.lower import lower_alone

        try:
            lower_alone(node)
        except UndecidableError:
            pass
        except UnsupportedError as error:
            return Support(str(error))
        return Support()

    def compile(self, graph: Graph) -> Program:
        from ulna.backends.cpu.compiler import Compilation

        return self.restore(Compilation(graph, self.target, float16=self.options.float16).plan())

    def restore(self, saved: Record) -> Program:
        assert isinstance(saved, Plan)
        return CpuProgram(saved, self.options.threads)

    def fingerprint(self) -> str:
        return f"{self.target.machine} {llvm.version()}"
