"""The LSTM in LiteRT's integer arithmetic."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulna.graph import Element, Quantization, Tensor, TensorType, require
from ulna.ops.gate_tables import ONE, sigmoid_table, tanh_table
from ulna.ops.integer_math import inverse_square_root
from ulna.ops.recurrent import LSTM, SIGMOID, TANH, Operands, Step
from ulna.ops.rounding import fixed_point, multiply_twice_rounded, rescale, rounding_shift
from ulna.records import Array

GATE_FRACTION_BITS = 12
"""A gate's activation takes Q3.12."""
NORMALIZED_FRACTION_BITS = 10
_DTYPES = {
    "x": "int8",
    "weights": "int8",
    "recurrent_weights": "int8",
    "bias": "int32",
    "hidden": "int8",
    "cell": "int16",
    "peepholes": "int16",
    "gains": "int16",
    "projection": "int8",
    "projection_bias": "int32",
}


@dataclass(frozen=True, kw_only=True)
class FixedPointLSTM(LSTM):
    """An `LSTM` of int8 inputs, weights and hidden state, with int16 gates, peepholes, gains and cell.

    Biases are int32, on the scale of the sums that they join. The cell's scale is a power of two.
    Ratios of scales are rounded to float32, and the projection's clip bounds codes, not real values.
    """

    product: Quantization
    """Of the int8 product o * tanh(cell), which is projected or else is the hidden state."""
    gate_scales: tuple[float, ...] = ()
    """With gains: for each gate, the scale of its sums before they are normalized."""

    def infer(self, *types: TensorType | None) -> tuple[TensorType, ...]:
        outputs = super().infer(*types)
        given: Operands[Any] = Operands(*types)
        for name, dtype in _DTYPES.items():
            if type := getattr(given, name):
                require(type.dtype == dtype, f"the {name.replace('_', ' ')} must be {dtype}, not {type.dtype}")
                symmetric = name in ("x", "hidden") or not any(type.quantization.zero_points)
                by_row = type.quantization.axis in (None, type.rank - 1 if name == "peepholes" else 0)
                require(symmetric and by_row, f"cannot compute with {type.element}")
        activations = (self.gate_activation, self.activation, self.output_activation, self.gate_clip)
        require(activations == (SIGMOID, TANH, TANH, None), "integer gates have only sigmoid and tanh, unclipped")
        require(not given.lengths, "an integer LSTM takes no sequence lengths")
        require(0 <= self.cell_integer_bits(outputs[2].element) <= 6, "the cell's scale must be from 2**-15 to 2**-9")
        require(
            len(self.gate_scales) == (self.gate_count if given.gains else 0)
            and all(0 < scale < math.inf for scale in self.gate_scales),
            "each normalized gate needs a positive scale",
        )
        highest = 128 if given.projection else 127
        require(self.product.axis is None and -128 <= self.product.zero_point <= highest, "the product is not int8")
        return outputs

    @staticmethod
    def cell_integer_bits(cell: Element) -> int:
        exponent = math.log2(cell.scale)
        require(abs(exponent - round(exponent)) < 1e-3, f"the cell's scale {cell.scale} is not a power of two")
        return 15 + round(exponent)

    def gate_ratios(self, operand: Element, weights: Element, units: int, *, of_peepholes: bool = False) -> Array:
        """For each row of weights, the factor from its products with the operand to its gate's sums."""
        scales = self.gate_scales or (2.0**-GATE_FRACTION_BITS,) * self.gate_count
        present = [scale for gate, scale in zip(self.gates, scales, strict=True) if gate != "c" or not of_peepholes]
        step = 2.0 ** (self.cell_integer_bits(operand) - 15) if of_peepholes else operand.scale
        return weights.scales(2).ravel() * np.float32(step) / np.repeat(np.array(present, np.float32), units)

    @property
    def product_ratio(self) -> float:
        return float(np.float32(2.0**-30 / self.product.scale))

    def projection_ratios(self, projection: Element, hidden: Element) -> Array:
        return projection.scales(1) * np.float32(self.product.scale) / np.float32(hidden.scale)

    @staticmethod
    def clipped_codes(clip: float | None, state: Element) -> tuple[int, int]:
        """The range that a clip leaves to a state's codes. A clip of less than one step does nothing."""
        largest = np.iinfo(state.dtype).max
        bound = int(np.minimum(np.float32(clip or 0) / np.float32(state.scale), largest))
        return (-bound, bound) if bound else (-largest - 1, largest)

    @staticmethod
    def least_variance(gain_scale: float) -> int:
        """What stands in for a variance that rounds to zero."""
        return int(np.clip(10000 * np.float32(gain_scale), 1, 2**30))

    def enter(self, tensor: Tensor) -> Array:
        return tensor.centered()

    def leave(self, numbers: Array, element: Element) -> Array:
        return element.saturate(numbers + element.zero_point)

    def stepper(self, operands: Operands[Tensor]) -> Step:
        _, weights, recurrent, bias, state, _, memory, peepholes, gains, projection, projection_bias, _ = operands
        assert memory
        units, bits = memory.shape[1], self.cell_integer_bits(memory.element)
        offsets = bias.centered() if bias else np.zeros(len(weights.array), np.int64)
        forward_ratios = self.gate_ratios(operands.x.element, weights.element, units)
        backward_ratios = self.gate_ratios(state.element, recurrent.element, units)

        def gate(name: str, all_sums: Array, cell: Array) -> Array:
            if name not in self.gates:
                return ONE - gate("f" if name == "i" else "i", all_sums, cell)
            rows = self.block(name, units)
            sums = all_sums[:, rows]
            if peepholes and name != "c":
                own = self.block(name, units, of_peepholes=True)
                ratios = self.gate_ratios(memory.element, peepholes.element, units, of_peepholes=True)[own]
                sums = _saturate(sums + rescale(cell * peepholes.array[..., own], ratios))
            if gains:
                scales = np.broadcast_to(gains.element.scales(1), gains.shape)[rows]
                normalized = _normalize(sums, self.least_variance(scales[0]))
                scaled = (normalized * gains.array[rows] + offsets[rows]).astype(np.int32)
                multipliers, exponents = fixed_point(scales)
                whole = rounding_shift(scaled, NORMALIZED_FRACTION_BITS)
                sums = _saturate(multiply_twice_rounded(whole, multipliers, exponents + GATE_FRACTION_BITS))
            return _look_up(tanh_table(15 - GATE_FRACTION_BITS) if name == "c" else sigmoid_table(), sums)

        def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
            sums = _saturate(rescale(x @ weights.array.T + (0 if gains else offsets), forward_ratios))
            sums = _saturate(sums + rescale(hidden @ recurrent.array.T, backward_ratios))
            kept = rounding_shift(gate("f", sums, cell) * cell, 15)
            added = rounding_shift(gate("i", sums, cell) * gate("c", sums, cell), 15 + bits)
            cell = np.clip(kept + added, *self.clipped_codes(self.cell_clip, memory.element))
            steps = rescale(gate("o", sums, cell) * _look_up(tanh_table(bits), cell), self.product_ratio)
            codes = np.clip(steps + self.product.zero_point, -128, 127)
            if projection:
                sums = (codes - self.product.zero_point) @ projection.array.T
                sums += projection_bias.array if projection_bias else 0
                steps = rescale(sums, self.projection_ratios(projection.element, state.element))
                bounds = self.clipped_codes(self.projection_clip, state.element)
                codes = np.clip(steps + state.element.zero_point, *bounds)
            return codes - state.element.zero_point, cell

        return step


def _saturate(values: Array) -> Array:
    return np.clip(values, -ONE - 1, ONE)


def _look_up(table: Array, codes: Array) -> Array:
    return table[codes + 2**15].astype(np.int64)


def _normalize(sums: Array, least_variance: int) -> Array:
    """Each row less its mean, over its deviation, with 10 fraction bits."""
    units, total = sums.shape[1], sums.sum(1, keepdims=True)
    mean = np.sign(total) * ((np.abs(total) << NORMALIZED_FRACTION_BITS) // units)
    variance = ((sums * sums).sum(1, keepdims=True) * (2**20 // units) - mean * mean) >> 20
    factor = inverse_square_root(np.where(variance < 1, least_variance, variance))
    return multiply_twice_rounded((sums << NORMALIZED_FRACTION_BITS) - mean, *factor)
