"""Estimate the speed of the inner loops on Arm cores with llvm-mca, and print a Markdown table."""

import re
import subprocess
from dataclasses import dataclass

import click
import numpy as np

from ulna.backends.cpu import ir, llvm, targets
from ulna.backends.cpu.compiler import Compilation
from ulna.graph import Element, Graph, Quantization
from ulna.graph.nodes import constant, placeholder
from ulna.graph.rewrite import apply
from ulna.ops.cast import Cast
from ulna.ops.linear import Convolution, MatMul
from ulna.ops.windows import Window
from ulna.runtime.artifact import ConstantPool

ITERATIONS = 200
PRODUCTS = {"fmla.4s": 4, "fmla.8h": 8, "smlal.4s": 4, "smlal2.4s": 4, "sdot.4s": 16, "smmla.4s": 32}
PRODUCTS |= {f"{name}.8h": 8 for name in ("smull", "smull2", "smlal", "smlal2")}
"""The multiply-adds in one instruction."""


@dataclass(frozen=True)
class Core:
    model: str
    """The core whose pipeline llvm-mca is asked for."""
    peaks: dict
    """The multiply-adds that the core can start in a cycle, with the best instruction for each type."""


CORES = {
    # Sixteen products of bytes take `smull`, `smlal` and `sadalp`. The A53 has one pipe for them, and the A72 two.
    "cortex-a53": Core("cortex-a53", {"float32": 4, "int8": 16 / 3}),
    # The A55's model starts twice as many `fmla` as the core can, so it says nothing about floats.
    "cortex-a55": Core("cortex-a55", {"int8": 16}),
    "cortex-a72": Core("cortex-a57", {"float32": 4, "int8": 8}),
    # Asked for a Cortex-A76, llvm-mca answers for an A57. The Neoverse N1 is the A76's server version.
    "cortex-a76": Core("neoverse-n1", {"float32": 8, "float16": 16, "int8": 32}),
    "neoverse-v1": Core("neoverse-v1", {"float32": 16, "float16": 32, "int8": 128}),
}


def convolution(dtype, width, channels, size=1, *, depthwise=False):
    """A layer on a square image, followed by ReLU6. In float16 it stores that type, as it would for a next layer."""
    random, quantized = np.random.default_rng(0), dtype.endswith("int8")
    element = Element(np.dtype(dtype), Quantization(0.05, 3)) if quantized else Element(np.dtype(np.float32))
    x = placeholder(element.of_shape((1, width, width, channels)))
    weights = random.integers(-127, 128, (channels, size, size, 1 if depthwise else channels)).astype(element.dtype)
    scales = Quantization(0.001, 100 if dtype == "uint8" else 0) if quantized else None
    bias = np.ones(channels, np.int32 if quantized else np.float32)
    layer = Convolution(Window.valid((size, size)), channels if depthwise else 1, result=element, bounds=(0.0, 6.0))
    y = apply(layer, x, constant(weights, scales), constant(bias))
    return Graph([x], [apply(Cast(Element(np.dtype(dtype))), y) if dtype == "float16" else y])


def matrix_product(size):
    operands = [placeholder(Element(np.dtype(np.float32)).of_shape((size, size))) for _ in range(2)]
    return Graph(operands, [apply(MatMul(), *operands)])


def layers(dtype):
    """The widths give tiles of each usual height."""
    yield "1x1, 24x24x256", convolution(dtype, 24, 256)
    yield "1x1, 14x14x256", convolution(dtype, 14, 256)
    yield "3x3, 22x22x64", convolution(dtype, 22, 64, 3)
    if dtype == "float32":
        yield "matrix product, 192", matrix_product(192)
    yield "depthwise 3x3, 58x58x128", convolution(dtype, 58, 128, 3, depthwise=True)


def products(instructions):
    found = (re.match(r"(\w+)\s+v\d+(\.\w+)", instruction) for instruction in instructions)
    return sum(PRODUCTS.get("".join(match.groups()), 0) for match in found if match)


def inner_loops(graph, target, float16=False):
    """The instructions of each loop that has multiply-adds and no loop inside it."""
    compilation = Compilation(graph, targets.named(target), ConstantPool(), float16=float16)
    text = llvm.assembly(ir.module(compilation.kernels), *compilation.target.machine)
    text = re.sub(r"^\.Lannotation.*\n", "", text, flags=re.MULTILINE)  # These labels only keep instructions in order.
    loops = re.finditer(r"^(\.LBB\w+):.*\n((?:\t.*\n)*?\t(?:b\.\w+|cbn?z)\s.*\1)$", text, re.MULTILINE)
    return list(filter(products, (re.findall(r"^\t(\w.*)", loop[2], re.MULTILINE) for loop in loops)))


def spills(instructions):
    """Those that move a register to or from the stack."""
    return [instruction for instruction in instructions if "[sp" in instruction]


def cycles(instructions, core, program):
    """For one iteration, with every load a hit in the first-level cache."""
    command = [program, "-mtriple=aarch64", f"-mcpu={core.model}", f"-iterations={ITERATIONS}", "-all-views=false"]
    report = subprocess.run(
        [*command, "-summary-view"], input="\n".join(instructions), stdout=subprocess.PIPE, text=True, check=True
    )
    return int(re.search(r"Total Cycles:\s+(\d+)", report.stdout)[1]) / ITERATIONS


@click.command(help=__doc__)
@click.option("--llvm-mca", "program", default="llvm-mca-19", show_default=True, help="The program to run.")
@click.option("--core", "names", type=click.Choice(list(CORES)), multiple=True, help="Only this core. Repeatable.")
def main(program, names):
    click.echo("| Core | Type | Layer | Multiply-adds a cycle | Peak | Share | Spills |\n|---|---|---|--:|--:|--:|--:|")
    for name in names or CORES:
        for dtype, peak in CORES[name].peaks.items():
            for layer, graph in layers(dtype):
                loop = max(inner_loops(graph, name, dtype == "float16"), key=products)
                rate = products(loop) / cycles(loop, CORES[name], program)
                cells = name, dtype, layer, f"{rate:.1f}", f"{peak:.3g}", f"{rate / peak:.0%}", len(spills(loop))
                click.echo(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
