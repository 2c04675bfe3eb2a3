"""A backend that takes only some operators, so that tests of fallback do not depend on what `cpu` lacks."""

from ulna.backends import Support, choosing
from ulna.backends.reference import ReferenceBackend


def install_picky(monkeypatch, *declined):
    """Make "picky" a backend that declines the named operators. The list fills with what it is asked to compile."""
    compiled, create = [], choosing.create

    class Picky(ReferenceBackend):
        name = "picky"

        def supports(self, node):
            return Support(f"no {node.operator.name}" if node.operator.name in declined else None)

        def compile(self, graph):
            compiled.append(graph)
            return super().compile(graph)

    monkeypatch.setattr(
        choosing, "create", lambda name, options: Picky(options) if name == "picky" else create(name, options)
    )
    return compiled
