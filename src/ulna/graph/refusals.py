"""One error for all the layers that stand in the way, however many there are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ulna.errors import UnsupportedError
from ulna.graph.nodes import Node, Source

_NAMES_SHOWN = 3


def refusal(predicate: str, refused: Iterable[tuple[Node, str]]) -> UnsupportedError:
    """Says that "N layer(s) `predicate`", and then gives a line to each operator and reason."""
    groups: dict[tuple[str, str], dict[Source, None]] = defaultdict(dict)
    for node, reason in refused:
        for source in node.sources or [Source(node.outputs[0].name, node.operator.name)]:
            groups[source.operator, reason][source] = None
    count = len({source for sources in groups.values() for source in sources})
    lines = [f"  {_named(list(sources))} ({reason})" for (_, reason), sources in groups.items()]
    return UnsupportedError("\n".join([f"{count} layer(s) {predicate}:", *lines]))


def _named(sources: list[Source]) -> str:
    """Such as `CONV_2D 'a', 'b', 'c' and 9 more`."""
    first, *others = sources[:_NAMES_SHOWN]
    names = ", ".join([str(first), *(repr(other.name) if other.name else f"#{other.index}" for other in others)])
    return f"{names} and {len(sources) - _NAMES_SHOWN} more" if len(sources) > _NAMES_SHOWN else names
