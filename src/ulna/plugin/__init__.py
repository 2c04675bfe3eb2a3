"""All that a backend in another package needs. The manual's page on backends lists the members that are public.

`ulna.plugin.testing` runs a table of operators on a backend.
"""

from ulna.backends import Options, Support
from ulna.backends.plugins.interface import Backend, Program
from ulna.graph import Graph, Node, Value

__all__ = ["Backend", "Graph", "Node", "Options", "Program", "Support", "Value"]
