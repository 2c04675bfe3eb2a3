"""What every function of the builder shares: where a mistake is reported, and how arguments are read."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ulna.archive import TYPE_NAMES
from ulna.errors import Error, ModelError
from ulna.graph import Attribution, Dimension, Element, Quantization, Source, Symbolic, Value, require
from ulna.graph.dimensions import symbol
from ulna.ops.layouts import normalized_axis
from ulna.records import as_dtype

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_serial_numbers = itertools.count()


class Handle:
    """What users hold in place of a value."""

    _value: Value


def _caller() -> tuple[str, int, int]:
    """The file and line that called into the builder, and the number of steps under way since."""
    frame: Any = inspect.currentframe()
    depth = 0
    while frame.f_globals.get("__name__", "").startswith(__package__):
        depth += frame.f_code.co_qualname == "step.<locals>.attributed"
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, depth


def step(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make what the function builds one layer, named after the caller's line, and each failure a `ulna.Error`."""
    name = function.__name__.strip("_")

    @functools.wraps(function)
    def attributed(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        path, line, depth = _caller()
        if depth > 1:
            return function(*arguments, **keywords)
        attribution = Attribution(Source(f"{os.path.basename(path)}:{line}", name, next(_serial_numbers)))
        try:
            made = function(*arguments, **keywords)
        except (Error, TypeError, ValueError, OverflowError) as error:
            raise ModelError(f"{name}: {error}") from (None if isinstance(error, Error) else error)
        tensors = made if isinstance(made, list | tuple) else [made]
        attribution.of([tensor._value for tensor in tensors if isinstance(tensor, Handle)])
        return made

    return attributed


def named_step(
    name: str, function: Callable[_Arguments, _Result], doc: str | None = None
) -> Callable[_Arguments, _Result]:
    """`step` for a function that a factory made, and that so has no name of its own for errors and `help`."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return step(function)


def warn(message: str) -> None:
    """Warn about the line that is being built."""
    warnings.warn_explicit(message, UserWarning, *_caller()[:2])


@dataclass(frozen=True, eq=False)
class Size:
    """An extent that is known only when the model runs. It does arithmetic, and equals its own name."""

    formula: Symbolic

    def __add__(self, other: Extent) -> int | Size:
        return public_size(self.formula + dimension(other))

    def __sub__(self, other: Extent) -> int | Size:
        return public_size(self.formula - dimension(other))

    def __rsub__(self, other: Extent) -> int | Size:
        return public_size(dimension(other) - self.formula)

    def __mul__(self, other: Extent) -> int | Size:
        return public_size(self.formula * dimension(other))

    def __floordiv__(self, other: Extent) -> int | Size:
        require(other != 0, "a size is divided by zero")
        return public_size(self.formula // dimension(other))

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size | str) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))

    def __repr__(self) -> str:
        return str(self.formula)


Extent: TypeAlias = int | str | Size
Widths: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]]


def public_size(extent: Dimension) -> int | Size:
    return Size(extent) if isinstance(extent, Symbolic) else extent


def dimension(extent: Any) -> Dimension:
    if isinstance(extent, str):
        require(extent.isidentifier(), f"the name of a size must be an identifier, not {extent!r}")
        return symbol(extent)
    return extent.formula if isinstance(extent, Size) else operator.index(extent)


def dimensions(shape: Extent | Iterable[Extent]) -> tuple[Dimension, ...]:
    return tuple(map(dimension, shape if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]))


def integers(numbers: int | Iterable[int], count: int = 1) -> tuple[int, ...]:
    """One number stands for `count` equal ones."""
    return tuple(map(operator.index, numbers if isinstance(numbers, Iterable) else [numbers] * count))


def pairs(widths: Widths, count: int) -> tuple[tuple[int, int], ...]:
    """(before, after) for each of `count` axes, from one number, one pair or a pair each, as in `numpy.pad`."""
    array = np.asarray(widths)
    require(
        array.shape in ((), (2,), (1, 2), (count, 2)) and array.dtype.kind in "iu",
        f"expected one number, one pair or {count} pairs (before, after), not {widths!r}",
    )
    return tuple((before, after) for before, after in np.broadcast_to(array, (count, 2)).tolist())


def axis_of(x: Value, axis: int) -> int:
    return normalized_axis(operator.index(axis), x.rank)


def one_of(choices: dict[str, _Result], name: str) -> _Result:
    require(name in choices, f"{name!r} is none of {', '.join(map(repr, choices))}")
    return choices[name]


def element(dtype: DTypeLike, quantization: Quantization | None = None) -> Element:
    require(isinstance(quantization, Quantization | None), f"{quantization!r} is not a ulna.Quantization")
    resolved = as_dtype(dtype)
    require(resolved.name in TYPE_NAMES and resolved.kind != "c", f"a tensor cannot be of type {resolved}")
    return Element(as_dtype(resolved.name), quantization)


def result(x: Value, quantization: Quantization | None, *, keeps_range: bool = False) -> Element:
    """The output's type. A guess at the range of a quantized result would saturate silently, so none is made."""
    if quantization is None:
        require(keeps_range or not x.element.quantization, "a quantized result needs `quantization=`")
        return x.element
    require(x.element.quantization, f"`quantization=` needs a quantized input, not {x.dtype}: see Tensor.quantize")
    return element(x.dtype, quantization)
