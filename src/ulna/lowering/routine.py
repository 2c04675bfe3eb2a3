"""A lowered graph: primitives in order, with the statements that set sizes, check them, branch and loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ulna.graph import Dimension, Source
from ulna.lowering.primitives import Primitive
from ulna.lowering.views import Buffer, View


@dataclass(frozen=True, eq=False)
class Task:
    """A primitive with the layers of the model that it does work for."""

    primitive: Primitive
    sources: tuple[Source, ...]


@dataclass(frozen=True, eq=False)
class Check:
    """The run fails if the margin is negative."""

    margin: Dimension
    problem: str
    sources: tuple[Source, ...]


@dataclass(frozen=True, eq=False)
class Assign:
    """Gives a symbol the value of a formula, or of the one int64 in a buffer.

    A symbol that has a value before a loop may be given another in its body.
    """

    symbol: str
    value: Dimension | View
    sources: tuple[Source, ...]
    most: Dimension | None = None
    """A bound on all the values that it will have, if one is known. An export makes room for that."""


@dataclass(frozen=True, eq=False)
class Branch:
    """`then` if the condition is positive. A symbol that both arms assign keeps its value afterwards."""

    condition: Dimension
    then: Sequence[Statement]
    otherwise: Sequence[Statement] = ()


@dataclass(frozen=True, eq=False)
class Repeat:
    """The body, `count` times. Its views' offsets and its "size" leaves may use the symbol `index`."""

    index: str
    count: Dimension
    body: Sequence[Statement]
    carried: Sequence[tuple[Buffer, Buffer]] = ()
    """At the end of each turn, the first buffer of a pair takes over the content of the second."""


@dataclass(frozen=True, eq=False)
class Leave:
    """Ends the loop that it stands in, unless the condition is positive. No buffer of the turn is used after it."""

    unless: Dimension


@dataclass(frozen=True, eq=False)
class Extend:
    """The buffer's size has grown with its symbols. It keeps its content."""

    buffer: Buffer


Statement: TypeAlias = Task | Check | Assign | Branch | Repeat | Leave | Extend
Routine: TypeAlias = list[Statement]


def bodies(statement: object) -> tuple[Sequence[Statement], ...]:
    if isinstance(statement, Branch):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, Repeat) else ()


def with_bodies(statement: Statement, change: Callable[[Sequence[Statement]], Any]) -> Statement:
    if isinstance(statement, Branch):
        return replace(statement, then=change(statement.then), otherwise=change(statement.otherwise))
    return replace(statement, body=change(statement.body)) if isinstance(statement, Repeat) else statement


def statements(routine: Sequence[Statement]) -> Iterator[Statement]:
    """Nested ones too."""
    for statement in routine:
        yield statement
        for body in bodies(statement):
            yield from statements(body)


def tasks(routine: Sequence[Statement]) -> Iterator[Task]:
    return (statement for statement in statements(routine) if isinstance(statement, Task))
