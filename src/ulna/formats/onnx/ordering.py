"""Putting nodes in an order in which they can run. The standard asks for one, but graph editors often break it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ulna.errors import ModelError
from ulna.formats.translation import Layer


def sorted_layers(layers: Sequence[Layer[str]], given: Iterable[str]) -> list[Layer[str]]:
    """The file's order, except that a layer waits for those that compute its inputs. `given` need no layer."""
    unwritten = {name for layer in layers for name in layer.outputs if name}.difference(given)
    waiting: defaultdict[str, list[tuple[Layer[str], set[str]]]] = defaultdict(list)
    ordered: list[Layer[str]] = []
    for layer in layers:
        missing = unwritten.intersection(layer.inputs)
        for name in missing:
            waiting[name].append((layer, missing))
        ready = [] if missing else [layer]
        while ready:
            ordered.append(ready.pop())
            for name in filter(None, ordered[-1].outputs):
                unwritten.discard(name)
                for reader, lacking in waiting.pop(name, ()):
                    lacking.remove(name)
                    if not lacking:
                        ready.append(reader)
    if waiting:
        raise ModelError(f"the nodes form a cycle, so nothing can compute the tensor {min(waiting, key=str)!r}")
    return ordered
