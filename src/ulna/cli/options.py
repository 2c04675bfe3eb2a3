"""The options that commands share."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import click

import ulna
from ulna.backends import TUNING_LEVELS
from ulna.cli.terminal import waiting

Command: TypeAlias = Callable[..., Any]


def option_group(name: str, options: Sequence[click.Option]) -> Callable[[Command], Command]:
    """A decorator that adds `options`, and passes those that the user gave as one dict called `name`."""

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def gather(**given: Any) -> Any:
            values = {option.name: given.pop(option.name) for option in options if option.expose_value and option.name}
            return function(**given, **{name: {key: value for key, value in values.items() if value is not None}})

        # click lists parameters in the reverse of the order in which decorators add them.
        gather.__click_params__ = [*getattr(function, "__click_params__", ()), *reversed(options)]  # type: ignore[attr-defined]
        return gather

    return decorate


def _backends(context: click.Context, option: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _shapes(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, list[int]] | None:
    shapes = {}
    for text in texts:
        if not (match := re.fullmatch(r"(.+)=\[?(\d+(?:\s*[,x]\s*\d+)*)?\]?", text, re.DOTALL)):
            raise click.BadParameter(f"{text!r} is not a name with its sizes, such as input=1,224,224,3")
        shapes[match[1]] = [int(size) for size in re.findall(r"\d+", match[2] or "")]
    return shapes or None


def _carry(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, str] | None:
    if wrong := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f"{wrong[0]!r} is not an input with the output that feeds it, such as past=present")
    return {name: source for name, _, source in (text.partition("=") for text in texts)} or None


def _verbose(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("ulna").setLevel(logging.INFO)


model_argument = click.argument("model_path", metavar="MODEL", type=click.Path(readable=False, path_type=Path))

# An option here is named for the keyword of `ulna.load` that it sets, and takes its default from there.
IMPORT_OPTIONS = [
    click.Option(
        ["--shape", "shapes"],
        metavar="NAME=1,2,3",
        multiple=True,
        callback=_shapes,
        help="The shape of an input, where the model allows several. May be repeated.",
    ),
    click.Option(["--signature"], metavar="NAME", help="Which of the file's signatures to load."),
    click.Option(
        ["--verbose", "-v"],
        is_flag=True,
        expose_value=False,
        callback=_verbose,
        help="Log layers that fall back, and trouble with the cache.",
    ),
]
COMPILE_OPTIONS = [
    click.Option(
        ["--backends"], metavar="A,B", callback=_backends, help="In order of preference.  [default: cpu,reference]"
    ),
    click.Option(["--threads"], metavar="N", type=click.IntRange(min=1), help="[default: the usable cores]"),
    click.Option(
        ["--target"], metavar="CPU", help="The processor to generate code for; see `ulna targets`.  [default: native]"
    ),
    click.Option(
        ["--float16"], is_flag=True, default=None, help="Compute float32 layers in float16 on cores that can."
    ),
]
DEVICE_OPTIONS = [
    click.Option(["--device"], metavar="N|NAME", help="The OpenCL device; see `ulna devices`.  [default: the first]"),
    click.Option(
        ["--tuning"], type=click.Choice(TUNING_LEVELS), help="Time forms of each new OpenCL kernel.  [default: off]"
    ),
    click.Option(["--tuning-file"], metavar="FILE", help="Where the tuner's results are kept.  [default: the cache]"),
]
CARRY_OPTION = click.Option(
    ["--carry"],
    metavar="INPUT=OUTPUT",
    multiple=True,
    callback=_carry,
    help="Keep an output as that input of the next run. May be repeated.",
)
MAX_SHAPE_OPTION = click.Option(
    ["--max-shape", "max_shapes"],
    metavar="NAME=1,2,3",
    multiple=True,
    callback=_shapes,
    help="The largest shape of an input whose sizes are to stay open. May be repeated.",
)
compiled_option = click.option(
    "--compiled", is_flag=True, help="MODEL is from `ulna compile`. It holds machine code, so trust it as a program."
)

import_options = option_group("settings", IMPORT_OPTIONS)
load_options = option_group("settings", [*COMPILE_OPTIONS, *DEVICE_OPTIONS, *IMPORT_OPTIONS])


def load(path: Path, settings: Mapping[str, Any], *, compiled: bool = False) -> ulna.Model:
    """`ulna.load` with what `load_options` gathered."""
    if compiled:
        if fixed := [name for name, value in settings.items() if value and name != "threads"]:
            raise click.UsageError(f"a compiled file has its own {fixed[0].replace('_', ' ')}; only --threads applies")
        return ulna.load_compiled(path, threads=settings.get("threads"))
    with waiting(f"Compiling {path.name}"):
        return ulna.load(path, **settings)
