"""Columns of plain text. Nothing in a cell is read as markup."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len

from ulna.cli import terminal
from ulna.text import LONG_NAME, abridged, printable

NARROWEST_NAME = 32


def show_table(columns: Mapping[str, str], rows: Iterable[Sequence[object]]) -> None:
    """`columns` gives each heading "<" or ">" for its alignment, or "name" for long cells to lose their middle."""
    table = [list(columns), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    kinds = list(columns.values())
    if "name" in kinds:
        position = kinds.index("name")
        spare = shutil.get_terminal_size().columns - (sum(widths) + 2 * len(widths) - widths[position])
        room = min(max(spare, NARROWEST_NAME), LONG_NAME) if sys.stdout.isatty() else LONG_NAME
        for row in table:
            row[position] = name = abridged(row[position])
            if len(name) > room:
                row[position] = f"{name[: room // 2 - 1]}...{name[2 - room // 2 :]}"
        widths[position] = max(cell_len(row[position]) for row in table)
    for row in table:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [gap + cell if kind == ">" else cell + gap for cell, gap, kind in zip(row, gaps, kinds, strict=True)]
        terminal.show("  ".join(cells).rstrip())
