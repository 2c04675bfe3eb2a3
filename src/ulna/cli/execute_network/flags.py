"""ExecuteNetwork's flags, with their spellings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ulna.cli import terminal


def _split(context: click.Context, option: click.Parameter, texts: Sequence[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",")]


def _shapes(context: click.Context, option: click.Parameter, text: str | None) -> list[list[int]]:
    if text is not None and not re.fullmatch(r"\d+(\s*[,:]\s*\d+)*", text.strip()):
        raise click.BadParameter(f"{text!r} is not a list of shapes, such as 1,224,224,3:1,10")
    return [list(map(int, shape.split(","))) for shape in text.split(":")] if text else []


def _list(spellings: str, metavar: str, help: str, **more: Any) -> click.Option:
    return click.Option(spellings.split(), metavar=metavar, multiple=True, callback=_split, help=help, **more)


def _switch(spellings: str, help: str) -> click.Option:
    return click.Option(spellings.split(), is_flag=True, help=help)


def _count(spellings: str, help: str, least: int = 0, most: int | None = None) -> click.Option:
    default = None if least else 0
    return click.Option(spellings.split(), metavar="N", type=click.IntRange(least, most), default=default, help=help)


def _meaningless(spelling: str, reason: str) -> click.Option:
    """A spelling that ends in = takes a value."""

    def tell(context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            terminal.note(f"{option.opts[-1]} has no meaning here: {reason}")

    names, is_flag = spelling.removesuffix("=").split("/"), not spelling.endswith("=")
    return click.Option(names, is_flag=is_flag, expose_value=False, hidden=True, callback=tell)


def _main_subgraph(context: click.Context, option: click.Parameter, number: int) -> None:
    if number:
        raise click.BadParameter("only subgraph 0 runs here; `ulna run --signature` runs a model's other functions")


_MEANINGLESS = {
    "Ulna reads the format and the types from the file": "-f/--model-format= -y/--input-type= -z/--output-type=",
    "the text files hold stored values, as they did for ExecuteNetwork": "-q/--quantize-input -l/--dequantize-output",
    "Ulna runs the whole model itself": "-T/--tflite-executor= --parse-unsupported",
    "Ulna loads no backends from libraries": "-b/--dynamic-backends-path=",
    "Ulna manages its own buffers": "-R/--reuse-buffers --import-inputs-if-aligned",
    "Ulna always infers shapes": "--infer-output-shape --allow-expanded-dims",
    "--thread-pool-size runs iterations at once": "-n/--concurrent",
    "Ulna keeps full precision": "--enable-fast-math --fp16-turbo-mode --bf16-turbo-mode",
    "Ulna always caches compiled models": "--save-cached-network --cached-network-filepath=",
    "Ulna's tuner reads --tuning-path only": "--MLGOTuningFilePath=",
    "`ulna convert` writes Ulna's own file": "--serialize-to-armnn",
    "`ulna inspect` describes a model without running it": "--output-network-details-only",
    "`ulna profile` writes a timeline": """-a/--enable-external-profiling -g/--file-only-external-profiling
        -j/--outgoing-capture-file= -k/--incoming-capture-file= -u/--counter-capture-period= --timeline-profiling
        --file-format=""",
}

FLAGS = [
    click.Option(["-m", "--model-path"], metavar="FILE", type=Path, required=True, help="The model, in any format."),
    _list("-c --compute", "BACKENDS", "CpuAcc, GpuAcc or CpuRef, in order of preference.", required=True),
    _list("-i --input-name", "NAMES", "The order of the inputs in -d and -s."),
    _list("-o --output-name", "NAMES", "The outputs to give, in the order of -w and -C."),
    _list("-d --input-tensor-data", "FILES", "Text, one file an input, in one or more sets.  [default: zeros]"),
    click.Option(["-s", "--input-tensor-shape"], metavar="1,2:3,4", callback=_shapes, help="A shape for each input."),
    _list("-w --write-outputs-to-file", "FILES", "One file an output, or one for each in each iteration."),
    _switch("-N --do-not-print-output", "Print no outputs."),
    _count("-I --iterations", "How often to run, going round the sets of inputs.  [default: once a set]", least=1),
    _count("-P --thread-pool-size", "Run this many iterations at once."),
    _count("--number-of-threads", "Threads within one run.  [default: the usable cores]"),
    click.Option(["-r", "--threshold-time"], metavar="MS", type=click.FloatRange(0), help="Fail if a run is slower."),
    click.Option(["-x", "--subgraph-number"], default=0, expose_value=False, hidden=True, callback=_main_subgraph),
    _count("--tuning-level", "For GpuAcc: 1 rapid, 2 normal, 3 exhaustive.", most=3),
    click.Option(["--tuning-path"], metavar="FILE", help="Where GpuAcc's tuning is kept."),
    _switch("-p --print-intermediate-layers", "Print each layer's output as a line of JSON."),
    _switch("-F --print-intermediate-layers-to-file", "Write those to a new temporary folder."),
    _switch("-v --visualize-optimized-model", "Write the optimized graph beside the model, as a .dot file."),
    _switch("-e --event-based-profiling", "Print each layer's times, as Arm NN's JSON."),
    _switch("--output-network-details", "Print each layer's backend."),
    _list("-C --compare-output", "FILES", "Compare the last outputs with files like those of -w."),
    _list("-B --compare-output-with-backend", "BACKENDS", "Compare them with a run on other backends."),
    _switch("-A --compare-with-tflite", "Compare with LiteRT's reference kernels."),
    *(_meaningless(spelling, reason) for reason, spellings in _MEANINGLESS.items() for spelling in spellings.split()),
]
