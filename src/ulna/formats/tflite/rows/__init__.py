"""One function, or row, for each TFLite operator, in one module a family.

A row uses every option of its operator or refuses it by name, with `UnsupportedError`.
"""

import importlib
import pkgutil

from ulna.formats.tflite.rows.call import ROWS, Call

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["ROWS", "Call"]
