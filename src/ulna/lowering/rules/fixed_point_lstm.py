"""The integer LSTM. Its sigmoid and tanh are tables of every int16 code."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ulna.graph import Node, Value
from ulna.lowering import quantized
from ulna.lowering.context import Context, lowers
from ulna.lowering.expression import Expression, call, load, select
from ulna.lowering.functions import clamp
from ulna.lowering.integer_math import inverse_square_root
from ulna.lowering.rules.recurrent import (
    Store,
    along_row,
    columns,
    constant_operands,
    input_and_forget_gates,
    multiply,
    run_steps,
)
from ulna.lowering.views import View
from ulna.ops.fixed_point_lstm import GATE_FRACTION_BITS, NORMALIZED_FRACTION_BITS, FixedPointLSTM
from ulna.ops.gate_tables import ONE, sigmoid_table, tanh_table
from ulna.ops.rounding import fixed_point
from ulna.records import Array


@lowers(FixedPointLSTM)
def lower_fixed_point_lstm(context: Context, node: Node, operator: FixedPointLSTM) -> list[View]:
    given = constant_operands(node)
    assert given.cell
    shape, units = given.cell.shape, int(given.cell.shape[1])
    hidden_element, cell_element = given.hidden.element, given.cell.element
    bits = operator.cell_integer_bits(cell_element)

    def scaled_product(rows: View, zero_point: int, weights: Value, bias: Value | None, ratios: Array) -> View:
        matrix, offsets = weights.tensor.array.astype(np.int16), bias.data if bias else None
        return multiply(context, rows, matrix, offsets, zero_point, lambda x, at: quantized.rescale(x, ratios, at))

    def gate_product(rows: View, operand: Value, weights: Value, bias: Value | None) -> View:
        ratios = operator.gate_ratios(operand.element, weights.element, units)
        return scaled_product(rows, operand.element.zero_point, weights, bias, ratios)

    def parameter(value: Value, block: slice) -> Expression:
        return quantized.constant(value.tensor.array[..., block], np.int32, shape)

    def look_up(table: Array, codes: Expression) -> Expression:
        return quantized.look_up(table, codes + 2**15, shape).cast(np.int32)

    def step(forward: View, states: Sequence[View], store: Store) -> None:
        backward = gate_product(states[0], given.hidden, given.recurrent_weights, None)

        def gate(name: str, cell: Expression) -> Expression:
            block = operator.block(name, units)
            sums = _saturate(_saturate(columns(forward, block)) + columns(backward, block))
            if given.peepholes and name != "c":
                own = operator.block(name, units, of_peepholes=True)
                ratios = operator.gate_ratios(cell_element, given.peepholes.element, units, of_peepholes=True)[own]
                sums = _saturate(sums + quantized.rescale(cell * parameter(given.peepholes, own), ratios, shape))
            if given.gains:
                scales = np.broadcast_to(given.gains.element.scales(1), given.gains.type.static_shape)[block]
                normalized = _normalize(context, context.map(shape, sums), operator.least_variance(scales[0]))
                scaled = normalized * parameter(given.gains, block)
                scaled = scaled + parameter(given.bias, block) if given.bias else scaled
                # Halving first keeps the whole int32 range clear of overflow.
                magnitude = ((abs(scaled) >> (NORMALIZED_FRACTION_BITS - 1)) + 1) >> 1
                multipliers, exponents = fixed_point(scales)
                whole = select(scaled < 0, -magnitude, magnitude)
                sums = _saturate(
                    quantized.multiply_twice_rounded(whole, multipliers, exponents + GATE_FRACTION_BITS, shape)
                )
            return look_up(tanh_table(15 - GATE_FRACTION_BITS) if name == "c" else sigmoid_table(), sums)

        cell = load(states[1]).cast(np.int32)
        admit, forget = input_and_forget_gates(operator, lambda name: gate(name, cell), ONE)
        total = call("rounding_shift", forget * cell, 15) + call("rounding_shift", admit * gate("c", cell), 15 + bits)
        clipped = clamp(total, *operator.clipped_codes(operator.cell_clip, cell_element))
        following = load(store(1, clipped.cast(np.int16))).cast(np.int32)
        product = gate("o", following) * look_up(tanh_table(bits), following)
        zero_point = operator.product.zero_point
        codes = clamp(quantized.rescale(product, operator.product_ratio, shape) + zero_point, -128, 127)
        if given.projection:
            ratios = operator.projection_ratios(given.projection.element, hidden_element)
            rows = context.map(shape, codes.cast(np.int8))
            steps = load(scaled_product(rows, zero_point, given.projection, given.projection_bias, ratios))
            bounds = operator.clipped_codes(operator.projection_clip, hidden_element)
            codes = clamp(steps + hidden_element.zero_point, *bounds)
        store(0, codes.cast(np.int8))

    inputs = gate_product(context.view(given.x), given.x, given.weights, None if given.gains else given.bias)
    return run_steps(context, operator, inputs, [context.view(state) for state in given.states], None, step)


def _saturate(values: Expression) -> Expression:
    return clamp(values, -ONE - 1, ONE)


def _normalize(context: Context, sums: View, least_variance: int) -> Expression:
    batch, units, codes = sums.shape[:1], int(sums.shape[1]), load(sums)
    mean = context.reduce(
        batch, (units,), codes.cast(np.int64), "add", lambda total: (total << NORMALIZED_FRACTION_BITS) / units
    )

    def variance(squares: Expression) -> Expression:
        estimate = ((squares * (2**20 // units) - load(mean) * load(mean)) >> 20).cast(np.int32)
        return select(estimate < 1, least_variance, estimate)

    variances = context.reduce(batch, (units,), (codes * codes).cast(np.int64), "add", variance)
    multiplier, exponent = (
        along_row(context.map(batch, part), sums.shape) for part in inverse_square_root(load(variances))
    )
    distance = (codes << NORMALIZED_FRACTION_BITS) - along_row(mean, sums.shape).cast(np.int32)
    return call("rounding_shift", call("high_product", distance, multiplier), -exponent)
