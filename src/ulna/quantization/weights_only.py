"""Quantizing only the weights, which is what makes a transformer small and its decoding fast."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulna.errors import Error, UnsupportedError
from ulna.graph import Graph, Node, Value, constant
from ulna.graph.rewrite import apply, rewrite
from ulna.graph.types import is_float
from ulna.ops.blocks import BlockGather, Blocks, block_dense, quantize_blocks
from ulna.ops.elementwise import UNBOUNDED, Clamp
from ulna.ops.indexing import Gather
from ulna.ops.linear import Dense, Linear
from ulna.passes.fold_constants import fold_constants
from ulna.quantization.judge import Judge
from ulna.quantization.probe import Probe
from ulna.quantization.report import FloatLayer, Report
from ulna.quantization.samples import gather
from ulna.quantization.weights import to_nearest
from ulna.records import transform
from ulna.runtime.model import named_inputs

FEWEST_WEIGHTS = 4096
"""Fewer take no room to speak of, and are often those that matter most."""


def quantize_weights(
    graph: Graph, bits: int, block_size: int, given: Iterable[Any] | None, budget: float, folder: Path
) -> tuple[Graph, Report]:
    """Any samples are kept in `folder`."""
    judge, packer = Judge(graph), _Packer(bits, block_size)
    packed = packer.graph(judge.showing(graph, judge.values))
    if not packer.count:
        raise UnsupportedError(f"there is nothing to quantize: no layer has {FEWEST_WEIGHTS} or more float weights")
    accuracy = None
    if given is not None:
        probe = Probe(graph, judge.values)
        samples = gather(given, functools.partial(named_inputs, probe.model), folder)
        accuracy = judge.measure(probe, packed, [*samples.calibrating, *samples.held_back])
        if accuracy.worst > budget:
            raise Error(
                f"cannot meet the error budget of {budget:g} with weights of {bits} bits: the error is "
                f"{accuracy.worst:.3g}. Raise the budget, or take more bits or smaller blocks"
            )
    return judge.released(packed), Report(packer.count, packer.float_layers, accuracy)


def with_int8_tables(graph: Graph) -> Graph:
    """Only its embedding tables are quantized."""

    def packed(node: Node) -> Value | None:
        is_packed = is_lookup(node) and not _obstacle(node.operands[0])
        return _gathered_from_blocks(node, 8, 32) if is_packed else None

    return rewrite(graph, lambda node, _: packed(node))


def is_lookup(node: Node) -> bool:
    is_gather = isinstance(node.operator, Gather) and node.operator.axis == 0
    return is_gather and node.operands[0].rank == 2 and _are_floats(node.operands[0])


def _gathered_from_blocks(node: Node, bits: int, block_size: int) -> Value:
    assert isinstance(node.operator, Gather)
    table, indices = node.operands
    blocks = Blocks(int(table.shape[1]), block_size, bits)
    codes, scales = quantize_blocks(table.tensor.real(), blocks)
    gather = BlockGather(blocks, wraps_negative=node.operator.wraps_negative)
    return apply(gather, indices, codes, constant(scales.tensor.array.astype(table.dtype)))


def _are_floats(weights: Value) -> bool:
    return weights.data is not None and is_float(weights.dtype)


def _obstacle(weights: Value) -> str | None:
    if weights.tensor.array.size < FEWEST_WEIGHTS:
        return "it has too few weights to gain"
    is_plain = weights.dtype.itemsize <= 4 and np.isfinite(weights.tensor.array).all()
    return None if is_plain else "its weights are float64, or not finite"


class _Packer:
    """Dense layers and embedding tables go to blocks. A convolution gets int8 with a scale for each channel."""

    def __init__(self, bits: int, block_size: int) -> None:
        self.bits, self.block_size = bits, block_size
        self.count, self.float_layers = 0, list[FloatLayer]()

    def graph(self, graph: Graph) -> Graph:
        return rewrite(fold_constants(graph), lambda node, _: self._replacement(node))

    def _replacement(self, node: Node) -> Value | Sequence[Value] | None:
        match operator := node.operator:
            case _ if node.subgraphs:
                types = [value.type for value in node.outputs]
                return Node(transform(operator, Graph, self.graph), node.inputs, types).outputs
            case Linear() if (
                is_float(node.output.dtype) and _are_floats(node.operands[1]) and self._takes(node, node.operands[1])
            ):
                x, weights, *bias = node.operands
                if not isinstance(operator, Dense) or x.element != node.output.element:
                    return apply(operator, x, to_nearest(weights, np.int8), *bias)
                sums = block_dense(x, weights.tensor.real(), *bias, bits=self.bits, block_size=self.block_size)
                return sums if operator.bounds == UNBOUNDED else apply(Clamp(operator.bounds), sums)
            case Gather() if is_lookup(node) and self._takes(node, node.operands[0]):
                return _gathered_from_blocks(node, self.bits, self.block_size)
        return None

    def _takes(self, node: Node, weights: Value) -> bool:
        """Notes the answer for the report."""
        if obstacle := _obstacle(weights):
            self.float_layers.append(FloatLayer(str(node), obstacle))
        self.count += not obstacle
        return not obstacle
