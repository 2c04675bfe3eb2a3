"""Writing to the terminal. Results go to standard output, and everything else to standard error."""

from __future__ import annotations

import json
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from ulna.text import printable

PATIENCE_SECONDS = 1.0
Item = TypeVar("Item")

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")


def show(line: str) -> None:
    encoding = sys.stdout.encoding
    click.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def note(line: str, heading: str = "Note") -> None:
    """Tell of an assumption that was made for the user: once in a command, however many files it holds for."""
    context = click.get_current_context(silent=True)
    told = context.meta.setdefault("ulna.notes", set()) if context else set()
    if line not in told:
        told.add(line)
        clear_line()
        click.echo(f"{heading}: {printable(line)}", err=True)


def skipped(path: Path, error: Exception) -> str:
    """Tell of a file that is left out, and give the reason."""
    problem = getattr(error, "strerror", None) or str(error) or "out of memory"
    note(problem if str(path) in problem else f"{path}: {problem}", "Skipped")
    return problem


def clear_line() -> None:
    """Take the progress bar away, until its next step."""
    if sys.stderr.isatty():
        click.echo("\r\x1b[K", err=True, nl=False)


def progress(items: Sequence[Item], heading: str = "") -> Iterator[Item]:
    """The items, with a bar on a terminal."""
    with click.progressbar(items, label=heading, file=sys.stderr, show_pos=True, hidden=not sys.stderr.isatty()) as bar:
        yield from bar


def show_json(document: Any) -> None:
    click.echo(json.dumps(_finite(document), indent=2))


def _finite(item: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(item, dict):
        return {key: _finite(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_finite(value) for value in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item


@contextmanager
def waiting(message: str) -> Iterator[None]:
    """Show a spinner on a terminal once the block has taken long enough to be noticed."""
    finished = threading.Event()

    def spin() -> None:
        if sys.stderr.isatty() and not finished.wait(PATIENCE_SECONDS):
            from rich.console import Console
            from rich.text import Text

            with Console(stderr=True).status(Text(printable(message))):
                finished.wait()

    spinner = threading.Thread(target=spin, daemon=True)
    spinner.start()
    try:
        yield
    finally:
        finished.set()
        spinner.join()
