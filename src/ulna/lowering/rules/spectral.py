"""Fast Fourier transforms: Stockham's passes, and Bluestein's convolution where a length has a large prime factor.

Views here are [points, parts, *others], whatever their order in memory. Between passes, real and imaginary parts lie
in separate planes, so a vector needs no shuffle.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from ulna.graph import Dimension, Node, Shape, dimensions
from ulna.graph.types import DType
from ulna.lowering import quantized
from ulna.lowering.butterflies import Butterflies, roots_of_unity
from ulna.lowering.context import Context, decline_unless, lowers
from ulna.lowering.expression import Expression, call, coordinate, literal, load, maximum, result, select
from ulna.lowering.functions import multiply_add
from ulna.lowering.views import View
from ulna.ops.spectral import FourierTransform, Magnitude, SlidingFrames
from ulna.records import Array

RADICES = (*range(2, 18), 19)
LARGEST_STREAMING_RADIX, LONGEST_CACHED = 10, 1024
"""A longer transform's rows meet in the same sets of the level 1 cache, which has only so many ways."""
LONGEST = 2**26
"""The tables are about as large as one signal, and are computed in complex128."""
CACHE_LINE = 16
"""In float32."""


@lowers(SlidingFrames)
def lower_sliding_frames(context: Context, node: Node, operator: SlidingFrames) -> View:
    view = context.view(node.operands[0])
    batch, sample, part = view.strides
    return View(view.buffer, node.output.shape, (batch, sample * operator.step, sample, part), view.offset)


@lowers(Magnitude)
def lower_magnitude(context: Context, node: Node, operator: Magnitude) -> View:
    """Very large and very small numbers are scaled by a power of two, so that their squares stay in range."""
    view = context.view(node.operands[0])
    real, imaginary = (load(view.index(view.rank - 1, part)) for part in range(2))
    larger, one = maximum(abs(real), abs(imaginary)), literal(1, view.dtype)
    down, up = (select(larger > 2.0**60, 2.0**-n, select(larger < 2.0**-60, 2.0**n, one)) for n in (90, -90))
    real, imaginary = real * down, imaginary * down
    return context.map(node.output.shape, call("square_root", multiply_add(real, real, imaginary * imaginary)) * up)


@lowers(FourierTransform)
def lower_fourier_transform(context: Context, node: Node, operator: FourierTransform) -> View:
    (x,), axis, length = node.operands, operator.axis, operator.length
    decline_unless(length <= LONGEST, f"only transforms of up to {LONGEST:,} points have kernels")
    view = context.view(x) if x.dtype.itemsize > 2 else context.map(x.shape, context.real(x, x.shape))
    given = dimensions.minimum(x.shape[axis], operator.points_taken)
    view = view.slice(axis, 0, given)
    if operator.one_sided and operator.inverse:  # A frequency also stands for its opposite, if that is another.
        frequencies = np.arange(operator.points_taken)
        weights = View.of_array(np.where(2 * frequencies % length, 2, 1).astype(view.dtype)).slice(0, 0, given)
        while weights.rank < x.rank - axis:
            weights = weights.expand(1)
        view = context.map(view.shape, load(view) * load(weights.broadcast(view.shape)))
    padding = tuple((0, length - given if other == axis else 0) for other in range(x.rank))
    view = context.pad(view, padding, literal(0, view.dtype))

    signals = _Signals(context, view.dtype, x.shape[:axis], x.shape[axis + 1 : -1])
    source = view.transpose(signals.order)
    if operator.one_sided and not operator.inverse and length % 2 == 0:
        spectrum = signals.real_transform(source)
    else:
        spectrum = View.allocate(view.dtype, (*view.shape[:-1], 2))
        signals.transform(source, spectrum.transpose(signals.order), operator.inverse, 1 / length**operator.inverse)
    spectrum = spectrum.region((0,) * x.rank, node.output.shape)
    if spectrum.dtype == x.dtype:
        return spectrum
    return context.map(spectrum.shape, quantized.encode(load(spectrum), x.element, spectrum.shape))


@dataclass(frozen=True)
class _Signals:
    """Signals that are transformed alike, along an axis that lies between those of `before` and `after`."""

    context: Context
    dtype: DType
    before: Shape
    after: Shape

    @property
    def order(self) -> list[int]:
        """From [*before, points, *after, parts] to [points, parts, *before, *after]."""
        axis, last = len(self.before), len(self.before) + len(self.after) + 1
        return [axis, last, *(other for other in range(last) if other != axis)]

    def transform(self, source: View, target: View, inverse: bool = False, scale: float = 1) -> View:
        length = int(source.shape[0])
        radices = _radices(length)
        if not radices:
            return self._convolve_with_chirp(source, target, inverse, scale)
        done = 1
        for radix in radices:
            # There are `done` frequencies of each of radix * left interleaved parts of a signal.
            left = length // (done * radix)
            output = self._planes(length) if left > 1 else target
            exponents = np.outer(np.arange(1, radix), np.arange(done)) * (1 if inverse else -1)
            twiddles = self._table(roots_of_unity(exponents, done * radix)).expand(3) if done > 1 else None
            taken = _split(source, done, radix, left).transpose((1, 3, 0, 2, *range(4, source.rank + 2)))
            given = _split(output, radix, done, left).transpose((0, 3, 1, 2, *range(4, source.rank + 2)))
            self._emit(taken, given, twiddles, inverse, 1 if left > 1 else scale)
            source, done = output, done * radix
        return target

    def real_transform(self, source: View) -> View:
        """[*before, points / 2 + 1, *after, 2], by way of half as many complex numbers: pairs of neighbours."""
        half, axis = int(source.shape[0]) // 2, len(self.before)
        packed = self._planes(half + 1)
        self.transform(_split(source.index(1, 0), half, 2), packed.slice(0, 0, half))
        self.context.write(packed.index(0, half), load(packed.index(0, 0)))
        shape, back = (*self.before, half + 1, *self.after, 2), np.argsort(self.order).tolist()

        def both(part: int) -> list[Expression]:
            plane = packed.slice(1, part, 2, 0)
            return [load(view.transpose(back)) for view in (plane, plane.slice(0, half, half + 1, -1))]

        # With its mirror image's conjugate, the sum is the even samples' spectrum, and the difference the odd ones'.
        (real, mirrored_real), (imaginary, mirrored_imaginary) = both(0), both(1)
        total = select(coordinate(len(shape) - 1).equals(0), real + mirrored_real, imaginary - mirrored_imaginary) * 0.5
        turns = roots_of_unity(-np.arange(half + 1), 2 * half)
        for term, factors in ((real - mirrored_real, -0.5j * turns), (imaginary + mirrored_imaginary, 0.5 * turns)):
            table = self._table(factors[None]).index(0, 0).transpose((1, 0))
            while table.rank < len(shape) - axis:
                table = table.expand(1)
            total = multiply_add(term, load(table.broadcast(shape)), total)
        return self.context.map(shape, total)

    def _convolve_with_chirp(self, source: View, target: View, inverse: bool, scale: float) -> View:
        """Since 2nk = n² + k² - (k - n)², a transform is a convolution, which may be padded to any length."""
        length = int(source.shape[0])
        padded = min(odd << (-(-(2 * length - 1) // odd) - 1).bit_length() for odd in (1, 3, 5))
        chirp = roots_of_unity(np.arange(length, dtype=np.int64) ** 2 * (1 if inverse else -1), 2 * length)
        response = np.fft.fft(np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj())
        signal = self._planes(padded)
        self._multiply(source, chirp, signal.slice(0, 0, length))
        zeros = signal.slice(0, length, padded - length).transpose(self._memory_order)
        self.context.write(zeros, literal(0, self.dtype))
        spectrum = self.transform(signal, self._planes(padded))
        filtered = self._multiply(spectrum, response * scale / padded, self._planes(padded))
        convolved = self.transform(filtered, self._planes(padded), inverse=True)
        return self._multiply(convolved.slice(0, 0, length), chirp, target)

    def _multiply(self, source: View, factors: Array, target: View) -> View:
        """Each point by its factor, as butterflies of one number."""
        taken, given = (view.expand(0).transpose((0, 2, 1, *range(3, view.rank + 1))) for view in (source, target))
        self._emit(taken, given, self._table(factors[None]))
        return target

    def _emit(self, source: View, target: View, twiddles: View | None, inverse: bool = False, scale: float = 1) -> None:
        """The views are [radix, parts, *own, *before, *after], but the twiddles lack the last two groups."""
        first, end = target.rank - len(self.before) - len(self.after), target.rank - len(self.after)
        places = [*range(first, end), *range(2, first), *range(end, target.rank)]
        order = [0, 1, *([axis for axis in places if target.shape[axis] != 1] or places[:1])]
        if twiddles:
            strides = (*twiddles.strides, *(0,) * (target.rank - first))
            twiddles = View(twiddles.buffer, (*twiddles.shape[:2], *target.shape[2:]), strides).transpose(order)
        output, input = target.transpose(order), source.transpose(order)
        self.context.emit(Butterflies(output, result(self.dtype), input, twiddles, inverse, scale))

    @property
    def _memory_order(self) -> list[int]:
        """From [points, parts, *before, *after] to the [*before, parts, points, *after] of `_planes`."""
        end = 2 + len(self.before)
        return [*range(2, end), 1, 0, *range(end, end + len(self.after))]

    def _planes(self, length: int) -> View:
        """Long rows are whole cache lines, and one more, so that they start in different sets."""
        is_long = length > 4 * CACHE_LINE and dimensions.product(self.after) == 1
        pitch = (-(-length // CACHE_LINE) + 1) * CACHE_LINE if is_long else length
        planes = View.allocate(self.dtype, (*self.before, 2, pitch, *self.after))
        return planes.transpose(np.argsort(self._memory_order).tolist()).slice(0, 0, length)

    def _table(self, numbers: Array) -> View:
        """Complex [rows, columns] as [rows, 2, columns]."""
        return View.of_array(np.stack([numbers.real, numbers.imag], 1).astype(self.dtype))


def _split(view: View, *extents: int) -> View:
    """With several axes in place of the first."""
    strides: list[Dimension] = [view.strides[0] * dimensions.product(extents[n + 1 :]) for n in range(len(extents))]
    return replace(view, shape=(*extents, *view.shape[1:]), strides=(*strides, *view.strides[1:]))


def _radices(length: int) -> tuple[int, ...]:
    """One for each pass, or none if the length has too large a prime factor.

    The last radix is the shortest run that earlier passes have for their vectors, and the last pass has the rest of
    the length for its own. So both should fill a vector.
    """
    if length == 1:
        return (1,)
    divisors = [radix for radix in RADICES if length % radix == 0]
    last = max(divisors, key=lambda radix: (min(radix, length // radix, 8), radix % 8 == 0, radix), default=1)
    others = _fewest_radices(length // last, RADICES[-1] if length <= LONGEST_CACHED else LARGEST_STREAMING_RADIX)
    return () if others is None else (*others, last)


def _fewest_radices(length: int, largest: int) -> tuple[int, ...] | None:
    """As even as they can be. Only a prime may exceed `largest`."""
    allowed = [n for n in RADICES if n <= largest or all(n % factor for factor in range(2, n))]

    @functools.cache
    def best(rest: int) -> tuple[int, ...] | None:
        if rest == 1:
            return ()
        splits = ((radix, best(rest // radix)) for radix in allowed if rest % radix == 0)
        found = [(radix, *others) for radix, others in splits if others is not None]
        return min(found, key=lambda radices: (len(radices), sum(radices)), default=None)

    return best(length)
