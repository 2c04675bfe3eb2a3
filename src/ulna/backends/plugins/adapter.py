"""A plug-in as the runtime sees it. Nothing that the plug-in gives or raises gets past here unchecked."""

from __future__ import annotations

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ulna.backends import Backend, BackendError, Options, Program, Support
from ulna.backends.plugins import interface
from ulna.errors import InputError
from ulna.graph import Graph, Node, Symbolic, Value
from ulna.graph.dimensions import Sizes, UndecidableError
from ulna.records import Array

log = logging.getLogger("ulna")


class Adapter(Backend):
    """Each fault is logged as a warning, and becomes the reason for which layers are declined."""

    def __init__(self, name: str, load: Callable[[], Any], options: Options) -> None:
        super().__init__(options)
        self.name = name  # type: ignore[misc]
        self.faults: list[str] = []
        self._broken: str | None = None
        try:
            self._plugin = self._started(load)
        except BackendError as error:
            self._give_up(error)

    def _started(self, load: Callable[[], Any]) -> interface.Backend:
        with self.blamed("to load"):
            kind = load()
        if not (isinstance(kind, type) and issubclass(kind, interface.Backend)):
            raise self.error(f"names {kind!r}, which is not a subclass of ulna.plugin.Backend")
        if (version := getattr(kind, "interface_version", None)) not in interface.INTERFACE_VERSIONS:
            known = ", ".join(map(str, interface.INTERFACE_VERSIONS))
            raise self.error(f"has interface_version {version!r}, but this Ulna runs version {known}")
        with self.blamed("to start"):
            return kind(self.options)

    def supports(self, node: Node) -> Support:
        if self._broken:
            return Support(self._broken)
        if not node.symbols | _symbols(node.outputs) <= _symbols(node.operands):
            return Support("a size does not follow from the layer's inputs")
        try:
            with self.blamed("in supports", allowed=(UndecidableError,)):
                answer = self._plugin.supports(node)
            if not isinstance(answer, Support):
                raise self.error(f"gave a {type(answer).__name__} from supports, not a Support")
        except UndecidableError:
            return Support("it needs a size that is known only when the model runs")
        except BackendError as error:
            self._report(error)
            return Support(str(error))
        return answer

    def compile(self, graph: Graph) -> Program:
        if _symbols(graph.inputs):
            raise UndecidableError("a plug-in compiles for one set of sizes at a time")
        try:
            with self.blamed("in compile"):
                program = self._plugin.compile(graph)
            if not callable(program):
                raise self.error(f"gave a {type(program).__name__} from compile, not a function")
        except BackendError as error:
            self._give_up(error)
            raise
        return CheckedProgram(self, program, graph.outputs)

    def fingerprint(self) -> None:
        """What a plug-in takes may depend on anything, such as a device that was plugged in since the last load."""

    def error(self, problem: str) -> BackendError:
        return BackendError(f"the plug-in {self.name!r} {problem}")

    @contextlib.contextmanager
    def blamed(self, when: str, allowed: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except allowed:
            raise
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = "" if frame.filename == __file__ or "<" in frame.filename else f" ({frame.filename}:{frame.lineno})"
            raise self.error(f"failed {when}: {type(error).__name__}: {error}{place}") from error

    def _give_up(self, error: BackendError) -> None:
        self._broken = str(error)
        self._report(error)

    def _report(self, error: BackendError) -> None:
        if str(error) not in self.faults:
            self.faults.append(str(error))
            log.warning("%s", error, exc_info=error if log.isEnabledFor(logging.DEBUG) else None)


class CheckedProgram(Program):
    def __init__(self, adapter: Adapter, program: interface.Program, outputs: Sequence[Value]) -> None:
        self._adapter, self._program = adapter, program
        self._types = [(value.dtype, value.shape) for value in outputs]

    def run(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        views = [array.view() for array in inputs]
        for view in views:
            view.flags.writeable = False
        with self._adapter.blamed("in a run", allowed=(InputError,)):
            results: Any = self._program(views)
        listed = isinstance(results, list | tuple)
        if not listed or [_type(result) for result in results] != self._types:
            gave = f"[{', '.join(map(_described, results))}]" if listed else _described(results)
            expected = ", ".join(f"{dtype}{list(shape)}" for dtype, shape in self._types)
            raise self._adapter.error(f"gave {gave} from a run, not the list [{expected}]")
        # Native code reads these next, and the plug-in may give its inputs back or write into its buffers again.
        return [np.array(result, order="C") for result in results]


def _type(result: object) -> tuple[Any, tuple[int, ...]] | None:
    return (result.dtype, result.shape) if isinstance(result, np.ndarray | np.generic) else None


def _described(result: object) -> str:
    return f"{type_[0]}{list(type_[1])}" if (type_ := _type(result)) else f"a {type(result).__name__}"


def _symbols(values: Sequence[Value]) -> frozenset[str]:
    extents = [extent for value in values for extent in value.shape if isinstance(extent, Symbolic)]
    return frozenset().union(*(extent.symbols for extent in extents))
