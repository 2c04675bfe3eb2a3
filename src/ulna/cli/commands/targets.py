"""`ulna targets`."""

from __future__ import annotations

import click

from ulna.backends.cpu import targets
from ulna.cli import terminal

_NOTABLE = ("sse4.2", "avx2", "avx512f", "avxvnni", "avx512vnni", "neon", "fullfp16", "dotprod", "i8mm")
"""The extensions that decide which kernels a target gets."""


@click.command("targets")
@terminal.json_option
def command(as_json: bool) -> None:
    """List the processors that --target can name.

    A model can be exported for any of them, and loaded for those that run here.
    """
    listed = [targets.host(), *targets.NAMED.values()]
    if as_json:
        terminal.show_json({"targets": list(map(_document, listed))})
        return
    rows = [("Target", "Architecture", "Runs here", "Extensions", "Found in"), *map(_row, listed)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        terminal.show("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(target: targets.Target) -> tuple[str, ...]:
    notable = " ".join(feature for feature in _NOTABLE if feature in target.features)
    return target.name, target.architecture, "no" if targets.obstacle(target) else "yes", notable, target.found_in


def _document(target: targets.Target) -> dict[str, object]:
    return {
        "name": target.name,
        "architecture": target.architecture,
        "features": sorted(target.features),
        "runs_here": not targets.obstacle(target),
    }
