"""The kernel of `Attend`: one launch, which never holds more scores than a group has members."""

from __future__ import annotations

from ulna.backends.opencl.kernels.kernel import LOCAL_BARRIER, MEMBER, MEMBERS, SCALAR, Kernel, Value, vector_of
from ulna.backends.opencl.kernels.render import Renderer, applied, literal_text
from ulna.backends.opencl.kernels.tile import FLOAT
from ulna.backends.opencl.tiling import Tiling
from ulna.lowering.attention import LOWEST, Attend
from ulna.lowering.expression import maximum
from ulna.lowering.functions import exp_of_negative
from ulna.lowering.views import View


def emit_attention(kernel: Kernel, primitive: Attend, tiling: Tiling) -> None:
    """A team serves one query, and takes its keys in rounds, with a softmax that is rescaled as the highest rises.

    In a round each member scores one key. Then each adds the weighted values to the columns that it owns.
    """
    kernel.team, width = tiling.group, int(primitive.output.shape[3])
    row, _ = kernel.split(primitive.output.shape[:3], 1, 1, 3)
    batch, head, _ = row
    shared_head = kernel.declare("int", f"{head} / {kernel.size(primitive.group)}", "head")
    kernel.line(f"local float scores[{kernel.team}], weights[{kernel.team}], sums[{width}];")
    of_row = Renderer(kernel, row, SCALAR)
    first, end, sink = of_row(primitive.first_key).text, of_row(primitive.end_key).text, of_row(primitive.sink)

    def weight(score: Value, highest: Value) -> Value:
        return applied(kernel, lambda a, b: exp_of_negative(a - b), score, highest)

    highest = kernel.let(FLOAT, 1, applied(kernel, lambda value: maximum(LOWEST, value), sink).text)
    total = kernel.let(FLOAT, 1, weight(sink, highest).text)
    with kernel.loop("column", width, MEMBER, MEMBERS) as column:
        kernel.line(f"sums[{column}] = 0;")
    with kernel.loop("start", end, first, MEMBERS) as start:
        count = kernel.declare("int", f"min({end} - {start}, {MEMBERS})", "count")
        key = kernel.declare("int", f"min({start} + {MEMBER}, {end} - 1)", "key")
        product = _dot(kernel, (primitive.query, row), (primitive.key, [batch, shared_head, key]))
        scaled = kernel.let(FLOAT, 1, f"{product} * {literal_text(float(FLOAT.type(primitive.scale)), FLOAT)}")
        score = Renderer(kernel, [*row, key], SCALAR, scaled)(primitive.score)
        kernel.line(f"scores[{MEMBER}] = {score.text};")
        kernel.line(LOCAL_BARRIER)
        before = kernel.let(FLOAT, 1, highest.text)
        with kernel.loop("other", count) as other:
            kernel.line(f"{highest.text} = fmax({highest.text}, scores[{other}]);")
        kernel.line(f"weights[{MEMBER}] = {weight(score, highest).text};")
        kernel.line(LOCAL_BARRIER)
        shrink, added = weight(before, highest).text, kernel.declare("float", "0")
        with kernel.loop("other", count) as other:
            kernel.line(f"{added} += weights[{other}];")
        kernel.line(f"{total.text} = mad({total.text}, {shrink}, {added});")
        with kernel.loop("column", width, MEMBER, MEMBERS) as column:
            part = kernel.declare("float", "0")
            with kernel.loop("other", count) as other:
                at = (batch, shared_head, f"({start} + {other})", column)
                value = kernel.load(primitive.value, kernel.weighted_sum(at, primitive.value.strides))
                kernel.line(f"{part} = mad(weights[{other}], {value.text}, {part});")
            kernel.line(f"sums[{column}] = mad(sums[{column}], {shrink}, {part});")
    fallback = of_row(primitive.fallback).text
    with kernel.loop("column", width, MEMBER, MEMBERS) as column:
        mean = kernel.let(FLOAT, 1, f"{total.text} == 0 ? {fallback} : sums[{column}] / {total.text}")
        finished = Renderer(kernel, [*row, column], SCALAR, mean)(primitive.expression)
        kernel.store(primitive.output, [*row, column], SCALAR, finished)


def _dot(kernel: Kernel, *rows: tuple[View, list[str]]) -> str:
    """Of two contiguous rows, each given as a view and its leading coordinates."""
    depth = int(rows[0][0].shape[3])
    lanes = next(lanes for lanes in (4, 2, 1) if depth % lanes == 0)
    vector = vector_of("float", lanes)
    sums = Value(kernel.declare(vector, "0"), FLOAT, lanes)
    with kernel.loop("k", depth, step=lanes) as k:
        left, right = (
            kernel.load(
                view, kernel.weighted_sum([*at, k], view.strides), lanes, aligned=kernel.is_aligned(view, 3, lanes)
            )
            for view, at in rows
        )
        kernel.line(f"{sums.text} = mad({left.text}, {right.text}, {sums.text});")
    return f"({' + '.join(map(sums.lane, range(lanes)))})"
