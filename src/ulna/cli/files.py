"""Reading text and writing results, with the care that a user's files deserve."""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ulna import Error, InputError, archive, formats
from ulna.records import Array


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it with that encoding") from error


def checked_destination(path: Path, model: Path | None, others: Iterable[Path | None] = ()) -> Path:
    """Where to write `path`, which must not be a file that the command reads. Call it before the work is done."""
    return archive.checked_destination(path, itertools.chain(others, formats.files_of(model)))


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write a .npz file atomically. `np.savez` would take some tensors' names for its own keywords."""
    try:
        with archive.replacing(path) as file, zipfile.ZipFile(file, "w") as bundle:
            for name, array in arrays.items():
                with bundle.open(f"{name}.npy", "w", force_zip64=True) as member:
                    # The .npy format has no name for bfloat16.
                    np.save(member, array.astype(np.float32) if array.dtype.name == "bfloat16" else array)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
