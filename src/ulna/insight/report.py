"""A profile as one HTML page. Its charts are positioned in percent, so they need no script."""

from __future__ import annotations

import itertools
from collections import defaultdict
from importlib import resources
from typing import Any

import jinja2

from ulna import text

COLOURS = ("#2f6fdb", "#e8833a", "#2a9d8f", "#a05fd0", "#d1495b")
OTHER_COLOUR = "#8b95a5"


def render(profile: Any) -> str:
    """The template reads what it needs of a `Profile`."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda item: round(item, 6) if isinstance(item, float) else text.printable(str(item)),
    )
    environment.filters |= {"count": text.as_count, "bytes": text.as_bytes, "duration": text.as_duration}
    environment.filters |= {"rounded": text.rounded, "abridged": text.abridged}
    by_operator: dict[str, float] = defaultdict(float)
    for layer in profile.layers:
        by_operator[layer.operator] += layer.time_ms
    ranked = sorted(by_operator.items(), key=lambda item: -item[1])
    chain_counts = [max((block.last + 1 for block in arena.blocks), default=0) for arena in profile.arenas]
    return environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8")).render(
        profile=profile,
        total=profile.time_ms or 1,
        longest=max((layer.time_ms for layer in profile.layers), default=0) or 1,
        operators=ranked[: len(COLOURS)],
        other_ms=sum(time for _, time in ranked[len(COLOURS) :]),
        colours={name: colour for (name, _), colour in zip(ranked, COLOURS, strict=False)},
        other_colour=OTHER_COLOUR,
        operator_of={layer.name: layer.operator for layer in profile.layers},
        arenas=list(zip(profile.arenas, itertools.accumulate(chain_counts, initial=0), strict=False)),
        chains=sum(chain_counts),
        largest=max((arena.size for arena in profile.arenas), default=0),
    )
