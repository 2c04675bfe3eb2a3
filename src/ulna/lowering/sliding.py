"""Dense layers and transposed convolutions, restated as ordinary convolutions between views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ulna.graph import Dimension
from ulna.graph.dimensions import ceiling_divide, maximum, product
from ulna.lowering.context import Context, decline_unless
from ulna.lowering.expression import literal
from ulna.lowering.views import View
from ulna.ops.linear import Convolution, SumOfProducts, TransposedConvolution
from ulna.ops.windows import Window

_MOST_PHASES = 1024


@dataclass(frozen=True)
class Slide:
    """A convolution from `image` to `output`, both [batch, *space, channels], by some taps of a layer's kernel."""

    image: View
    output: View
    window: Window
    taps: tuple[range, ...]

    def planar(self) -> Slide:
        """With one spatial axis, the same over an image of height 1."""
        window = self.window
        if len(window.size) == 2:
            return self
        window = Window((1, *window.size), (1, *window.strides), (1, *window.dilations), ((0, 0), *window.padding))
        return Slide(self.image.expand(1), self.output.expand(1), window, self.taps)


def slides(context: Context, operator: SumOfProducts, x: View, zero_point: int, output: View) -> Iterator[Slide]:
    """Convolutions that fill a dense output between them. Where no tap reaches, zero is written here."""
    if isinstance(operator, Convolution):
        yield Slide(x, output, operator.window, tuple(map(range, operator.window.size)))
    elif isinstance(operator, TransposedConvolution):
        yield from _phases(context, operator.window, x, zero_point, output)
    else:
        rows = product(x.shape[:-1])
        image, output = (context.reshape(view, (1, rows, 1, view.shape[-1])) for view in (x, output))
        yield Slide(image, output, Window.valid((1, 1)), ())


def leaves_gaps(operator: SumOfProducts) -> bool:
    """Whether `slides` writes zeros itself."""
    if not isinstance(operator, TransposedConvolution):
        return False
    axes = zip(operator.window.size, operator.window.strides, operator.window.dilations, strict=True)
    return any(size < stride or math.gcd(stride, dilation) > 1 for size, stride, dilation in axes)


def _phases(context: Context, window: Window, x: View, zero_point: int, output: View) -> Iterator[Slide]:
    """Outputs that lie a whole number of strides apart are reached by the same taps, from consecutive inputs.

    So each such phase is a convolution of stride 1 by those taps in reverse, and no product with a zero is computed.
    """
    decline_unless(math.prod(window.strides) <= _MOST_PHASES, f"the strides {list(window.strides)} are too large")
    crops = [int(before) for before, _ in window.padding]
    halo: list[tuple[Dimension, Dimension]] = []
    for axis, (crop, span, stride) in enumerate(zip(crops, window.spans, window.strides, strict=True), 1):
        last = (output.shape[axis] - 1 + crop) // stride
        halo.append((max((span - 1 - crop) // stride, 0), maximum(last + 1 - x.shape[axis], 0)))
    padded = context.pad(x, ((0, 0), *halo, (0, 0)), literal(zero_point, x.dtype))
    for phase in itertools.product(*map(range, window.strides)):
        image, part, taps, gaps = padded, output, [], []
        for axis, first in enumerate(phase):
            stride, dilation, position = window.strides[axis], window.dilations[axis], first + crops[axis]
            count = ceiling_divide(output.shape[axis + 1] - first, stride)
            part = part.slice(axis + 1, first, count, stride)
            common = math.gcd(stride, dilation)
            reaching = [tap for tap in range(window.size[axis]) if (position - tap * dilation) % stride == 0]
            if reaching:
                taps.append(range(reaching[-1], -1, -stride // common))
                gaps.append(dilation // common)
                start = halo[axis][0] + (position - reaching[-1] * dilation) // stride
                image = image.slice(axis + 1, start, count + (len(reaching) - 1) * gaps[-1])
        if len(taps) < len(phase):
            context.write(part, literal(0, part.dtype))
        elif product(part.shape) != 0:
            yield Slide(image, part, Window.valid([len(some) for some in taps], dilations=gaps), tuple(taps))


def split_axis(view: View, axis: int, groups: int) -> View:
    """With an axis as two: the group, and the index within it."""
    width = view.shape[axis] // groups
    grouped = view.slice(axis, 0, width).expand(axis, groups)
    return replace(grouped, strides=(*view.strides[:axis], view.strides[axis] * width, *grouped.strides[axis + 1 :]))
