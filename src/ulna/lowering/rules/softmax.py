"""Softmax: a maximum, the exponentials, their sum, and a scaling."""

from __future__ import annotations

import numpy as np

from ulna.graph import Element, Node
from ulna.lowering import quantized
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, load, maximum, minimum, select
from ulna.lowering.functions import exp
from ulna.lowering.rules.reduction import with_axes_last
from ulna.lowering.views import View
from ulna.ops.softmax import SUM_INTEGER_BITS, Softmax


@lowers(Softmax)
def lower_softmax(context: Context, node: Node, operator: Softmax) -> View:
    (x,), element = node.operands, node.output.element
    decline_unless(x.dtype != np.float64, "softmax has no float64 kernel")
    rows, _, _ = with_axes_last(context.view(x), [operator.axis])
    routine = _in_fixed_point if operator.is_fixed_point(x.element) else _in_floats
    output = View.allocate(element.dtype, x.shape)
    context.write(with_axes_last(output, [operator.axis])[0], routine(context, rows, operator, x.element, element))
    return output


def _along_row(per_row: View, rows: View) -> Expression:
    return load(per_row.expand(per_row.rank, rows.shape[-1]))


def _in_floats(context: Context, rows: View, operator: Softmax, given: Element, wanted: Element) -> Expression:
    kept, extents = rows.shape[:-1], rows.shape[-1:]
    logits = quantized.decode(load(rows), given, rows.shape)
    logits = logits if operator.beta == 1 else logits * operator.beta
    largest = context.reduce(kept, extents, logits, "maximum")
    powers = context.map(rows.shape, exp(logits - _along_row(largest, rows)))
    reciprocal = context.reduce(kept, extents, load(powers), "add", lambda total: 1 / total)
    return quantized.encode(load(powers) * _along_row(reciprocal, rows), wanted, rows.shape)


def _in_fixed_point(context: Context, rows: View, operator: Softmax, given: Element, wanted: Element) -> Expression:
    kept, extents = rows.shape[:-1], rows.shape[-1:]
    largest = context.reduce(kept, extents, load(rows), "maximum")
    distance = _along_row(largest, rows).cast(np.int32) - load(rows).cast(np.int32)
    table = operator.exponentials(given).astype(np.int32)
    powers = context.map(rows.shape, quantized.look_up(table, distance, rows.shape))
    terms = ((load(powers) >> (SUM_INTEGER_BITS - 1)) + 1) >> 1
    sums = context.reduce(kept, extents, terms.cast(np.int64), "add")

    total = _along_row(sums, rows)
    zeros = call("leading_zeros", total)
    half = ((total << zeros).cast(np.uint64) >> 33).cast(np.int32)  # The sum, normalized to [1/2, 1).
    guess = call("high_product", half, round(-32 / 17 * 2**29)) + round(48 / 17 * 2**29)
    for _ in range(3):
        guess = guess + (call("high_product", guess, 2**29 - call("high_product", half, guess)) << 2)
    reciprocal = select(guess >= 2**30, 2**31 - 1, guess << 1)
    places = (63 + SUM_INTEGER_BITS - 8 * wanted.dtype.itemsize) - zeros.cast(np.int32)
    scaled = call("high_product", reciprocal, load(powers))
    return quantized.from_steps(((scaled >> minimum(maximum(places - 1, 0), 31)) + 1) >> 1, wanted)
