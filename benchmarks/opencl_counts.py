"""Count the launches of `opencl` for some models, and the bytes that they move. No kernel is built or run.

A launch moves each tensor that it reads or writes once, whatever the caches do. Weights are counted apart.
"""

import argparse
import functools
import math
from pathlib import Path

from ulna.backends.opencl import devices
from ulna.backends.opencl.compiler import LoweredGraph
from ulna.backends.opencl.tiling import guess
from ulna.compiler.sources import import_graph, read_source
from ulna.lowering.routine import tasks
from ulna.lowering.safety import accesses
from ulna.passes import optimize


def bytes_moved(primitive):
    """Views of one buffer may overlap, and a gather may reach all of it."""
    reached = {}
    for view in {primitive.output, *primitive.reads()}:
        if view.buffer.data is None:
            elements = math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride)
            reached[view.buffer] = min(reached.get(view.buffer, 0) + elements, view.buffer.size)
    gathered = {access.view.buffer for access in accesses(primitive) if access.extents}
    return sum((b.size if b in gathered else elements) * b.dtype.itemsize for b, elements in reached.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="with fixed shapes, and only layers that opencl takes")
    parser.add_argument("--device")
    parser.add_argument("--launches", action="store_true", help="also list them")
    options = parser.parse_args()
    device = devices.choose(options.device)
    print("| Model | Launches | Kernels | Tensors moved, MB | Weights, MB |\n|---|---|---|---|---|")
    for path in options.models:
        lowered = LoweredGraph(optimize(import_graph(*read_source(path), {}, None)), device)
        plan = lowered.plan(functools.partial(guess, device=device, sizes=lowered.sizes))
        moved = sum(bytes_moved(task.primitive) for task in tasks(lowered.work))
        weights = sum(block.content.size for block in plan.blocks if block.content is not None)
        kernels = len({launch.kernel for launch in plan.launches})
        print(f"| {path.stem} | {len(plan.launches)} | {kernels} | {moved / 1e6:.1f} | {weights / 1e6:.1f} |")
        for launch in plan.launches if options.launches else ():
            print(f"    {launch.description}: {launch.items} {'teams' if launch.in_teams else 'items'}, {launch.group}")


if __name__ == "__main__":
    main()
