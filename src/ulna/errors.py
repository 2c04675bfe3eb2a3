"""Ulna's exceptions: the refusals that a user can cause, and the one for a fault of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Error(Exception):
    """The base of every failure that Ulna reports."""


class ModelError(Error):
    """The model is unreadable, damaged or inconsistent."""


class UnsupportedError(Error):
    """The model is valid, but needs something that Ulna or the chosen backends lack."""


class InputError(Error):
    """An input's name, type, shape or value is not one that the model takes."""


class SizeError(InputError):
    """A check of sizes has failed. The model may still take them, once it is compiled for just those."""


class InternalError(Error):
    """Ulna is at fault: even a damaged model should get a refusal that says why. `__cause__` has the traceback."""


@contextlib.contextmanager
def contained(task: str) -> Iterator[None]:
    """The last line of defence around work on a model: whatever fails in the block, the caller gets an `Error`."""
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise out_of_memory(task, error) from error
    except RecursionError as error:
        raise ModelError(f"the model nests too deeply to {task} it") from error
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package in ("", "ulna"):
            raise Error(f"cannot {task} the model, because a package does not import: {error}") from error
        raise Error(f"cannot {task} the model without the package {package}: install or repair it ({error})") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:300]!r}"
        raise InternalError(f"a fault in Ulna made it fail to {task} the model; please report it ({cause})") from error


def out_of_memory(task: str, error: MemoryError) -> Error:
    return Error(f"there is not enough memory to {task} the model. {error}".removesuffix(". "))


def logger() -> Any:
    """Imported on demand, since most starts log nothing and `logging` would be a tenth of a warm one."""
    import logging

    return logging.getLogger("ulna")
