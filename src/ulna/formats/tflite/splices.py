"""Finding where a converter wrote "replace row i" as two slices and a concatenation, as in a recurrent loop.

The slices' sizes depend on i, so on their own they would be translated again for every step. Together they
keep the tensor's shape, and `rows.slicing.splice` makes one scatter of them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ulna.formats.translation import Layer


def join_splices(layers: Sequence[Layer[int]], outputs: Sequence[int]) -> tuple[list[Layer[int]], set[int | None]]:
    """The layers without such slices, and the positions in the file of the concatenations that absorbed them.

    Those now take the three inputs of the first slice, the new rows, and the three inputs of the second.
    """
    reads = Counter([*outputs, *(key for layer in layers for key in layer.inputs)])
    slices = {
        layer.outputs[0]: layer
        for layer in layers
        if layer.source.operator == "SLICE" and len(layer.inputs) == 3 and [reads[key] for key in layer.outputs] == [1]
    }
    joined: dict[int | None, Layer[int]] = {}
    absorbed: set[int | None] = set()
    for layer in layers:
        if layer.source.operator == "CONCATENATION" and len(layer.inputs) == 3:
            head, rows, tail = slices.get(layer.inputs[0]), layer.inputs[1], slices.get(layer.inputs[2])
            if head and tail and head.inputs[0] == tail.inputs[0]:
                joined[layer.source.index] = replace(layer, inputs=[*head.inputs, rows, *tail.inputs])
                absorbed |= {head.source.index, tail.source.index}
    return [joined.get(layer.source.index, layer) for layer in layers if layer.source.index not in absorbed], set(
        joined
    )
