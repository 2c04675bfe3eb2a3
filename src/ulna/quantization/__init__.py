"""`ulna.quantize`: from a float model to one that computes in int8, or that stores its weights in 8 or 4 bits."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

from ulna.compiler.sources import described_graph
from ulna.errors import Error, InputError
from ulna.graph import Graph
from ulna.options import checked_shapes
from ulna.quantization.preparing import prepared
from ulna.quantization.probe import Progress
from ulna.quantization.report import Report
from ulna.quantization.static import quantize_statically
from ulna.quantization.weights_only import quantize_weights

DEFAULT_BUDGET = 0.1
WEIGHT_BITS = {"int8": 8, "int4": 4}


def quantize(
    source: str | os.PathLike[str] | bytes | Graph,
    samples: Iterable[Any] | None = None,
    *,
    budget: float = DEFAULT_BUDGET,
    weights: Literal["int8", "int4"] | None = None,
    block_size: int = 32,
    shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
    report: Callable[[Report], object] | None = None,
    progress: Progress = lambda items, heading: items,
) -> Graph:
    """Quantize a float model. The result has the same inputs and outputs, and is for `load`, `save` or `export`.

    Args:
        source: What `load` takes: a path, the bytes of a file, or a graph.
        samples: Each is what `Model.run` takes. They are gone through once. A quarter are held back to measure with.
        budget: The most error in any output, as a share of its norm. Layers stay in float as far as that requires,
            and if none can be quantized within it, `Error` is raised.
        weights: Quantize only the weights, to this type. That needs no samples; any that are given check the budget.
        block_size: With `weights`, how many of them share a scale.
        shapes: Shapes for inputs, by name, to fix in the result.
        signature: Which of the source's signatures to quantize.
        report: Is called with the errors that were measured, and the layers that were left in float.
        progress: Is called with the items of each long loop and a heading, and gives the items back, as `tqdm` does.
    """
    if not (isinstance(budget, float | Real) and 0 < budget < float("inf")):
        raise Error(f"budget must be a positive number, such as {DEFAULT_BUDGET}, not {budget!r}")
    if weights not in (None, *WEIGHT_BITS):
        raise Error(f'weights must be "int8" or "int4", not {weights!r}')
    if not (isinstance(block_size, int | Integral) and 0 < block_size <= 4096 and block_size % 8 == 0):
        raise Error(f"block_size must be a multiple of 8, up to 4096, not {block_size!r}")
    graph = described_graph(source, checked_shapes(shapes or {}), signature)
    with tempfile.TemporaryDirectory(prefix="ulna-samples-") as folder:
        if weights:
            form = WEIGHT_BITS[weights], int(block_size)
            result, outcome = quantize_weights(graph, *form, samples, budget, Path(folder))
        elif samples is None:
            raise InputError("quantizing activations needs samples: give some, or quantize only the weights")
        else:
            result, outcome = quantize_statically(prepared(graph), samples, budget, Path(folder), progress)
    if report:
        report(outcome)
    return replace(result, metadata=graph.metadata)
