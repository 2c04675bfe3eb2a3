"""What a plug-in implements. It is kept apart from the built-in backends' interface, which is free to change."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias

from ulna.backends import Options, Support
from ulna.graph import Graph, Node
from ulna.records import Array

INTERFACE_VERSIONS = (1,)
"""The versions that this Ulna can run."""

Program: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]
"""From an array for each of a graph's inputs, to a list with one for each of its outputs."""


class Backend(ABC):
    """A backend in another package, which names the class in an entry point of the group "ulna.backends".

    Each load makes one. Raising in the constructor, as when the device is absent, leaves the model to the others.
    """

    interface_version: ClassVar[int]
    """The version that the class was written for. State it as a literal."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def supports(self, node: Node) -> Support:
        """`Support()` if `compile` takes graphs with this node, and otherwise `Support("the reason")`.

        An extent that is not an `int` is known only when the model runs.
        """

    @abstractmethod
    def compile(self, graph: Graph) -> Program:
        """Compile a graph of supported nodes, in which every extent is an `int`.

        The program gets read-only arrays with any strides. Many threads may call it at once. It may raise
        `ulna.InputError` for values that it cannot take.
        """
