"""How a primitive is cut into work items: the choices, and a guess at the best."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.separable import Separable
from ulna.graph import Dimension, Graph, Shape
from ulna.graph.dimensions import Sizes, product, substitute, symbols_in
from ulna.lowering.attention import Attend
from ulna.lowering.block_product import BlockProduct
from ulna.lowering.butterflies import Butterflies
from ulna.lowering.expression import walk
from ulna.lowering.matrix_product import MatrixProduct
from ulna.lowering.primitives import Contraction, Depthwise, Map, Primitive, RaggedReduce, Reduce
from ulna.lowering.procedures import Procedure

LANES, ROWS, GROUPS = (1, 2, 4, 8, 16), (1, 2, 4, 8), (8, 16, 32, 64, 128, 256)
TEAMS = (1, 8, 32, 64)
"""Every Mali can run any kernel in groups of 64."""
MOST_SUMS = 64
"""In a tile. More would not stay in registers."""
ITEMS_TO_FILL_A_UNIT = 512
TYPICAL_SIZE = 256
_NO_SIZES: Sizes = MappingProxyType({})


class Tiling(NamedTuple):
    lanes: int
    """The neighbours along the output's last axis that a work item computes as one vector."""
    rows: int
    """The vectors that it computes. For a `Reduce`, the work items that share one vector, as a group."""
    group: int
    """The work items in a group."""


def usual_sizes(graph: Graph) -> dict[str, int]:
    """The sizes that tilings are chosen for. An input's first axis is taken to be a batch, of one."""
    names = symbols_in(*(value.shape for value in graph.inputs)).union(*(node.symbols for node in graph.nodes))
    batches = symbols_in(*(value.shape[:1] for value in graph.inputs if value.rank > 1))
    return {name: 1 if name in batches else TYPICAL_SIZE for name in names}


def typical(dimension: Dimension, sizes: Sizes = _NO_SIZES) -> int:
    """At those sizes, and `TYPICAL_SIZE` for any other."""
    if isinstance(dimension, int):
        return dimension
    return max(int(substitute(dimension, {name: sizes.get(name, TYPICAL_SIZE) for name in dimension.symbols})), 1)


def typical_size(shape: Shape, sizes: Sizes = _NO_SIZES) -> int:
    return math.prod(typical(extent, sizes) for extent in shape)


def describe(primitive: Primitive, sizes: Sizes = _NO_SIZES) -> str:
    """What decides the best tiling. It is the key in a tuning file. An open size is "~" and its usual value."""

    def text(shape: Shape) -> str:
        return "x".join("~" * (not isinstance(n, int)) + str(typical(n, sizes)) for n in shape) or "1"

    words = f"{type(primitive).__name__} to {primitive.output.dtype} {text(primitive.output.shape)}"
    match primitive:
        case Contraction(input=view, window=window):
            steps = f"stride {text(window.strides)}, dilation {text(window.dilations)}"
            return f"{words} from {view.dtype} {text(view.shape)}, window {text(window.size)}, {steps}"
        case Separable():
            return f"{words} after {describe(primitive.depthwise, sizes)}"
        case MatrixProduct():
            return f"{words} over {text(primitive.left.shape[-1:])}"
        case BlockProduct(blocks=blocks):
            return f"{words} over {blocks.depth} codes of {blocks.bits} bits in blocks of {blocks.size}"
        case Attend() | Procedure() | Butterflies() | RaggedReduce():
            return words
        case Reduce():
            words += f" over {text(primitive.extents)}"
    steps = " ".join(text((view.strides[primitive.output.rank - 1] if view.rank else 0,)) for view in primitive.reads())
    return f"{words}, {sum(1 for _ in walk(primitive.expression))} operations, steps [{steps}]"


def choices(primitive: Primitive, device: Device) -> list[Tiling]:
    """Every valid tiling."""
    groups = [group for group in GROUPS if group <= device.largest_group] or [1]
    if isinstance(primitive, Procedure | Attend):  # There is nothing to choose.
        return [Tiling(1, 1, min(TEAMS[-1], groups[-1]))]
    if isinstance(primitive, Separable):
        both = choices(primitive.depthwise, device)
        fitting = (tiling for tiling in both if primitive.strips(*tiling, device.scratch_bytes))
        return [tiling for tiling in fitting if tiling.lanes <= primitive.output.shape[3]]
    combinations = itertools.product(_lanes(primitive), _rows(primitive, device), groups)
    if isinstance(primitive, Reduce):
        return list(
            dict.fromkeys(Tiling(lanes, team, team if team > 1 else size) for lanes, team, size in combinations)
        )
    return [Tiling(lanes, rows, group) for lanes, rows, group in combinations if lanes * rows <= MOST_SUMS]


def guess(primitive: Primitive, device: Device, sizes: Sizes = _NO_SIZES) -> Tiling:
    """A CPU wants long vectors. A GPU wants small tiles, and before all enough work items to keep it busy."""
    size, is_cpu = typical_size(primitive.output.shape, sizes), device.kind == "CPU"
    enough = device.compute_units * (1 if is_cpu else ITEMS_TO_FILL_A_UNIT)
    lanes, rows = (16 if is_cpu else 4), 4
    if isinstance(primitive, Map | Reduce):
        lanes, rows = (8 if is_cpu else 4), 1
    if isinstance(primitive, Butterflies):  # One place already fills many registers.
        lanes, rows = (4 if is_cpu else 1), 1
    if isinstance(primitive, Reduce):
        if any(view.strides[primitive.output.rank - 1] not in (0, 1) for view in primitive.reads() if size > 1):
            lanes = 1
        # Sharing a sum keeps its rounding error small, and has neighbouring items read neighbouring terms.
        count = typical_size(primitive.extents, sizes)
        rows = 64 if count >= 4096 else 32 if count >= 256 and (lanes == 1 or size < enough * lanes) else 1
    else:
        while rows > 1 and size < enough * lanes * rows:
            rows //= 2
        while lanes > 1 and size < enough * lanes and not isinstance(primitive, Map):
            lanes //= 2
    wanted = Tiling(lanes, rows, 16 if is_cpu else 64)
    return min(choices(primitive, device), key=lambda tiling: distances(tiling, wanted))


def guess_for_steps(primitives: Sequence[Primitive], device: Device, sizes: Sizes) -> list[Tiling]:
    """For the steps of a loop. One team does them all, and each has its size as the `group`."""
    is_heavy = any(isinstance(primitive, Contraction) for primitive in primitives)
    group = min(GROUPS[0] if device.kind == "CPU" else GROUPS[-1] if is_heavy else TEAMS[-1], device.largest_group)
    tilings = []
    for primitive in primitives:
        lanes, rows, _ = guess(primitive, replace(device, compute_units=1), sizes)
        if isinstance(primitive, Reduce):
            rows = group if rows > 1 and product(primitive.output.shape) == 1 else 1
        tilings.append(Tiling(lanes, rows, group))
    return tilings


def distances(tiling: Tiling, other: Tiling) -> list[float]:
    """For each member, in doublings."""
    return [abs(math.log2(own / theirs)) for own, theirs in zip(tiling, other, strict=True)]


def _lanes(primitive: Primitive) -> Sequence[int]:
    extent = primitive.output.shape[-1] if primitive.output.rank else 1
    if isinstance(primitive, BlockProduct) or not isinstance(extent, int):
        return [lanes for lanes in LANES if extent % lanes == 0]
    return [lanes for lanes in LANES if lanes <= extent]


def _rows(primitive: Primitive, device: Device) -> Sequence[int]:
    shape = tuple(map(typical, primitive.output.shape))
    match primitive:
        case Map() | RaggedReduce() | Butterflies():
            return [1]
        case Reduce():
            count = typical_size(primitive.extents)
            fits = max(count, math.prod(shape) * TEAMS[-1]) < 2**30
            return [team for team in TEAMS if team == 1 or (fits and team <= min(count, device.largest_group))]
        case Depthwise() | MatrixProduct():
            return [rows for rows in ROWS if rows <= shape[-2]]
    return [rows for rows in ROWS if rows <= math.prod(shape[:-1])]
