"""Writing to the terminal. Results go to standard output, and everything else to standard error."""

from __future__ import annotations

import json
import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

PATIENCE_SECONDS = 1.0

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")


def printable(text: str) -> str:
    """Text from a file, with line breaks, escape sequences and other invisible characters spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def show(line: str) -> None:
    encoding = sys.stdout.encoding
    click.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def note(line: str) -> None:
    """Tell of an assumption that was made for the user."""
    click.echo(f"Note: {printable(line)}", err=True)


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
