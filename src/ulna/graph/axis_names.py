"""The names of symbols that stand for axes to which a file gives one name.

An axis's name is a hint: exporters reuse names for different lengths. So each such axis starts with a symbol of its
own, whose name is the file's with a mark and a number. Users see only the file's.
"""

from __future__ import annotations

from ulna.graph.dimensions import Dimension, Symbolic, substitute, symbol

_MARK = "\N{PRIME}"


def numbered(name: str, number: int) -> Symbolic:
    """The symbol for an axis that is that many places after the first with its name."""
    return symbol(f"{hint(name)}{_MARK}{number + 1}" if number else hint(name))


def hint(name: str) -> str:
    """The file's name for the axis that a symbol stands for."""
    return name.partition(_MARK)[0] or "?"


def hinted(dimension: Dimension) -> Dimension:
    """The dimension as the file would put it."""
    if not isinstance(dimension, Symbolic):
        return dimension
    return substitute(dimension, {name: symbol(hint(name)) for name in dimension.symbols})
