"""From the files named on the command line to arrays by name."""

from __future__ import annotations

import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ulna import InputError, TensorSpec
from ulna.cli.images import Imaging
from ulna.cli.number_files import read_numbers
from ulna.cli.terminal import note
from ulna.graph.types import is_float
from ulna.records import Array
from ulna.vision.inputs import Stated

_NPY, _NPZ = b"\x93NUMPY", b"PK"
_TEXT = (".txt", ".csv", ".tsv")


@dataclass(frozen=True)
class InputFile:
    path: Path
    name: str | None = None

    @classmethod
    def parse(cls, argument: str) -> InputFile:
        """`PATH` or `NAME=PATH`. Either part may hold an equals sign, so the file that exists decides."""
        named = [cls(Path(argument[sign.end() :]), argument[: sign.start()]) for sign in re.finditer("=", argument)]
        readings = [cls(Path(argument)), *named]
        if not (found := next((reading for reading in readings if reading.path.exists()), None)):
            raise InputError(f"there is no file {readings[-1].path}")
        return found

    def starts_with(self, signature: bytes) -> bool:
        with self.path.open("rb") as file:
            return file.read(len(signature)) == signature

    @property
    def is_image(self) -> bool:
        return not (self.starts_with(_NPY) or self.starts_with(_NPZ) or self.path.suffix.lower() in _TEXT)


def read_inputs(
    files: Sequence[InputFile], specs: Sequence[TensorSpec], imaging: Imaging, stated: Mapping[str, Stated]
) -> dict[str, Array]:
    """What has no name goes to the remaining inputs in order. `stated` is what the model says of each."""
    by_name = {spec.name: spec for spec in specs}
    expected = f"The model takes {', '.join(map(str, specs)) or 'no input'}"
    items = [item for file in files for item in _items(file, len(specs))]
    unclaimed = iter([name for name in by_name if name not in {claimed for claimed, _ in items}])
    arrays = {}
    for name, item in items:
        if name is None and (name := next(unclaimed, None)) is None:
            raise InputError(f"{len(items)} inputs are too many. {expected}")
        if name not in by_name:
            raise InputError(f"there is no input {name!r}. {expected}")
        if name in arrays:
            raise InputError(f"the input {name!r} is given twice")
        spec = by_name[name]
        if not isinstance(item, Path):
            arrays[name] = _fitted(item, spec)
        elif item.suffix.lower() in _TEXT:
            arrays[name] = _fitted(read_numbers(item, spec), spec)
        else:
            arrays[name] = imaging.read(item, spec, stated.get(name))
    return arrays


def _items(file: InputFile, input_count: int) -> list[tuple[str | None, Array | Path]]:
    """The arrays in a NumPy file. Any other file stays a path: how it is read depends on its input."""
    if not (file.starts_with(_NPY) or file.starts_with(_NPZ)):
        return [(file.name, file.path)]
    try:
        with file.path.open("rb") as stream:
            content = np.load(stream)
            members = {"arr_0": content} if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read the arrays in {file.path}: {error}") from error
    if not all(isinstance(member, np.ndarray) for member in members.values()):
        raise InputError(f"{file.path} is a zip file that holds other things than arrays")
    if len(members) == 1 and (file.name is not None or input_count == 1):
        return [(file.name, array) for array in members.values()]
    if file.name is not None:
        if file.name not in members:
            raise InputError(f"{file.path} has no array {file.name!r}, only {list(members)}")
        return [(file.name, members[file.name])]
    return [(None if re.fullmatch(r"arr_\d+", name) else name, array) for name, array in members.items()]


def _fitted(array: Array, spec: TensorSpec) -> Array:
    """Make the conversions that have only one meaning. `Model.run` names whatever else is wrong."""
    if array.ndim == len(spec.shape) - 1 and (spec.shape[0] == 1 or isinstance(spec.shape[0], str)):
        array = array[np.newaxis]
    if array.dtype.kind == "f" and spec.quantization:
        note(f"real values are quantized for the input {spec}")
        return spec.quantize(array)
    if array.dtype.name == spec.dtype.name or (array.dtype.kind == "f" and is_float(spec.dtype)):
        return spec.quantize(array) if is_float(spec.dtype) else array.astype(spec.dtype, copy=False)
    # NumPy gives wide integers to those who chose no type. Narrow ones were chosen, perhaps for another model.
    if array.dtype.kind == "i" and array.dtype.itemsize >= 4 and spec.dtype.kind in "iub":
        if not np.array_equal(narrowed := array.astype(spec.dtype), array):
            raise InputError(f"values from {array.min()} to {array.max()} do not fit the input {spec}")
        return narrowed
    return array


def random_inputs(specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """Seeded noise. Wide integers are usually indices or masks, for which 1 is safe."""
    random = np.random.default_rng(0)
    arrays = {}
    for spec in specs:
        if any(isinstance(extent, str) for extent in spec.shape[1:]):
            raise InputError(f"the size of the input {spec} varies: give it with --shape, or give an input file")
        shape = [1 if isinstance(extent, str) else extent for extent in spec.shape]
        if is_float(spec.dtype):
            values: Array = random.uniform(-1, 1, shape)
        else:
            values = random.integers(0, 256, shape) if spec.quantization or spec.dtype.itemsize == 1 else np.ones(shape)
        arrays[spec.name] = np.asarray(values).astype(spec.dtype)
    return arrays
