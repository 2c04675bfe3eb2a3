"""The exceptions that a user can cause."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base of every failure that a model, an input or an option can cause."""


class ModelError(Error):
    """The model is unreadable, damaged or inconsistent."""


class UnsupportedError(Error):
    """The model is valid, but needs something that Ulna or the chosen backends lack."""


class InputError(Error):
    """An input's name, type, shape or value is not one that the model takes."""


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
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:300]!r}"
        raise ModelError(f"cannot {task} the model: it is damaged, or this is a fault in Ulna ({cause})") from error


def out_of_memory(task: str, error: MemoryError) -> Error:
    return Error(f"there is not enough memory to {task} the model. {error}".removesuffix(". "))
