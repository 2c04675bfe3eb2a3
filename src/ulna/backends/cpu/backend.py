"""The cpu backend as the compiler sees it. A load from the cache needs none of its work, so that is imported late."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ulna import system
from ulna.backends import Backend, Program, Support
from ulna.errors import UnsupportedError
from ulna.forking import cached_property
from ulna.graph.dimensions import UndecidableError

if TYPE_CHECKING:
    from ulna.backends.cpu.targets import Target
    from ulna.graph import Graph, Node
    from ulna.lowering.routine import Routine
    from ulna.runtime.artifact import ConstantPool
    from ulna.runtime.native import NativePlan


class CpuBackend(Backend):
    """It gives a plan, which the runtime runs by itself, where other backends give a `Program`."""

    name = "cpu"

    @cached_property
    def target(self) -> Target:
        """One that this machine can run, unless the caller has set another."""
        from ulna.backends.cpu import selection

        return selection.runnable(self.options.target)

    def supports(self, node: Node) -> Support:
        from ulna.lowering.lower import lower_alone

        try:
            lower_alone(node)
        except UndecidableError:
            raise
        except UnsupportedError as error:
            return Support(str(error))
        return Support()

    def lowered(self, graph: Graph) -> Routine | None:
        """If it takes every node as it is. That is the usual case, and spares lowering each node alone first."""
        from ulna.lowering.lower import lower
        from ulna.lowering.safety import require_safe

        try:
            require_safe(routine := lower(graph))
        except UnsupportedError:
            return None
        return routine

    def plan(self, graph: Graph, pool: ConstantPool, routine: Routine | None = None) -> NativePlan:
        from ulna.backends.cpu.compiler import compile_plan

        return compile_plan(graph, self.target, pool, float16=self.options.float16, routine=routine)

    def compile(self, graph: Graph) -> Program:
        raise NotImplementedError("see `plan`")

    def fingerprint(self) -> str:
        return system.processor_identity()
