"""Quantizing weights and activations: calibrate, measure, and keep in float what the budget requires."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ulna.errors import Error, UnsupportedError
from ulna.graph import Graph, Node, Value
from ulna.graph.types import is_float
from ulna.ops.elementwise import Binary
from ulna.ops.linear import SumOfProducts
from ulna.quantization.calibration import calibrate
from ulna.quantization.judge import Judge
from ulna.quantization.probe import Probe, Progress
from ulna.quantization.report import Accuracy, FloatLayer, Report
from ulna.quantization.rewriting import Quantized, on_integers
from ulna.quantization.samples import gather
from ulna.quantization.search import Search
from ulna.quantization.sites import Plan, Sites, products_per_input
from ulna.quantization.weights_only import FEWEST_WEIGHTS, is_lookup, with_int8_tables
from ulna.runtime.model import named_inputs

_MARGIN = 0.85
"""The search aims at this share of the budget, since other samples will give another error."""
_LEAST_SHARE = 0.1
"""A model with less of its arithmetic in int8 is not a quantized one."""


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
        twins = [quantized.copies.get(value, value) for value in judge.values]
        result = with_int8_tables(on_integers(judge.showing(quantized.graph, twins)))
        return judge.released(result), judge.measure(probe, result, samples.held_back)

    def share(plan: Plan) -> float:
        """Of the arithmetic that could be in int8."""
        work = {node: products_per_input(node) * calibration.sizes[node.operands[0]] for node in sites.full.layers}
        return math.fsum(work[node] for node in plan.layers) / (math.fsum(work.values()) or 1)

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
            if share(safer := sites.plan(set(search.order[:count]))) < _LEAST_SHARE:
                break
            plan, limit = safer, budget
            result, accuracy = attempt(plan)
            least = min(least, accuracy.worst)
        if accuracy.worst > budget:
            raise Error(
                f"cannot meet the error budget of {budget:g} with {_LEAST_SHARE:.0%} of the arithmetic in int8: "
                f"the least error that was measured is {least:.3g}. Give more samples, like those that the model "
                "will meet, or raise the budget, or quantize only the weights"
            )
    floats = _float_layers(sites, plan, harms)
    report = Report(len(plan.layers), floats, accuracy, len(samples.calibrating), samples.outliers)
    return result, report


def _float_layers(sites: Sites, plan: Plan, harms: Mapping[Value, float]) -> Sequence[FloatLayer]:
    def reason(node: Node) -> str:
        if node in sites.full.layers:
            return f"int8 here alone gives an error of {harms[sites.origin(node.operands[0])]:.2g}"
        if node in sites.layers:
            return "it does too little arithmetic to gain"
        if node.subgraphs:
            return "control flow is left as it is"
        return "it has no constant weights" if isinstance(node.operator, SumOfProducts) else "it has no int8 form"

    def is_layer(node: Node) -> bool:
        if isinstance(node.operator, SumOfProducts):
            return is_float(node.operands[0].dtype)
        sizes = [value.data.size for value in node.operands if value.data is not None and is_float(value.dtype)]
        has_weights = max(sizes, default=0) >= FEWEST_WEIGHTS and not isinstance(node.operator, Binary)
        return bool(node.subgraphs) or (has_weights and not is_lookup(node))

    nodes = filter(is_layer, sites.graph.nodes)
    return [FloatLayer(str(node), reason(node)) for node in nodes if node not in plan.layers]
