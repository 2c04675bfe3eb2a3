"""The user's samples: checked, kept on disk, and divided into those that calibrate and those that judge."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ulna.errors import InputError
from ulna.graph.types import is_float
from ulna.records import Array

FEWEST = 8
MOST = 256
"""Ranges have settled long before this. Of more samples, so many are drawn at random."""
_HELD_BACK_SHARE = 4
_OUTLIER_RATIO = 5
"""A sample is an outlier if its largest number is this many times what four samples in five stay within."""

T = TypeVar("T")


class SampleError(InputError):
    def __init__(self, position: int, problem: str) -> None:
        super().__init__(position, problem)
        self.position, self.problem = position, problem

    def __str__(self) -> str:
        return f"sample {self.position + 1}: {self.problem}"


@dataclass(frozen=True)
class Sample:
    path: Path
    position: int
    """Among all that the user gave."""
    peaks: tuple[float, ...]
    """The largest magnitude in each float input."""
    digest: bytes

    def arrays(self) -> list[Array]:
        """One for each input."""
        with np.load(self.path) as stored:
            return list(stored.values())


@dataclass(frozen=True)
class Samples:
    calibrating: Sequence[Sample]
    held_back: Sequence[Sample]
    outliers: Sequence[int]
    """The positions of those that are left out."""


def gather(given: Iterable[Any], checked: Callable[[Any], Mapping[str, Array]], folder: Path) -> Samples:
    """Go through the samples once. `checked` gives one's arrays in the order of the model's inputs."""
    if isinstance(given, str | bytes | Path | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"samples must be a list of what `Model.run` takes, not a {type(given).__name__}")
    random = np.random.default_rng(0)
    kept: dict[int, Sample] = {}
    count = 0
    for count, sample in enumerate(given, 1):
        try:
            arrays = checked(sample)
            _require_finite(arrays)
        except InputError as error:
            raise SampleError(count - 1, str(error)) from error
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).digest()
        if any(digest == other.digest for other in kept.values()):  # A copy would let the model judge itself.
            continue
        if (slot := len(kept) if len(kept) < MOST else int(random.integers(count))) < MOST:
            peaks = tuple(float(np.abs(array).max(initial=0)) for array in arrays.values() if is_float(array.dtype))
            kept[slot] = Sample(folder / f"{slot}.npz", count - 1, peaks, digest)
            np.savez(kept[slot].path, *arrays.values())
    samples = sorted(kept.values(), key=lambda sample: sample.position)
    _require_variety(samples, count)
    peaks_of = np.array([sample.peaks for sample in samples])
    usual = np.quantile(peaks_of, 0.8, axis=0, method="lower")
    is_outlier = ((peaks_of > _OUTLIER_RATIO * usual) & (usual > 0)).any(1)
    typical = [sample for sample, outlier in zip(samples, is_outlier, strict=True) if not outlier]
    held_back = typical[_HELD_BACK_SHARE - 1 :: _HELD_BACK_SHARE] or typical[-1:]
    outliers = [sample.position for sample in samples if sample not in typical]
    return Samples([sample for sample in typical if sample not in held_back], held_back, outliers)


def _require_finite(arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        if is_float(array.dtype) and not np.isfinite(array).all():
            raise InputError(f"the input {name!r} holds values that are not finite (NaN or infinity)")


def _require_variety(samples: Sequence[Sample], count: int) -> None:
    advice = f"give at least {FEWEST} different samples, and better 32 or more, like those that the model will meet"
    if count < FEWEST:
        raise InputError(f"too few samples ({count}): {advice}")
    if len(samples) == 1:
        raise InputError(f"the samples are constant, all {count} the same: {advice}")
    if len(samples) < FEWEST:
        raise InputError(f"too few of the {count} samples differ ({len(samples)}): {advice}")
    if all(map(_is_flat, samples)):
        raise InputError(f"each sample is constant, one value throughout: {advice}")


def _is_flat(sample: Sample) -> bool:
    arrays = [array for array in sample.arrays() if array.size > 1]
    return bool(arrays) and all(array.min() == array.max() for array in arrays)


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many, evenly spaced."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]
