"""The kernel of `Butterflies`: a loop nest over the places, with vectors along one axis of them."""

from __future__ import annotations

from itertools import starmap

from ulna.backends.cpu.ir import Value
from ulna.backends.cpu.kernels.elementwise import Nest, fitted
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import Position, Renderer
from ulna.backends.cpu.kernels.strided import is_short, load_transposed, store_interleaved
from ulna.graph.dimensions import bounds, product
from ulna.lowering.axes import Axis, merged_axes
from ulna.lowering.butterflies import Butterflies
from ulna.lowering.expression import Expression, walk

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
    inputs = [node for node in nodes if node.function == "load" and node.detail.view.buffer is primitive.input.buffer]
    for outer in nest.outer_loops():
        for position in nest.inner_loop(outer):
            render = Renderer(position, values=_transposed(position, inputs))
            # All is computed before anything is stored: LLVM could not move a load above a store.
            values = [[render(expression).splat(position.lanes) for _, expression in parts] for parts in results]
            for ((real, _), (imaginary, _)), parts in zip(results, values, strict=True):
                if primitive.output.strides[1] == 1 and position.lanes > 1 and real.strides[inner.number] == 2:
                    store_interleaved(position.address(real), parts)
                else:
                    position.store(real, parts[0])
                    position.store(imaginary, parts[1])
    return nest.extent(product(primitive.places) * 2 * len(nodes), f"butterflies of {len(results)}")


def _transposed(position: Position, loads: list[Expression]) -> dict[Expression, Value]:
    """The loads whose lanes lie far apart, but which lie side by side themselves, as those of a last pass do."""
    if position.lane_axis is None or not loads or is_short(loads[0].detail.view.strides[position.lane_axis]):
        return {}
    origin = loads[0].detail.view.offset
    at = {offset: node for node in loads if isinstance(offset := node.detail.view.offset - origin, int)}
    values: dict[Expression, Value] = {}
    for offset in sorted(at):
        starts = (n for n in range(offset, offset - SQUARE, -1) if all(n + step in at for step in range(SQUARE)))
        if at[offset] not in values and (start := next(starts, None)) is not None:
            view = at[start].detail.view
            lines = load_transposed(position.address(view), position.lane_stride(view), position.lanes, SQUARE)
            values |= {at[start + step]: line for step, line in enumerate(lines)}
    return values
