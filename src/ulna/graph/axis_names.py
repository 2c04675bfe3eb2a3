"""The names of symbols that stand for axes to which a file gives one name.

An axis's name is a hint: exporters reuse names for different lengths. So each such axis starts with a symbol of its
own, whose name is the file's with a mark and a number. Users see only the file's.

TFLite gives an open axis no name, but a default extent. That takes the name's place.
"""

from __future__ import annotations

from ulna.graph.dimensions import Dimension, Symbolic, substitute, symbol

_MARK = "\N{PRIME}"
_DEFAULT = "\N{ALMOST EQUAL TO}"


def with_default(extent: int) -> Symbolic:
    """The symbol for an axis that the file shows with this extent."""
    return symbol(f"{_DEFAULT}{extent}")


def default_of(extent: Dimension) -> int | None:
    """The extent that the file shows, if this is the symbol of such an axis."""
    name = hint(extent.name or "") if isinstance(extent, Symbolic) else ""
    return int(name[1:]) if name[:1] == _DEFAULT and name[1:].isdecimal() else None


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
    shown = {name: symbol(hint(name)) for name in dimension.symbols}
    return substitute(dimension, {name: own if (n := default_of(own)) is None else n for name, own in shown.items()})
