"""The kernel of `Separable`."""

from __future__ import annotations

from ulna.backends.opencl.kernels.contraction import convolve, filter_channels
from ulna.backends.opencl.kernels.kernel import LOCAL_BARRIER, MEMBER, MEMBERS, Kernel
from ulna.backends.opencl.kernels.tile import Strip
from ulna.backends.opencl.separable import Separable
from ulna.backends.opencl.tiling import Tiling
from ulna.graph.dimensions import ceiling_divide


def emit_separable(kernel: Kernel, primitive: Separable, tiling: Tiling) -> None:
    """A team filters a few consecutive strips into local memory, in all channels, and then multiplies those pixels.

    Nothing is computed twice, and the sums are those of the two layers' own kernels.
    """
    (lanes, rows, kernel.team), middle = tiling, primitive.depthwise.output
    batch, height, width = middle.shape[:3]
    channels, outputs, in_a_row = int(middle.shape[3]), int(primitive.output.shape[3]), ceiling_divide(width, rows)
    share, strips = primitive.strips(*tiling, kernel.device.scratch_bytes), batch * height * in_a_row
    _, team = kernel.split([], ceiling_divide(strips, share), 1, 0)
    first = kernel.declare("int", f"{team.first} * {share}", "strip")
    count = kernel.declare("int", f"min({kernel.size(strips)} - {first}, {share})", "count")

    def pixel_at(strip: str) -> str:
        line, number = (f"{strip} {operator} {kernel.size(in_a_row)}" for operator in "/%")
        return kernel.declare("int", f"{line} * {kernel.size(width)} + {number} * {rows}", "pixel")

    start, end = pixel_at(first), pixel_at(f"({first} + {count})")
    kernel.hold_locally(middle.buffer, f"{start} * {channels}", share * rows * channels)
    spans = -(-channels // lanes)
    with kernel.loop("item", f"{count} * {spans}", MEMBER, MEMBERS) as item:
        image, y, number = kernel.unravel(f"({first} + {item} / {spans})", (batch, height, in_a_row))
        span = kernel.span(f"({item} % {spans})", channels, lanes, 3)
        filter_channels(kernel, primitive.depthwise, image, y, Strip.of(kernel, number, rows, width), span)
    kernel.line(LOCAL_BARRIER)
    spans = -(-outputs // lanes)
    with kernel.loop("item", f"({end} - {start} + {rows - 1}) / {rows} * {spans}", MEMBER, MEMBERS) as item:
        strip = Strip(f"{start} + {item} / {spans} * {rows}", rows, None if width % rows == 0 else end)
        convolve(kernel, primitive.pointwise, strip, kernel.span(f"({item} % {spans})", outputs, lanes, 3))
