"""What surrounds all reading and compiling of a model."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ulna import forking, system
from ulna.errors import contained

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class guarded(contextlib.ExitStack):
    """The block raises nothing but an `Error`, and a child that another thread forks never inherits it half done."""

    def __init__(self, task: str) -> None:
        super().__init__()
        self._task = task

    def __enter__(self) -> guarded:
        system.require_linux()
        self.enter_context(forking.postponed())
        self.enter_context(contained(self._task))
        return self

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """As a decorator. Arguments that do not fit the function stay the caller's `TypeError`."""
        signature = inspect.signature(function)

        @functools.wraps(function)
        def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            with guarded(self._task):
                return function(*arguments, **keywords)

        return call
