"""Inputs whose sizes change from run to run, drawn from ranges that the user gives."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ulna import InputError, TensorSpec
from ulna.cli.inputs import random_inputs
from ulna.records import Array

_RANGE = r"\d{1,9}(?::\d{1,9})?"


def varying_noise(specs: Sequence[TensorSpec], texts: Sequence[str]) -> Iterator[dict[str, Array]]:
    """Each text is `AXIS=LOW:HIGH` or `INPUT=1,LOW:HIGH`. Axes of one name have one size, and the draws are seeded."""
    axes = {
        spec.name: [f"{spec.name}:{axis}" if axis in spec.open_axes else n for axis, n in enumerate(spec.shape)]
        for spec in specs
    }
    names = [name for name in dict.fromkeys(n for spec in specs for n in spec.shape) if isinstance(name, str)]
    ranges: dict[int | str, tuple[int, int]] = {}
    for text in texts:
        if not (match := re.fullmatch(rf"(.+)=({_RANGE}(?:,{_RANGE})*)", text, re.DOTALL)):
            raise InputError(f"{text!r} is not a name with ranges of sizes, such as length=4:80 or x=1,3,64:512,64:512")
        name, ends = match[1], [(int(p.split(":")[0]), int(p.split(":")[-1])) for p in match[2].split(",")]
        if name not in names and name not in axes:
            raise InputError(f"there is no axis or input {name!r}; the axes are {names} and the inputs {list(axes)}")
        own: Sequence[int | str] = [name] if name in names and len(ends) == 1 else axes.get(name, ())
        pairs = list(zip(own, ends, strict=False))
        if len(own) != len(ends) or any(a > b or (isinstance(n, int) and (a, b) != (n, n)) for n, (a, b) in pairs):
            raise InputError(f"{text!r} does not fit the model, which takes {', '.join(map(str, specs))}")
        ranges.update(pairs)

    random = np.random.default_rng(0)
    while True:
        drawn = {axis: int(random.integers(low, high + 1)) for axis, (low, high) in ranges.items()}
        shapes = ([drawn.get(axis, n) for axis, n in zip(axes[spec.name], spec.shape, strict=True)] for spec in specs)
        yield random_inputs([replace(spec, shape=tuple(shape)) for spec, shape in zip(specs, shapes, strict=True)])
