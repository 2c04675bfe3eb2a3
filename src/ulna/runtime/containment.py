"""What surrounds all reading and compiling of a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ulna import forking
from ulna.errors import contained


@contextlib.contextmanager
def working_to(task: str) -> Iterator[None]:
    """The block raises nothing but an `Error`, and a child that another thread forks never inherits it half done."""
    with forking.postponed(), contained(task):
        yield
