"""What the commands that measure or explain a model share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ulna import Error, Model, archive
from ulna.cli.files import checked_destination
from ulna.cli.hints import read_hints
from ulna.cli.images import Imaging
from ulna.cli.inputs import InputFile, random_inputs, read_inputs
from ulna.records import Array

inputs_argument = click.argument("inputs", metavar="[[NAME=]INPUT]...", nargs=-1)


def inputs_or_noise(files: Sequence[InputFile], model: Model, imaging: Mapping[str, Any]) -> dict[str, Array]:
    """Inputs that no file is given for are seeded noise."""
    stated = read_hints(model).images if files else {}
    arrays = read_inputs(files, model.inputs, Imaging(**imaging), stated)
    return arrays | random_inputs([spec for spec in model.inputs if spec.name not in arrays])


def checked_destinations(paths: Sequence[Path | None], model: Path, others: Sequence[Path] = ()) -> list[Path | None]:
    checked = [path and checked_destination(path, model, others) for path in paths]
    if repeated := [path for path in checked if path and checked.count(path) > 1]:
        raise Error(f"two results cannot both be written to {repeated[0]}")
    return checked


def save_text(path: Path, text: str) -> None:
    try:
        with archive.replacing(path) as file:
            file.write(text.encode())
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
