"""Where a contraction's pixels are, with the image's width and strides as arguments.

So one kernel serves every layer of its kind, whatever its size, and a size that is open costs nothing more.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ulna.backends.cpu.ir import Index, Pointer, Value, Variable, smaller
from ulna.backends.cpu.kernels.kernel import Kernel
from ulna.backends.cpu.kernels.render import Position
from ulna.graph import Dimension
from ulna.lowering.views import View


@dataclass(frozen=True, kw_only=True)
class Pixel(Position):
    """Some channels of one pixel."""

    coordinates: dict[int, Index] = field(default_factory=dict)
    start: Callable[[View], Pointer]
    """Its first channel in a view."""
    place: Callable[[], tuple[Index, Index]]
    """Its row and column, which few epilogues ask for."""

    def address(self, view: View) -> Pointer:
        return self.start(view) + self.coordinates.get(3, 0) * self.kernel.size(view.strides[3])

    def coordinate(self, axis: int) -> Index:
        return self.place()[axis - 1] if axis in (1, 2) else super().coordinate(axis)

    def at_channels(self, first: Index, count: int) -> Pixel:
        return replace(self, coordinates={3: first}, lane_axis=3, lanes=count)


class Grid:
    """Pixels by their row and column."""

    def __init__(self, kernel: Kernel, *, passes_pixels: bool = True) -> None:
        """Without `passes_pixels`, a known distance between neighbouring pixels is a constant in the code."""
        self.kernel, self._passed_axes = kernel, (1, 2) if passes_pixels else (1,)
        self._strides: dict[tuple[View, int], Index] = {}

    def stride(self, view: View, axis: int) -> Index:
        if (view, axis) not in self._strides:
            stride, kernel = view.strides[axis], self.kernel
            is_passed = stride != 0 and axis in self._passed_axes
            self._strides[view, axis] = kernel.passed(stride) if is_passed else kernel.size(stride)
        return self._strides[view, axis]

    def address(self, view: View, row: Index, column: Index) -> Pointer:
        return self.kernel.start_of(view) + (row * self.stride(view, 1) + column * self.stride(view, 2))

    def around(self, row: Index, column: Index, views: Sequence[View]) -> Callable[[Index, Index], Pixel]:
        """Gives the pixel that lies some rows below this one and some columns to its right, in those views."""
        corners = {view: self.address(view, row, column) for view in views}

        def neighbour(down: Index, right: Index) -> Pixel:
            def start(view: View) -> Pointer:
                return corners[view] + (down * self.stride(view, 1) + right * self.stride(view, 2))

            return Pixel(self.kernel, start=start, place=lambda: (row + down, column + right))

        return neighbour


class RowWalk:
    """The kernel's rows in tiles whose size divides the width, so that one address in each view serves a whole tile."""

    def __init__(self, kernel: Kernel, width: Dimension, grid: Grid, views: Sequence[View], size: int) -> None:
        self.grid = grid
        self.kernel, self.views, self.size, self.width = kernel, views, size, kernel.passed(width)
        self.count = (kernel.end_row - kernel.first_row) * self.width

    def tiles(self) -> Iterator[tuple[int, Callable[[Index], Pixel]]]:
        """As `Walk.tiles`."""
        kernel, grid = self.kernel, self.grid
        with kernel.loop(kernel.first_row, kernel.end_row) as row, kernel.loop(0, self.width, self.size) as column:
            yield self.size, functools.partial(grid.around(row, column, self.views), 0)


class Walk:
    """The kernel's rows in tiles of consecutive pixels, which run on from one row into the next.

    A tile past the end repeats the last pixel, so there is no code for a remainder. The address of each of a tile's
    pixels in each view is kept on the stack.
    """

    def __init__(self, kernel: Kernel, width: Dimension, views: Sequence[View], sizes: Sequence[int]) -> None:
        """`sizes` are the tiles that it may use, largest first."""
        self.kernel, self.sizes, self.width = kernel, sizes, kernel.passed(width)
        moving = [view for view in dict.fromkeys(views) if view.strides[1:3] != (0, 0)]
        strides = [(view.strides[1], view.strides[1 if width == 1 else 2]) for view in moving]
        rows = kernel.end_row - kernel.first_row
        self.count = rows * self.width
        # Where no view has a gap between its rows, they all count as one.
        is_dense = kernel.passed(int(all(row == width * pixel for row, pixel in strides))).differs(0)
        self._period = is_dense.select(self.count, self.width)
        self._left, self._left_in_row = Variable(self.count), Variable(self._period)
        self._tracks = {
            view: _Track(kernel, view, row, pixel, width, sizes[0])
            for view, (row, pixel) in zip(moving, strides, strict=True)
        }

    def tiles(self) -> Iterator[tuple[int, Callable[[Index], Pixel]]]:
        """The loop. For each size, gives it and the tile's pixels by their numbers."""
        kernel = self.kernel
        with kernel.forever() as leave:
            left = self._left.value
            if len(self.sizes) == 1:
                yield self._tile(self.sizes[0], left)
            else:
                chosen = self._choose(left)
                for size in self.sizes:
                    with kernel.when(chosen.equals(size)):
                        yield self._tile(size, left)
            leave(self._left.value <= 0)

    def _choose(self, left: Value) -> Value:
        """The smallest tile that takes all that is left, or the second largest if two of those do."""
        chosen = (left <= 2 * self.sizes[1]).select(self.kernel.index(self.sizes[1]), self.sizes[0])
        for size in self.sizes:
            chosen = (left <= size).select(self.kernel.index(size), chosen)
        return chosen

    def _tile(self, size: int, left: Value) -> tuple[int, Callable[[Index], Pixel]]:
        kernel, room = self.kernel, self._left_in_row.value
        with kernel.when(room >= size):
            self._take(0, size)
        with kernel.when(room < size), kernel.loop(0, size) as number:
            self._take(number, 1)
        return size, functools.partial(self._pixel, left)

    def _take(self, first: Index, count: int) -> None:
        """Note the next pixels, which lie in one row, and move on unless they are the last."""
        self._left.value = left = self._left.value - count
        room = self._left_in_row.value - count
        ends_row = room.equals(0)
        self._left_in_row.value = ends_row.select(self._period, room)
        for track in self._tracks.values():
            pointer = track.next.load_pointer(track.dtype)
            for number in range(count):
                pointer += track.step if number else 0
                (track.slots + (first + number)).store_pointer(pointer)
            step = ends_row.select(track.to_next_row, track.step)
            track.next.store_pointer(pointer + ((left > 0).select(step, 0) if count == 1 else step))

    def _pixel(self, left: Value, number: Index) -> Pixel:
        @functools.cache
        def start(view: View) -> Pointer:
            if view not in self._tracks:
                return self.kernel.start_of(view)
            return (self._tracks[view].slots + number).load_pointer(view.dtype)

        def place() -> tuple[Index, Index]:
            index = smaller(self.count - left + number, self.count - 1)
            row = index // self.width
            return self.kernel.first_row + row, index - row * self.width

        return Pixel(self.kernel, start=start, place=place)


class _Track:
    """A walk's way through one view."""

    def __init__(self, kernel: Kernel, view: View, row: Dimension, pixel: Dimension, width: Dimension, size: int):
        self.dtype, self.step = view.dtype, kernel.passed(pixel)
        self.to_next_row = kernel.passed(row - (width - 1) * pixel)
        self.next, self.slots = kernel.stack(kernel.index_type, 1), kernel.stack(kernel.index_type, size)
        self.next.store_pointer(kernel.start_of(view) + kernel.first_row * kernel.passed(row))
