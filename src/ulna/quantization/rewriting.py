"""Two graphs from one calibration: the quantized model, and a float imitation whose roundings can be switched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulna.graph import Attribution, Graph, Node, Quantization, State, Value, constant, placeholder
from ulna.graph.rewrite import apply, copy_nodes, rewrite
from ulna.graph.types import FLOAT32, Element
from ulna.ops.elementwise import UNBOUNDED, Arithmetic, Binary, Clamp, Convert
from ulna.ops.linear import Linear
from ulna.ops.logic import Select
from ulna.ops.movement import Reinterpret, Slice
from ulna.ops.unary import Function, Unary
from ulna.passes.integer_layers import integer_layers
from ulna.quantization.calibration import NO_GAIN, Calibration
from ulna.quantization.sites import Plan, Sites
from ulna.quantization.weights import to_nearest
from ulna.records import Array


class _Copy:
    """A graph, with each layer and each tensor replaced as a subclass says."""

    def __init__(self, sites: Sites, calibration: Calibration, more_inputs: Sequence[Value] = ()) -> None:
        self.sites, self.calibration, original = sites, calibration, sites.graph
        self.copies: dict[Value | None, Value] = {value: self.tensor(value, value) for value in original.arguments}
        """What the readers of each value get."""
        unrounded: dict[Value, Value] = {}
        for node in original.nodes:
            attribution = Attribution(*node.sources)
            if isinstance(node.operator, Linear) and node in sites.layers:
                self.copies[node.output] = self.layer(node, node.operator, self.copies[node.operands[0]])
                self.copies[node.output].name = node.output.name
            else:
                copy_nodes([node], self.copies)
            for value in node.outputs:
                unrounded[value] = self.copies[value]
                self.copies[value] = attribution.of(self.tensor(value, unrounded[value]))
        outputs = [unrounded.get(value, value) for value in original.outputs]
        states = [State(each.before, unrounded.get(each.after, each.after), each.initial) for each in original.states]
        self.graph = Graph([*original.inputs, *more_inputs], outputs, original.output_names, states)

    def layer(self, node: Node, operator: Linear, x: Value) -> Value:
        raise NotImplementedError

    def tensor(self, original: Value, value: Value) -> Value:
        raise NotImplementedError


class Quantized(_Copy):
    """As dequantize, compute and quantize, which `passes.integer_layers` turns into integer operators."""

    def __init__(self, sites: Sites, calibration: Calibration, plan: Plan) -> None:
        self.plan = plan
        super().__init__(sites, calibration)

    def layer(self, node: Node, operator: Linear, x: Value) -> Value:
        gains = self.calibration.gains.get(node.output, NO_GAIN) if node.output in self.plan.rounded else NO_GAIN
        _, weights, *bias = node.operands
        if node not in self.plan.layers:
            amplified = constant(weights.tensor.real() * _along_outputs(gains, weights.rank), name=weights.name)
            bias = [constant(value.tensor.real() * gains) for value in bias]
            return apply(replace(operator, dynamic_range=None), x, to_nearest(amplified, np.int16), *bias)
        rounded = self.calibration.weights[node]
        codes = constant(rounded.codes, Quantization(rounded.scales * gains, 0, 0), weights.name)
        layer = replace(operator, bounds=UNBOUNDED, dynamic_range=None)
        sums = apply(layer, x, _dequantized(codes), constant(rounded.bias * gains))
        return sums if operator.bounds == UNBOUNDED else apply(Clamp(operator.bounds), sums)

    def tensor(self, original: Value, value: Value) -> Value:
        if original not in self.plan.rounded:
            return value
        codes = apply(Convert(self.calibration.elements[original], ties_to_even=True), value)
        if original.producer and original not in self.sites.graph.results:
            codes.name, value.name = value.name, ""
        return _dequantized(codes)


class Imitation(_Copy):
    """Its last input has a switch for each of `sites.tensors`, which rounds that and the weights that it meets."""

    def __init__(self, sites: Sites, calibration: Calibration) -> None:
        switches = placeholder(Element(np.dtype(bool)).of_shape([len(sites.tensors)]), "ulna.quantize switches")
        self._switches = {value: apply(Slice((at,), (1,), (1,)), switches) for at, value in enumerate(sites.tensors)}
        super().__init__(sites, calibration, [switches])

    def layer(self, node: Node, operator: Linear, x: Value) -> Value:
        exact = apply(operator, x, *node.inputs[1:])
        if not (rounded := self.calibration.weights.get(node)):
            return exact
        outputs, *window, depth = rounded.codes.shape
        gains = self.calibration.gains.get(node.operands[0], NO_GAIN)
        gains = np.broadcast_to(gains, int(x.shape[-1])).reshape(-1, *[1] * len(window), depth)
        weights = rounded.codes * _along_outputs(rounded.scales, x.rank if window else 2)
        weights = (weights * gains.repeat(outputs // len(gains), 0)).astype(np.float32)
        inexact = apply(replace(operator, dynamic_range=None), x, constant(weights), constant(rounded.bias))
        return apply(Select(), self._switches[self.sites.origin(node.operands[0])], inexact, exact)

    def tensor(self, original: Value, value: Value) -> Value:
        if original not in self._switches or not value.rank:
            return value
        element = self.calibration.elements[original]
        step = np.float32(element.scale) / self.calibration.gains.get(original, NO_GAIN)
        steps = apply(Unary(Function.ROUND), apply(Binary(Arithmetic.MULTIPLY), value, constant(1 / step)))
        steps = apply(Clamp((-128.0 - element.zero_point, 127.0 - element.zero_point)), steps)
        rounded = apply(Binary(Arithmetic.MULTIPLY), steps, constant(step))
        return apply(Select(), self._switches[original], rounded, value)


def on_integers(graph: Graph) -> Graph:
    """A `Quantized` graph as it is stored and run."""
    return rewrite(integer_layers(graph), lambda node, _: _without_division(node))


def _without_division(node: Node) -> Value | None:
    """`Convert` must divide by its scale, which takes a small core as long as the rest of a layer's epilogue."""
    if not (isinstance(node.operator, Convert) and node.operator.ties_to_even and node.output.quantization):
        return None
    (x,), element = node.operands, node.output.element
    if x.element != FLOAT32 or node.output.quantization.axis is not None:
        return None
    steps = apply(Binary(Arithmetic.MULTIPLY), x, constant(np.float32(1 / element.scale)))
    codes = apply(Convert(Element(element.dtype, Quantization(1, element.zero_point)), ties_to_even=True), steps)
    return apply(Reinterpret(element.quantization), codes)


def _dequantized(codes: Value) -> Value:
    return Node(Convert(FLOAT32), [codes]).output  # `apply` would fold that of weights.


def _along_outputs(factors: Array, rank: int) -> Array:
    return factors.reshape(-1, *[1] * (rank - 1))
