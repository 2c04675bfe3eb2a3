"""Einsum, as transposes, sums and matrix products; and the determinant."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.reduction import reduced
from ulna.graph import Value, require
from ulna.graph.dimensions import broadcast, product
from ulna.graph.rewrite import apply
from ulna.ops.determinant import Determinant
from ulna.ops.layouts import reshape, slice_axes, transpose
from ulna.ops.linear import matmul
from ulna.ops.reduction import Reduction, without_axes

_TERM = "[a-zA-Z]*(?:[.]{3})?[a-zA-Z]*"


class _Labelled(NamedTuple):
    """A tensor with a label for each axis. Those of an ellipsis are numbers, counted from its end."""

    value: Value
    labels: list[str]

    def ordered(self, labels: Sequence[str]) -> Value:
        return self.value if labels == self.labels else transpose(self.value, map(self.labels.index, labels))

    def without_repeats(self) -> _Labelled:
        label, count = max(Counter(self.labels).items(), key=lambda pair: pair[1], default=("", 1))
        if count == 1:
            return self
        pair = [axis for axis, own in enumerate(self.labels) if own == label][:2]
        others = [axis for axis in range(self.value.rank) if axis not in pair]
        x, extent = transpose(self.value, (*others, *pair)), self.value.shape[pair[0]]
        diagonal = slice_axes(reshape(x, (*x.shape[:-2], extent * extent)), {-1: (0, extent, int(extent) + 1)})
        return _Labelled(diagonal, [*(self.labels[axis] for axis in others), label]).without_repeats()

    def summed_down_to(self, kept: Collection[str]) -> _Labelled:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        value = without_axes(reduced(Reduction.SUM, self.value, axes), axes) if axes else self.value
        return _Labelled(value, [label for label in self.labels if label in kept])


def _labels(term: str, spare: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    return [*before, *map(str, range(spare if ellipsis else 0, 0, -1)), *after]


def _contracted(left: _Labelled, right: _Labelled, needed: set[str]) -> _Labelled:
    left, right = left.summed_down_to(needed | {*right.labels}), right.summed_down_to(needed | {*left.labels})
    shared = [label for label in left.labels if label in right.labels]
    batch, depth = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in side.labels if label not in shared] for side in (left, right))
    a, b, lead = left.ordered(batch + rows + depth), right.ordered(batch + depth + columns), len(batch)
    heights, widths = a.shape[lead : lead + len(rows)], b.shape[lead + len(depth) :]
    depths = broadcast(a.shape[lead + len(rows) :], b.shape[lead : lead + len(depth)])
    a = terms.broadcast_to(a, (*a.shape[:lead], *heights, *depths))
    b = terms.broadcast_to(b, (*b.shape[:lead], *depths, *widths))
    result = matmul(
        reshape(a, (*a.shape[:lead], product(heights), product(depths))),
        reshape(b, (*b.shape[:lead], product(depths), product(widths))),
    )
    return _Labelled(reshape(result, (*result.shape[:lead], *heights, *widths)), batch + rows + columns)


@row("Einsum")
def einsum(call: Call) -> Value:
    equation = call.attribute("equation").replace(" ", "")
    require(re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", equation), f"cannot read the equation {equation!r}")
    inputs, arrow, output = equation.partition("->")
    require(inputs.count(",") + 1 == len(call.inputs), f"{equation!r} does not have {len(call.inputs)} operand(s)")
    operands = []
    for term, value in zip(inputs.split(","), call.operands, strict=True):
        labels = _labels(term, value.rank - len(term.replace("...", "")))
        require(len(labels) == value.rank, f"{term!r} does not fit {value.type}")
        operands.append(_Labelled(terms.widened(value), labels).without_repeats())
    present = {label for operand in operands for label in operand.labels}
    once = sorted(letter for letter, count in Counter(inputs).items() if count == 1 and letter.isalpha())
    wanted = _labels(output if arrow else "..." + "".join(once), sum(map(str.isdigit, present)))
    require(len(present.intersection(wanted)) == len(wanted), f"the output of {equation!r} is not made of its inputs")
    result = operands.pop(0)
    while operands:
        result = _contracted(result, operands.pop(0), {*wanted}.union(*(operand.labels for operand in operands)))
    return terms.cast(result.summed_down_to(wanted).ordered(wanted), call[0].dtype)


@row("Det")
def determinant(call: Call) -> Value:
    return apply(Determinant(), call[0])
