"""The kernel of `Attend`. It meets the keys a block at a time, so its memory is a few small blocks on the stack.

For each query it keeps the highest score so far, and the sums of the weights and of the weighted values, both
relative to that score. A block with a higher one scales the sums down. There are two forms, and a branch chooses:
`query_block` for a vector's worth of queries, and `one_query` for decoding and for the queries that are left over.
"""

from __future__ import annotations

from collections.abc import Iterator

from ulna.backends.cpu.ir import Index, Value, smaller
from ulna.backends.cpu.kernels.attention import one_query, query_block
from ulna.backends.cpu.kernels.attention.workspace import Workspace
from ulna.backends.cpu.kernels.kernel import Extent, Kernel
from ulna.backends.cpu.kernels.render import unravel
from ulna.graph.dimensions import ceiling_divide, product
from ulna.lowering.attention import Attend

MOST_SHARED_HEADS = 8
"""Of the heads that take their turns at one block of keys while it is in the first-level cache."""


def emit_attention(kernel: Kernel, primitive: Attend, *, by_rows: bool) -> Extent:
    """A row is a block of queries in some heads of one group, or with `by_rows` all the queries of one head."""
    batch, heads, queries, depth = primitive.query.shape
    most = 1 if by_rows else MOST_SHARED_HEADS
    shared = max(count for count in range(1, most + 1) if primitive.group % count == 0)
    width = query_block.width(kernel.recipes)
    space = Workspace(kernel, primitive, max(width, shared), max(one_query.KEYS, query_block.KEYS))
    blocks, bundles = ceiling_divide(queries, width), heads // shared
    together = kernel.size(blocks if by_rows else 1)
    with (
        kernel.recipes.flushing_subnormals(kernel),
        kernel.loop(kernel.first_row * together, kernel.end_row * together) as number,
    ):
        sequence, bundle, turn = unravel(kernel, number, (batch, bundles, blocks))
        head, first = bundle * shared, _from_both_ends(kernel.index(turn), kernel.size(blocks)) * width
        end = smaller(first + width, kernel.size(queries))
        for as_block in _forms(kernel, kernel.size(queries), end - first, width):
            if as_block:
                with kernel.loop(0, shared) as member:
                    query_block.emit(space, sequence, head + member, first, end)
            else:
                with kernel.loop(first, end) as query:
                    one_query.emit(space, sequence, head, shared, query)
    # Packing and storing a query cost about four keys, and the softmax about 16 products for each key.
    products = product((batch, heads, queries, primitive.key.shape[2] + 4, depth + primitive.value.shape[3] + 16))
    rows = heads if by_rows else batch * bundles * blocks
    return Extent(rows, ceiling_divide(products, 2 * kernel.recipes.lanes), "attention")


def _from_both_ends(turn: Value, count: Index) -> Index:
    """Late blocks of causal attention cost the most. In this order, every range of rows has its share of them."""
    return 0 if count == 1 else (turn & 1).equals(0).select(turn >> 1, count - 1 - (turn >> 1))


def _forms(kernel: Kernel, queries: Index, left: Index, width: int) -> Iterator[bool]:
    """A branch for each form that can occur, with whether it takes the `left` queries as one block.

    A last block that is over half full moves back to end with the queries. Less than that is faster one by one.
    """
    if isinstance(queries, int) and (queries < width or not 0 < queries % width <= width // 2):
        yield queries >= width
        return
    as_block = (kernel.index(left) > width // 2) & (kernel.index(queries) >= width)
    with kernel.when(as_block):
        yield True
    with kernel.when(as_block ^ 1):
        yield False
