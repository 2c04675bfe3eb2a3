"""The kernel of `Butterflies`: a loop nest over the places, with vectors along one axis of them."""

from __future__ import annotations

from itertools import starmap

from ulna.backends.cpu.ir import Value
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.nest import Nest, fitted
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.backends.cpu.kernels.strided import is_short, load_strided, load_transposed, store_interleaved, store_strided
from ulna.graph.dimensions import bounds, product
from ulna.lowering.axes import Axis, merged_axes
from ulna.lowering.butterflies import Butterflies
from ulna.lowering.expression import Expression, walk
from ulna.lowering.views import View

SQUARE = 4
"""The side of the squares that are transposed in registers."""


def emit_butterflies(kernel: Kernel, primitive: Butterflies) -> Extent:
    results = primitive.results()
    expressions = [expression for parts in results for _, expression in parts]
    nodes, first = list(walk(*expressions)), results[0][0][0]
    axes = merged_axes(starmap(Axis, enumerate(primitive.places)), [first], expressions) or [Axis(-1, 1)]
    inner = max(reversed(axes), key=lambda axis: min(bounds(axis.extent)[1], SQUARE))
    lanes = fitted(kernel.recipes.vector_bytes // first.dtype.itemsize, inner.extent)
    nest = Nest(kernel, [*(axis for axis in axes if axis is not inner), inner], lanes)
    loads = [node for node in nodes if node.function == "load"]
    tables = [[n for n in loads if n.detail.view.buffer is view.buffer] for view in primitive.reads()]
    for outer in nest.outer_loops():
        for position in nest.inner_loop(outer):
            render = Renderer(position, values={n: v for table in tables for n, v in _loaded(position, table).items()})
            values = [[render(expression).splat(position.lanes) for _, expression in parts] for parts in results]
            _store(position, primitive.output, values)
    return nest.extent(product(primitive.places) * 2 * len(nodes), f"butterflies of {len(results)}")


def _loaded(position: Position, loads: list[Expression]) -> dict[Expression, Value]:
    """Loads that differ only in their offsets. They share one pointer, as there are too few registers for one each.

    Where their lanes lie far apart but they lie side by side themselves, as in a last pass, they are transposed.
    """
    if not loads:
        return {}
    origin = loads[0].detail.view
    start, stride = position.address(origin), position.lane_stride(origin)
    at = {node.detail.view.offset - origin.offset: node for node in loads}
    values: dict[Expression, Value] = {}
    if position.lane_axis is not None and not is_short(origin.strides[position.lane_axis]):
        for offset in sorted(offset for offset in at if isinstance(offset, int)):
            firsts = (n for n in range(offset, offset - SQUARE, -1) if all(n + step in at for step in range(SQUARE)))
            if at[offset] not in values and (first := next(firsts, None)) is not None:
                lines = load_transposed(start + first, stride, position.lanes, SQUARE)
                values |= {at[first + step]: line for step, line in enumerate(lines)}
    for offset, node in at.items():
        if node not in values:
            values[node] = load_strided(start + position.kernel.size(offset), stride, position.lanes)
    return values


def _store(position: Position, output: View, numbers: list[list[Value]]) -> None:
    places = output.index(0, 0).index(0, 0)
    start, stride = position.address(places), position.lane_stride(places)
    for number, parts in enumerate(numbers):
        real, imaginary = (
            start + position.kernel.size(number * output.strides[0] + n * output.strides[1]) for n in (0, 1)
        )
        if (output.strides[1], stride) == (1, 2):
            store_interleaved(real, parts)
        else:
            store_strided(real, stride, parts[0], position.lanes)
            store_strided(imaginary, stride, parts[1], position.lanes)
