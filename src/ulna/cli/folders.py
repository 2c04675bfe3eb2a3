"""A folder of inputs, and a folder of the same shape for their results."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from ulna import Error, InputError, formats


def files_in(folder: Path) -> list[Path]:
    """At any depth and sorted, without hidden ones. What cannot be opened is listed too, so that it is reported."""
    found: list[Path] = []
    for root, folders, names in os.walk(folder, onerror=lambda error: found.append(Path(error.filename))):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(root, name) for name in names if not name.startswith("."))
        found.extend(path for path in paths if os.path.isfile(path) or not os.path.exists(path))
    if not found:
        raise InputError(f"there are no files in {folder}")
    return sorted(found)


def result_paths(
    folder: Path, paths: list[Path], output: Path, model: Path, others: Iterable[Path | None], suffix: str
) -> dict[Path, Path]:
    """Where each file's result goes. The whole name is kept, since a.png and a.jpg may both be there."""
    if output.suffix.lower() in (suffix, ".png") or (output.exists() and not output.is_dir()):
        raise Error(f"each file in {folder} gets a {suffix} file of its own, so {output} must be a folder")
    if output.resolve().is_relative_to(folder.resolve()):
        raise Error(f"{output} lies within {folder}, where the next run would take the results for inputs")
    results = {path: output / f"{path.relative_to(folder)}{suffix}" for path in paths}
    read = {os.path.realpath(path) for path in (*paths, *others, *formats.files_of(model)) if path}
    if clash := next((result for result in results.values() if os.path.realpath(result) in read), None):
        raise Error(f"will not write over {clash}, which this command reads")
    return results
