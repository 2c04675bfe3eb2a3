"""`ulna convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import ulna
from ulna.cli import files, options, terminal


@click.command("convert")
@options.model_argument
@click.argument("destination", metavar="OUT.ulna", type=Path)
@options.import_options
def command(model_path: Path, destination: Path, settings: dict[str, Any]) -> None:
    """Save a model in Ulna's own format."""
    if destination.suffix.lower() != ".ulna":  # Also keeps swapped arguments from costing the user a model.
        raise click.BadParameter("Ulna writes only its own format, so end the name in .ulna", param_hint="OUT.ulna")
    destination = files.checked_destination(destination, model_path)
    with terminal.waiting(f"Converting {model_path.name}"):
        ulna.save(model_path, destination, **settings)
