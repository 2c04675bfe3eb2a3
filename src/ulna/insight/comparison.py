"""`ulna.compare`: where two ways of running a model first part."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ulna.errors import Error
from ulna.insight.peers import PEERS, run_peer
from ulna.insight.watching import LayerOutput, WatchedModel
from ulna.loading import load, origin_of
from ulna.records import Array
from ulna.runtime import Model
from ulna.runtime.model import named_inputs


@dataclass(frozen=True)
class Difference:
    tensor: str
    layer: str
    operator: str
    unit: str
    """"steps" for integers, quantized or not. Otherwise "relative", to the other side's largest finite magnitude."""
    max_error: float
    """Infinite if the shapes differ, or if only one side has a NaN or an infinity somewhere."""
    mean_error: float
    differing: int
    """How many elements are not equal."""
    size: int
    diverges: bool
    problem: str | None = None
    """Why the elements could not be compared."""


@dataclass(frozen=True)
class Comparison:
    backends: tuple[str, ...]
    against: str
    layers: tuple[Difference, ...]
    """From a twin of the model that keeps every tensor, and so fuses no layers."""
    outputs: tuple[Difference, ...]
    """From the model as it was loaded."""

    @property
    def first_divergence(self) -> Difference | None:
        return next((entry for entry in (*self.layers, *self.outputs) if entry.diverges), None)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"first_divergence": self.first_divergence and asdict(self.first_divergence)}


def compare(
    model: Model,
    inputs: Mapping[str, ArrayLike] | ArrayLike,
    against: str | Sequence[str] = "reference",
    *,
    steps: int = 0,
    tolerance: float = 1e-4,
) -> Comparison:
    """Run a model and another side on the same inputs, both from fresh state, and measure each layer's error.

    Args:
        model: It is neither run nor changed.
        inputs: As for `Model.run`.
        against: A backend or a list of them; "litert" for LiteRT's reference kernels, "litert-optimized" for its
            built-in fast ones; or "onnxruntime".
        steps: The largest error of an integer tensor that is no divergence.
        tolerance: The same for any other, as a share of its largest magnitude.
    """
    for name, limit in (("steps", steps), ("tolerance", tolerance)):
        if not (isinstance(limit, Real) and float(limit) >= 0):
            raise Error(f"{name} must be a number that is not negative, not {limit!r}")
    origin, arrays = origin_of(model), named_inputs(model, inputs)
    ours: list[LayerOutput] = []
    seed = origin.options["seed"] or 0  # Both sides must draw the same random numbers.
    watched = WatchedModel(model, ours.append, seed=seed)
    if isinstance(against, str) and against in PEERS:
        watched.run(arrays)
        theirs = run_peer(against, origin, arrays, watched.tensors, [spec.name for spec in model.outputs])
    else:
        against = [against] if isinstance(against, str) else against
        kept: dict[str, Array] = {}
        other = WatchedModel(
            model, lambda seen: kept.update({seen.name: seen.data}), backends=against, float16=False, seed=seed
        )
        watched.run(arrays)
        theirs = other.run(arrays) | kept
        against = ",".join(against)
    with load(origin.source, **{**origin.options, "seed": seed}) as fresh:
        results = fresh.run(arrays)
    writers = {output.name: (output.layer, output.operator) for output in ours}
    outputs = [LayerOutput(name, *writers.get(name, ("", "")), results[name], None) for name in results]

    def differences(tensors: Sequence[LayerOutput]) -> tuple[Difference, ...]:
        return tuple(_difference(own, theirs[own.name], steps, tolerance) for own in tensors if own.name in theirs)

    return Comparison(tuple(origin.options["backends"]), against, differences(ours), differences(outputs))


def _difference(own: LayerOutput, other: Array, steps: int, tolerance: float) -> Difference:
    array, is_integer = own.data, own.data.dtype.kind in "iub"
    heading = own.name, own.layer, own.operator, "steps" if is_integer else "relative"
    if array.dtype != other.dtype or array.shape != other.shape:
        problem = f"{array.dtype}{list(array.shape)} against {other.dtype}{list(other.shape)}"
        return Difference(*heading, math.inf, math.inf, array.size, array.size, True, problem)
    errors = _integer_errors(array.ravel(), other.ravel()) if is_integer else _real_errors(array.ravel(), other.ravel())
    largest, mean = errors.max(initial=0).item(), errors.mean().item() if errors.size else 0.0
    diverges = largest > (steps if is_integer else tolerance)
    return Difference(*heading, largest, mean, int(np.count_nonzero(errors)), array.size, diverges)


def _integer_errors(own: Array, other: Array) -> Array:
    """Exact for 64 bits too: the difference wraps into an unsigned type, where it always fits."""
    return np.maximum(own, other).astype(np.uint64) - np.minimum(own, other).astype(np.uint64)


def _real_errors(own: Array, other: Array) -> Array:
    own, other = (array.astype(np.complex128 if array.dtype.kind == "c" else np.float64) for array in (own, other))
    scale = np.abs(other[np.isfinite(other)]).max(initial=0) or 1.0
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(own - other) / scale, nan=np.inf, posinf=np.inf)
    return np.where((own == other) | (np.isnan(own) & np.isnan(other)), 0.0, errors)
