"""`ulna convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import ulna
from ulna.cli import files, options, terminal
from ulna.cli.framing import frame_option, taking_frames
from ulna.cli.images import Imaging, image_options
from ulna.graph.fitting import Colours


@click.command("convert")
@options.model_argument
@click.argument("destination", metavar="OUT.ulna", type=Path)
@frame_option
@image_options
@options.import_options
def command(
    model_path: Path, destination: Path, frame: Colours | None, imaging: dict[str, Any], settings: dict[str, Any]
) -> None:
    """Save a model in Ulna's own format."""
    if Imaging(**imaging) != Imaging() and not frame:
        raise click.UsageError("the options for images say how to prepare frames, so give --frame with them")
    if destination.suffix.lower() != ".ulna":  # Also keeps swapped arguments from costing the user a model.
        raise click.BadParameter("Ulna writes only its own format, so end the name in .ulna", param_hint="OUT.ulna")
    destination = files.checked_destination(destination, model_path)
    with terminal.waiting(f"Converting {model_path.name}"):
        if frame:
            ulna.save(taking_frames(model_path, frame, Imaging(**imaging), **settings), destination)
        else:
            ulna.save(model_path, destination, **settings)
