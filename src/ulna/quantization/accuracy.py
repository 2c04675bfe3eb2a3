"""What of a model's results to compare, and how far they lie from the float model's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ulna.graph import Graph, Node, Value
from ulna.graph.types import is_float
from ulna.ops.detection import DetectionPostProcess
from ulna.ops.elementwise import Convert
from ulna.ops.linear import SumOfProducts
from ulna.ops.movement import Concatenate, Reshape, Transpose
from ulna.records import Array

_HOPELESS = 1e12
"""Stands for an error that is not finite, so that errors can still be added and ranked."""


def measured_parts(graph: Graph) -> dict[str, list[Value]]:
    """For each output, the tensors whose errors stand for it.

    Those that are joined into an output count one by one, or large boxes would hide small scores. The result of a
    choice, such as suppression, jumps at the smallest change, so what it was chosen from counts in its place.
    """
    learned: set[Value] = set()
    chosen: set[Value] = set()
    for node in graph.nodes:
        if isinstance(node.operator, SumOfProducts) or node.subgraphs or not learned.isdisjoint(node.operands):
            learned.update(node.outputs)
            follows_choice = not chosen.isdisjoint(node.operands) and not isinstance(node.operator, SumOfProducts)
            if follows_choice or _chooses(node):
                chosen.update(node.outputs)

    def parts(output: Value) -> list[Value]:
        found, seen, pending = [], set(), [output]
        while pending:
            if (value := pending.pop()) in seen or value not in learned or not value.producer:
                continue
            seen.add(value)
            if value in chosen or isinstance(_unmoved(value).operator, Concatenate):
                pending += reversed(value.producer.operands)
            else:
                found.append(value)
        return found or [output]

    return {name: parts(value) for name, value in zip(graph.output_names, graph.outputs, strict=True)}


def _chooses(node: Node) -> bool:
    is_real = all(is_float(value.dtype) or value.quantization for value in node.outputs)
    return not node.subgraphs and (not is_real or isinstance(node.operator, DetectionPostProcess))


def _unmoved(value: Value) -> Value:
    while value.producer and isinstance(value.operator, Reshape | Transpose | Convert):
        value = value.producer.operands[0]
    return value


def squared_errors(
    parts: Sequence[Value], pairs: Iterable[tuple[Mapping[Value, Array], Mapping[Value, Array]]]
) -> Array:
    """For each part, over pairs of a result and the exact one: the square of their relative distance."""
    distances, norms = np.zeros((2, len(parts)))
    for results, exact in pairs:
        for index, part in enumerate(parts):
            got, wanted = (part.element.decode(arrays[part]).astype(np.float64) for arrays in (results, exact))
            counts = np.isfinite(wanted)  # A mask's infinities are no error.
            norm = np.square(wanted, where=counts, out=np.zeros_like(wanted)).sum()
            norms[index] += norm
            if got.shape == wanted.shape:
                distances[index] += np.square(np.subtract(got, wanted, where=counts, out=np.zeros_like(got))).sum()
            else:
                distances[index] += norm
    with np.errstate(all="ignore"):
        return np.where(distances == 0, 0, np.nan_to_num(distances / norms, nan=_HOPELESS, posinf=_HOPELESS))


def class_scores(graph: Graph) -> Value | None:
    """The output of a classifier: its only one, with one vector of scores for each item of a batch."""
    if len(graph.outputs) != 1 or not is_float((output := graph.outputs[0]).dtype):
        return None
    extents = [extent for extent in output.shape[1:] or output.shape if extent != 1]
    return output if len(extents) == 1 and isinstance(extents[0], int) else None


def best_classes(scores: Value, array: Array) -> Array:
    return array.reshape(-1, int(math.prod(scores.shape[1:] or scores.shape))).argmax(1)
