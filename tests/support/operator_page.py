"""Write docs/operators.md from the importers' tables and the backends' answers.

cd tests && uv run -m support.operator_page
"""

import contextlib
import textwrap
from collections import defaultdict

import numpy as np

from support import ROOT
from support.cases import all_cases
from ulna import Error, Quantization, backends
from ulna.backends import choosing
from ulna.compiler.sources import import_graph
from ulna.formats.armnn.layers import MAPPINGS as ARMNN_LAYERS
from ulna.formats.onnx.rows import ROWS as ONNX_ROWS
from ulna.formats.tflite.rows import ROWS as TFLITE_ROWS
from ulna.graph import Element, Node, Operator, Value
from ulna.lowering.context import RULES
from ulna.ops.control import ControlFlow, Opaque
from ulna.ops.extents import Measure
from ulna.records import Record, transform

PAGE = ROOT / "docs/operators.md"
TYPES = {
    "f32": Element("float32"),
    "f16": Element("float16"),
    "bf16": Element("bfloat16"),
    "u8": Element("uint8", Quantization(1 / 64, 128)),
    "i8": Element("int8", Quantization(1 / 64)),
    "i16": Element("int16", Quantization(1 / 4096)),
    "i32": Element("int32"),
    "i64": Element("int64"),
    "bool": Element("bool"),
}
HEAD = """\
# Operators

This page is generated: `cd tests && uv run -m support.operator_page`.

Importers turn each layer of a file into one or more of Ulna's operators. The table shows which backend takes sample
nodes of each, by the type of its data: `cpu` has native kernels for all of them, `some` for some, and `ref` leaves them
to `reference`, which runs everything. A blank means that no sample has that type. `model.placement` has the answer for
a given model. u8, i8 and i16 are usually quantized.
"""


def nodes_of(graph):
    for node in graph.nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from nodes_of(subgraph)


def retyped(node, element):
    """The same node with `element` in place of float32, if the operator allows that."""

    def swap(old):
        return element if old.dtype == np.float32 else old

    def twin(value):
        if value.dtype != np.float32:
            return value
        return Value(element.of_shape(value.shape), data=None if value.data is None else element.encode(value.data))

    with contextlib.suppress(Error):
        yield Node(transform(node.operator, Element, swap), [value and twin(value) for value in node.inputs])


def data_type(node):
    """A condition or a mask comes first in some operators, and is not their data."""
    return next((value.dtype for value in node.operands if value.dtype != bool), np.dtype(bool))


def survey():
    """For each operator: whether `cpu` takes its samples, by type; and what each TFLite operator becomes."""
    cpu = choosing.create("cpu", backends.Options())
    answers, origins, retyped_already = defaultdict(lambda: defaultdict(set)), defaultdict(set), set()
    for case in all_cases():
        for node in nodes_of(import_graph(memoryview(case.model()), None, {}, None)):
            if node.subgraphs or isinstance(node.operator, Opaque | Measure):
                continue
            name, layers = node.operator.name, frozenset(source.operator for source in node.sources)
            for layer in layers:
                origins[layer].add(name)
            samples = [node]
            if data_type(node) == np.float32 and (name, layers) not in retyped_already:
                retyped_already.add((name, layers))
                samples += [twin for element in list(TYPES.values())[1:] for twin in retyped(node, element)]
            for sample in samples:
                answers[name][data_type(sample)].add(bool(cpu.supports(sample)))
    return answers, origins


def listing(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)) + ".", 120)


def markdown(table):
    heading, *rows = table
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, ["---"] * len(heading), *rows])


def page():
    answers, origins = survey()
    words = {(): "", (True,): "cpu", (False,): "ref", (False, True): "some"}
    table = [["Operator", *TYPES]]
    for name in sorted(answers):
        cells = [words[tuple(sorted(answers[name][element.dtype]))] for element in TYPES.values()]
        table.append([name, *cells])
    unsampled = {
        kind.__name__: kind in RULES
        for kind in Record.classes.values()
        if issubclass(kind, Operator) and kind.__module__.startswith("ulna.") and kind.__name__ not in answers
        if not kind.__subclasses__() and not issubclass(kind, ControlFlow | Opaque)
    }
    parts = [HEAD.strip(), markdown(table)]
    for native, heading in [(True, "with kernels on `cpu`"), (False, "on `reference` alone")]:
        if names := [name for name in unsampled if unsampled[name] == native]:
            parts.append(f"Operators without a sample, {heading}:\n{listing(names)}")
    parts.append("Branches and loops are native if all their layers are, and those are placed like any others.")
    becomes = [[f"`{name}`", ", ".join(sorted(origins[name]))] for name in sorted(TFLITE_ROWS)]
    parts += [
        "## TFLite",
        f"{len(TFLITE_ROWS)} operators. A blank means that no sample of it leaves anything to compute.",
        markdown([["Operator", "Its samples become"], *becomes]),
    ]
    for format, names, remark in [
        ("ONNX", ONNX_ROWS, "operators, besides those that the standard defines as functions of these"),
        ("Arm NN", ARMNN_LAYERS, "layer types"),
    ]:
        parts += [f"## {format}", f"{len(names)} {remark}:\n{listing(names)}"]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
