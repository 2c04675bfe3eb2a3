"""The object that goes into `experimental_delegates`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from ulna.compat.engine import raising, read_file
from ulna.compat.tflite.native import require_tested
from ulna.compat.tflite.options import parse
from ulna.compat.tflite.takeover import Takeover
from ulna.compiler.sources import import_graph


class Delegate:
    """To Ulna's `Interpreter` it is a choice of backends and options. With a model, it also serves LiteRT's."""

    def __init__(self, library: str | os.PathLike[str], options: Mapping[str, object] | None = None) -> None:
        if "armnn" not in Path(library).name.lower():
            raise OSError(f"{library}: Ulna cannot load a delegate's library; it stands in for Arm NN's only")
        with raising(ValueError):
            self.options = parse(options)
        self._takeover: Takeover | None = None

    def draw(self, data: bytes) -> None:
        """Write the graph of a model, if the options ask for that."""
        if self.options.dot_path:
            from ulna.compat.reports import write_dot

            with raising(ValueError):
                write_dot(self.options.dot_path, import_graph(memoryview(data), None, {}, None), self.options.settings)

    def _get_native_delegate_pointer(self) -> int:
        """LiteRT's `Interpreter` calls this. A process may hold several builds, and the caller's is what counts."""
        if not self._takeover:
            raise ValueError("LiteRT's own Interpreter needs ulna.compat.tflite.delegate(model, options)")
        package = sys._getframe(1).f_globals["__name__"].partition(".")[0]
        require_tested(package, getattr(sys.modules.get(package), "__version__", None))
        return self._takeover.address


def load_delegate(library: str | os.PathLike[str], options: Mapping[str, object] | None = None) -> Delegate:
    """Arm NN's library is understood by its name, and never opened. Any other is an `OSError`, as a missing one is."""
    return Delegate(library, options)


def delegate(model: str | os.PathLike[str] | bytes, options: Mapping[str, object] | None = None) -> Delegate:
    """A delegate for LiteRT's own `Interpreter`: Ulna runs the nodes that it supports, and LiteRT the others.

    Args:
        model: The path or the bytes of the file that the interpreter is given.
        options: Those of Arm NN's delegate.
    """
    made = Delegate("libarmnnDelegate.so", options)
    with raising(ValueError):
        data = bytes(model) if isinstance(model, bytes | bytearray | memoryview) else read_file(model)
        made._takeover = Takeover(data, made.options)
    made.draw(data)
    return made
