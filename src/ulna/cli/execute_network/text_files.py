"""ExecuteNetwork's text files: one flat tensor each, in its stored type."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ulna import Error, InputError, TensorSpec, archive
from ulna.cli.files import read_text
from ulna.graph.types import is_float
from ulna.records import Array
from ulna.text import printable

_TYPE_NAMES = {"uint8": "QAsymmU8", "int8": "QAsymmS8", "int16": "QSymmS16", "int32": "Signed32"}
_TYPE_NAMES |= {"int64": "Signed64", "bool": "Boolean", "bfloat16": "BFloat16"}


def read_feeds(inputs: Sequence[TensorSpec], paths: Sequence[Path]) -> list[dict[str, Array]]:
    """One set of inputs for each set of files, or one of zeros."""
    if not paths:
        return [{spec.name: np.zeros(tuple(map(int, spec.shape)), spec.dtype) for spec in inputs}]
    if not inputs or len(paths) % len(inputs):
        raise InputError(f"{len(paths)} file(s) are not whole sets for the model's {len(inputs)} input(s)")
    return [
        {spec.name: read_tensor(paths[start + position], spec) for position, spec in enumerate(inputs)}
        for start in range(0, len(paths), len(inputs))
    ]


def read_tensor(path: Path, spec: TensorSpec) -> Array:
    """An output file's heading is skipped. The result is flat if the tensor's shape is open."""
    words = re.findall(r"[^\s,:]+", re.sub(r"\A.*, [A-Z]\w+ : ", "", read_text(path)))
    try:
        with np.errstate(over="ignore"):
            array = np.array(list(map(float if is_float(spec.dtype) else _integer, words)), spec.dtype)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} must hold stored values of {spec}: {error}") from error
    shape = [extent for extent in spec.shape if isinstance(extent, int)]
    if len(shape) < len(spec.shape):
        return array
    if array.size != math.prod(shape):
        raise InputError(f"{path} has {array.size} numbers, but {spec} needs {math.prod(shape)}")
    return array.reshape(shape)


def _integer(word: str) -> int:
    """NumPy's `savetxt` writes even integers as floats."""
    return int(number) if not word.lstrip("+-").isdecimal() and (number := float(word)).is_integer() else int(word)


def values(array: Array) -> str:
    """For the console, with floats to six decimals."""
    return " ".join(f"{float(value):f}" if is_float(array.dtype) else str(int(value)) for value in array.flat)


def write_tensor(path: Path, spec: TensorSpec, array: Array) -> None:
    """Floats get all their digits, so that a later comparison with the file finds no difference that is not there."""
    type_name = _TYPE_NAMES.get(spec.dtype.name, spec.dtype.name.capitalize())
    words = array.flat if is_float(array.dtype) else map(int, array.flat)
    try:
        with archive.replacing(path, durable=False) as file:
            file.write(f"{printable(spec.name)}, {type_name} : {''.join(f'{word!s} ' for word in words)}".encode())
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
