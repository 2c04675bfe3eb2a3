"""`ulna.watch`: a model that shows what each layer gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import Error
from ulna.formats.listing import NamedTensor
from ulna.graph import Element, Quantization
from ulna.insight.layers import Imported, label
from ulna.loading import load, origin_of
from ulna.records import Array
from ulna.runtime import Model


@dataclass(frozen=True, eq=False)
class LayerOutput:
    name: str
    """The tensor's."""
    layer: str
    operator: str
    data: Array
    """In its stored type. It may be kept."""
    quantization: Quantization | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def real(self) -> Array:
        return Element(self.data.dtype, self.quantization).decode(self.data)

    @property
    def min(self) -> float:
        """Of the real values, or of complex ones' magnitudes. NaN if any is NaN, or if there are none."""
        return self._extreme(np.min)

    @property
    def max(self) -> float:
        return self._extreme(np.max)

    def _extreme(self, choose: Callable[[Array], Any]) -> float:
        real = self.real
        return float(choose(np.abs(real) if real.dtype.kind == "c" else real)) if real.size else float("nan")


class WatchedModel:
    """Runs as the model that it was made from does, with state of its own."""

    def __init__(self, model: Model, callback: Callable[[LayerOutput], object], **options: Any) -> None:
        """`options` replace those that the model was loaded with."""
        origin = origin_of(model)
        self.inputs, self.outputs, self._callback = model.inputs, model.outputs, callback
        self.tensors: Sequence[NamedTensor] = Imported.again(origin).computable_tensors()

        def keeping(names: Sequence[str]) -> Model:
            names = [*origin.options["extra_outputs"], *names]
            return load(origin.source, **{**origin.options, **options, "extra_outputs": names})

        self._twins = [keeping([tensor.name for tensor in self.tensors])]
        self._specs = {spec.name: spec for spec in self._twins[0].outputs}
        # Float layers between a dequantization and a quantization merge with both, unless their results are
        # asked for. So the integers, and the outputs, come from a twin that asks for no float.
        codes = [tensor.name for tensor in self.tensors if self._specs[tensor.name].dtype.kind in "iu"]
        if 0 < len(codes) < len(self.tensors):
            self._twins.append(keeping(codes))

    def run(self, inputs: Mapping[str, ArrayLike] | ArrayLike) -> dict[str, Array]:
        arrays = {name: array for twin in self._twins for name, array in twin.run(inputs).items()}
        outputs = {spec.name: arrays[spec.name].copy() for spec in self.outputs}
        for tensor in self.tensors:
            name, layer = tensor.name, tensor.layer
            self._callback(
                LayerOutput(name, label(layer), layer.operator, arrays[name], self._specs[name].quantization)
            )
        return outputs

    def reset(self) -> None:
        for twin in self._twins:
            twin.reset()


def watch(model: Model, callback: Callable[[LayerOutput], object]) -> WatchedModel:
    """A twin of the model whose `run` ends by calling `callback` for each tensor that a layer wrote, in order."""
    if not callable(callback):
        raise Error(f"callback must be a function that takes one layer's output, not {callback!r}")
    return WatchedModel(model, callback)
