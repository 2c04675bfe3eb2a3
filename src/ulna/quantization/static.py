"""Quantizing weights and activations: calibrate, measure, and keep in float what the budget requires."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ulna.errors import Error, UnsupportedError
from ulna.graph import Graph, Node, Value
from ulna.ops.linear import SumOfProducts
from ulna.passes.integer_layers import integer_layers
from ulna.quantization.calibration import calibrate
from ulna.quantization.judge import Judge
from ulna.quantization.probe import Probe, Progress
from ulna.quantization.report import Accuracy, FloatLayer, Report
from ulna.quantization.rewriting import Quantized
from ulna.quantization.samples import gather
from ulna.quantization.search import Search
from ulna.quantization.sites import Plan, Sites
from ulna.runtime.model import named_inputs

_MARGIN = 0.85
"""The search aims at this share of the budget, since other samples will give another error."""


def quantize_statically(
    graph: Graph, given: Iterable[Any], budget: float, folder: Path, progress: Progress
) -> tuple[Graph, Report]:
    """The samples are kept in `folder`."""
    sites, judge = Sites(graph), Judge(graph)
    if not sites.full.layers:
        raise UnsupportedError(
            "there is nothing to quantize: the model has no convolution or dense layer that computes in floats "
            "with constant weights, outside control flow, and is large enough to gain"
        )
    probe = Probe(graph, [*sites.observed(), *judge.values])
    samples = gather(given, functools.partial(named_inputs, probe.model), folder)
    calibration = calibrate(sites, probe, samples.calibrating, progress)

    def attempt(plan: Plan) -> tuple[Graph, Accuracy]:
        quantized = Quantized(sites, calibration, plan)
        return quantized.graph, judge.measure(probe, quantized.graph, quantized.copies, samples.held_back)

    plan, harms = sites.full, dict[Value, float]()
    result, accuracy = attempt(plan)
    if accuracy.worst > _MARGIN * budget:
        search = Search(sites, calibration, judge.parts, samples.calibrating, progress)
        harms = {value: math.sqrt(squares.max()) for value, squares in search.harms.items()}
        count, limit, least = 0, _MARGIN * budget, accuracy.worst
        while accuracy.worst > limit:
            # The imitation, on other samples, errs more or less than the model: aim at the same share of its error.
            aim = search.error_with(count) * _MARGIN * budget / accuracy.worst
            count = search.fewest_for(min(aim, _MARGIN * budget), at_least=count + 1)
            if not (safer := sites.plan(set(search.order[:count]))).layers:
                break
            plan, limit = safer, budget
            result, accuracy = attempt(plan)
            least = min(least, accuracy.worst)
        if accuracy.worst > budget:
            raise Error(
                f"cannot meet the error budget of {budget:g} with any layer in int8: the least error that was "
                f"measured is {least:.3g}. Raise the budget, or quantize only the weights"
            )
    floats = _float_layers(sites, plan, harms)
    report = Report(len(plan.layers), floats, accuracy, len(samples.calibrating), samples.outliers)
    return integer_layers(result), report


def _float_layers(sites: Sites, plan: Plan, harms: Mapping[Value, float]) -> Sequence[FloatLayer]:
    def reason(node: Node) -> str:
        if node in sites.full.layers:
            return f"int8 here alone gives an error of {harms[sites.origin(node.operands[0])]:.2g}"
        if node in sites.layers:
            return "it does too little arithmetic to gain"
        return "control flow is left as it is" if node.subgraphs else "it has no constant float32 weights"

    nodes = (node for node in sites.graph.nodes if isinstance(node.operator, SumOfProducts) or node.subgraphs)
    return [FloatLayer(str(node), reason(node)) for node in nodes if node not in plan.layers]
