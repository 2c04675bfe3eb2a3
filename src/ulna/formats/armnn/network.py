"""An Arm NN network as plain data, whether it was read from a file or built through Arm NN's interface."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ulna.graph import Element, Quantization, TensorType
from ulna.graph.dimensions import symbol
from ulna.records import Array, as_dtype

Slot: TypeAlias = tuple[int, int]
"""An output: the number of its layer, and its position there."""


class TensorInfo(NamedTuple):
    element: Element
    shape: tuple[int | None, ...] | None
    """None stands for what is left to inference: one extent, or the whole shape."""

    def as_type(self, name: str | None = None) -> TensorType:
        """With a symbol for each open extent, named after the tensor if that has a name."""
        extents = enumerate((None,) if self.shape is None else self.shape)
        return self.element.of_shape(symbol(name and f"{name}_{axis}") if n is None else n for axis, n in extents)


class ArmnnLayer(NamedTuple):
    """Names are those of Arm NN's C++ interface, less the `m_`. It holds nothing that `records` cannot store."""

    type: str
    name: str
    descriptor: dict[str, Any]
    """An enumeration's member is its name. Input and Output layers have a `BindingId`."""
    members: dict[str, tuple[Element, Array]]
    """The constants that the layer holds. Depthwise weights are [1, H, W, I * M]."""
    inputs: tuple[Slot, ...]
    overrides: tuple[TensorInfo | None, ...]
    """For each input, how the layer sees it, if that differs from how its producer does."""
    outputs: tuple[TensorInfo, ...]

    @classmethod
    def restored(cls, fields: Sequence[Any]) -> ArmnnLayer:
        """From the plain tuples that `records` gives back."""
        layer = cls(*fields)
        overrides = tuple(TensorInfo(*info) if info else None for info in layer.overrides)
        return layer._replace(overrides=overrides, outputs=tuple(TensorInfo(*info) for info in layer.outputs))


class Network(NamedTuple):
    layers: dict[int, ArmnnLayer]
    inputs: Sequence[int]
    """The numbers of the Input layers, in order."""
    outputs: Sequence[int]


def element(dtype: str, scales: Sequence[float], offset: int, axis: int | None = None) -> Element:
    """Every Arm NN tensor has a scale, which is 0 or 1 if nobody set it. On int32 it matters only to a bias."""
    quantized = dtype in ("uint8", "int8", "int16") or (dtype == "int32" and list(scales) not in ([0], [1]))
    if not quantized:
        return Element(as_dtype(dtype))
    unset = 1.0 if len(scales) == 1 else float(np.finfo(np.float32).tiny)
    return Element(as_dtype(dtype), Quantization([scale or unset for scale in scales], offset, axis))
