"""One function, or row, for each ONNX operator, in one module a family.

An attribute that a row does not read is refused. An operator with no row is expanded from its function body.
"""

import importlib
import pkgutil

from ulna.formats.onnx.rows.call import ROWS, UNOFFICIAL, Call

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["ROWS", "UNOFFICIAL", "Call"]
