"""`ulna export`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import ulna
from ulna.backends.cpu import targets
from ulna.cli import options, terminal

export_options = options.option_group(
    "choices",
    [
        click.Option(["--target"], metavar="CPU", help="The processor, from `ulna targets`.  [default: native]"),
        click.Option(["--name"], metavar="NAME", help="Starts the names of the files and functions.  [default: net]"),
        click.Option(
            ["--threads"], metavar="N", type=click.IntRange(min=1), help="The most that may share a run.  [default: 4]"
        ),
        click.Option(["--float16"], is_flag=True, help="Compute float32 layers in float16 on cores that can."),
        options.MAX_SHAPE_OPTION,
        click.Option(
            ["--max-count"], metavar="N", type=click.IntRange(min=0), help="The most for a size that depends on data."
        ),
        options.CARRY_OPTION,
    ],
)


@click.command("export")
@options.model_argument
@click.option("--output", "-o", metavar="DIR", type=Path, default=".", help="Where to write.  [default: .]")
@export_options
@options.import_options
def command(model_path: Path, output: Path, choices: dict[str, Any], settings: dict[str, Any]) -> None:
    """Compile a model to an object file and a C header, which need no Python."""
    with terminal.waiting(f"Compiling {model_path.name}"):
        paths = ulna.export(model_path, output, **choices, **settings)
    for path in paths:
        terminal.show(str(path))
    if (target := targets.NAMED.get(choices.get("target", ""))) and target != targets.proven(target):
        terminal.note(f"Ulna's tests cannot run code for {target.name}. Compare its results with those of x86-64-v3.")
