"""`ulna compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import ulna
from ulna.cli import options, terminal

compile_options = options.option_group(
    "choices",
    [
        click.Option(["--target"], metavar="CPU", help="The processor, from `ulna targets`.  [default: native]"),
        click.Option(["--float16"], is_flag=True, help="Compute float32 layers in float16 on cores that can."),
        options.CARRY_OPTION,
    ],
)


@click.command("compile")
@options.model_argument
@click.argument("output", metavar="FILE", type=Path)
@compile_options
@options.import_options
def command(model_path: Path, output: Path, choices: dict[str, Any], settings: dict[str, Any]) -> None:
    """Compile a model to a file that a device runs with NumPy alone."""
    with terminal.waiting(f"Compiling {model_path.name}"):
        path = ulna.compile(model_path, output, **choices, **settings)
    terminal.show(str(path))
