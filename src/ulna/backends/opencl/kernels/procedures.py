"""The kernels of `Scan`, `Scatter`, `Sort` and `Suppress`.

The first two give each work item a line of its own. In the others a team finds one winner in each round.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from ulna.backends.opencl.kernels.kernel import INT, LOCAL_BARRIER, MEMBER, MEMBERS, SCALAR, Kernel, Value
from ulna.backends.opencl.kernels.render import Renderer, applied, literal_text
from ulna.backends.opencl.tiling import Tiling
from ulna.graph import Dimension
from ulna.graph.dimensions import bounds, product
from ulna.lowering import procedures
from ulna.lowering.context import decline_unless
from ulna.lowering.expression import Expression
from ulna.lowering.procedures import Scan, Scatter, Sort, Suppress
from ulna.lowering.views import View

LONG = np.dtype(np.int64)
NOTHING = literal_text(-(2**63), LONG)
"""Less than any entry."""
MOST_ROUNDS = 1024
"""A round reads a whole row, so beyond this many a processor's heap is faster."""


def emit_scan(kernel: Kernel, primitive: Scan, tiling: Tiling) -> None:
    """A sum is that of the finished blocks and the one under way, so that neither has many terms."""
    output, (rows, length, width) = primitive.output, primitive.output.shape
    (row,), span = kernel.split([rows], width, tiling.lanes, 2)
    block, zero = kernel.root(length), literal_text(0, output.dtype)
    finished = kernel.let(output.dtype, span.lanes, zero)

    def added(left: Value, right: Value) -> Value:
        return applied(kernel, Expression.__add__, left, right)

    with kernel.loop("start", kernel.size(length), step=block) as start:
        running = kernel.let(output.dtype, span.lanes, zero)
        with kernel.loop("step", f"min({start} + {block}, {kernel.size(length)})", start) as step:
            at = [row, step, span.first]
            after = added(running, Renderer(kernel, at, span)(primitive.operand))
            kernel.store(output, at, span, added(finished, running if primitive.exclusive else after))
            kernel.line(f"{running.text} = {after.text};")
        kernel.line(f"{finished.text} = {added(finished, running).text};")


def emit_scatter(kernel: Kernel, primitive: Scatter, tiling: Tiling) -> None:
    output, positions = primitive.output, primitive.positions
    rows, count, width = positions.shape
    lines_overlap = bounds(output.strides[1] - (width - 1) * output.strides[2])[0] <= 0  # Then one item takes them all.
    (row,), span = kernel.split([rows], 1 if lines_overlap else width, 1, 2)
    with (
        kernel.loop("step", kernel.size(count)) as step,
        kernel.loop("column", kernel.size(width)) if lines_overlap else contextlib.nullcontext(span.first) as column,
    ):
        at = [row, step, column]
        given = kernel.load(positions, kernel.weighted_sum(at, positions.strides))
        index = kernel.declare("int", f"clamp({given.text}, 0, {kernel.size(output.shape[1] - 1)})", "index")
        element = _element(kernel, output, row, index, column)
        merged = Renderer(kernel, at, span, kernel.let(output.dtype, 1, element))(primitive.expression)
        kernel.line(f"{element} = {merged.text};")


def require_few_rounds(primitive: Sort | Suppress) -> None:
    if isinstance(primitive, Sort):
        decline_unless(primitive.keys.dtype == INT, "there is no kernel that sorts 64-bit numbers")
    rounds = primitive.output.shape[-1] if isinstance(primitive, Sort) else primitive.limit
    decline_unless(bounds(rounds)[1] <= MOST_ROUNDS, f"only up to {MOST_ROUNDS} selections have a kernel")


def emit_sort(kernel: Kernel, primitive: Sort, tiling: Tiling) -> None:
    """Each round finds the largest entry below the last winner."""
    *rows, count = primitive.output.shape
    team = _Team(kernel, tiling, product(rows), primitive.length)
    row, last = kernel.unravel(team.number, rows), kernel.let(LONG, 1, NOTHING)
    with kernel.loop("place", kernel.size(count)) as place:
        best = kernel.let(LONG, 1, NOTHING)
        with team.each_index() as index:
            key = Renderer(kernel, [*row, index.text], SCALAR)(primitive.keys)
            entry = applied(kernel, procedures.entry, key, index).text
            kernel.line(f"if ({place} == 0 || {entry} < {last.text}) {best.text} = max({best.text}, {entry});")
        kernel.line(f"{last.text} = {team.largest(best).text};")
        team.store(primitive.output, [*row, place], applied(kernel, procedures.index_of, last))


def emit_suppress(kernel: Kernel, primitive: Suppress, tiling: Tiling) -> None:
    """Each round takes the best box that stands, and every member then tests its own share of the queue against it."""
    rows, limit, output = primitive.output.shape[:2], kernel.size(primitive.limit), primitive.output
    parts, each = primitive.queue.shape[0], kernel.size(procedures.rows_in_a_part(rows))
    team = _Team(kernel, tiling, parts, primitive.boxes.shape[1])
    thresholds = primitive.overlap_threshold, primitive.score_threshold
    most_overlap, least_score = (Renderer(kernel, [], SCALAR)(threshold).text for threshold in thresholds)
    decay = Renderer(kernel, [], SCALAR)(primitive.decay)

    def box(image: str, index: Value) -> list[Value]:
        places = (kernel.weighted_sum((image, index.text, str(corner)), primitive.boxes.strides) for corner in range(4))
        corners = [kernel.load(primitive.boxes, place) for place in places]
        return [applied(kernel, lambda *given, n=n: procedures.sides(*given)[n], *corners) for n in range(4)]

    def enter(index: Value, score: Value, condition: str) -> None:
        entry = applied(kernel, procedures.score_entry, score, index).text
        slot = _element(kernel, primitive.queue, team.number, index.text)
        kernel.line(f"{slot} = {condition} && {score.text} > {least_score} ? {entry} : {NOTHING};")
        kernel.line(f"{best.text} = max({best.text}, {slot});")

    end = f"min(({team.number} + 1) * {each}, {kernel.size(product(rows))})"
    with kernel.loop("row", end, f"{team.number} * {each}") as number:
        row, best, count = kernel.unravel(number, rows), kernel.let(LONG, 1, NOTHING), kernel.let(INT, 1, "0")
        with team.each_index() as index:
            enter(index, Renderer(kernel, [*row, index.text], SCALAR)(primitive.scores), "true")
        with kernel.block(f"for (; {count.text} < {limit}; {count.text}++)"):
            winner = team.largest(best)
            kernel.line(f"if ({winner.text} == {NOTHING}) break;")
            chosen, score = (applied(kernel, part, winner) for part in (procedures.index_of, procedures.score_of))
            team.store(output, [*row, f"(1 + {count.text})"], chosen)
            team.store(output, [*row, f"(1 + {limit} + {count.text})"], Value(f"as_int({score.text})", INT))
            taken = box(row[0], chosen)
            kernel.line(f"{best.text} = {NOTHING};")
            with team.each_index() as index:
                entry = kernel.let(LONG, 1, _element(kernel, primitive.queue, team.number, index.text))
                with kernel.block(f"if ({entry.text} != {NOTHING})"):
                    overlap = applied(kernel, procedures.intersection_over_union, *box(row[0], index), *taken)
                    score = applied(kernel, procedures.score_of, entry)
                    score = applied(kernel, primitive.decayed, score, overlap, decay) if primitive.is_soft else score
                    enter(index, score, f"{index.text} != {chosen.text} && !({overlap.text} > {most_overlap})")
        team.store(output, [*row, "0"], count)


class _Team:
    """One of `count` groups, whose members take turns at the indices below `length`."""

    def __init__(self, kernel: Kernel, tiling: Tiling, count: Dimension, length: Dimension) -> None:
        self.kernel, self.length, kernel.team = kernel, kernel.size(length), tiling.group
        self.number = kernel.split([], count, 1, 0)[1].first
        kernel.line(f"local long offers[{kernel.team}];")

    @contextlib.contextmanager
    def each_index(self) -> Iterator[Value]:
        with self.kernel.loop("index", self.length, MEMBER, MEMBERS) as index:
            yield Value(index, INT)

    def largest(self, offer: Value) -> Value:
        """Of all the members' offers."""
        kernel = self.kernel
        kernel.line(f"offers[{MEMBER}] = {offer.text};")
        kernel.line(LOCAL_BARRIER)
        largest = kernel.let(LONG, 1, NOTHING)
        with kernel.loop("member", MEMBERS) as member:
            kernel.line(f"{largest.text} = max({largest.text}, offers[{member}]);")
        kernel.line(LOCAL_BARRIER)
        return largest

    def store(self, view: View, coordinates: Sequence[str], value: Value) -> None:
        self.kernel.line(f"if ({MEMBER} == 0) {_element(self.kernel, view, *coordinates)} = {value.text};")


def _element(kernel: Kernel, view: View, *coordinates: str) -> str:
    """One that the kernel may both read and write."""
    return f"{kernel.start_of(view, writes=True)}[{kernel.weighted_sum(coordinates, view.strides)}]"
