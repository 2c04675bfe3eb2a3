"""Files that a model reads besides its own."""

from __future__ import annotations

from pathlib import Path

from ulna import system
from ulna.errors import ModelError


class ExternalFiles:
    """Finds the files that one model names, and remembers which were read.

    A file must lie in the model's folder: neither `..` nor a link may lead out of it. The one exception is the
    layout of a Hugging Face cache, where the model and its data are links into one other folder.
    """

    def __init__(self, model: Path | None, *, mapped: bool = False) -> None:
        """`model` is None for one that came as bytes.

        A graph's constants share memory with what `read` gives. That is a copy of any file that could be
        overwritten, unless `mapped` promises that the graph is dropped as soon as it is compiled.
        """
        self._model, self.mapped = model, mapped
        self._contents: dict[Path, memoryview] = {}
        self.paths: dict[str, Path] = {}
        """The real path of each file that was read, by the model's name for it."""

    def resolve(self, location: str) -> Path:
        """The real path of a file that the model names."""
        if self._model is None:
            raise ModelError(f"the model keeps data in the file {location!r}, so load it from a path, not from bytes")
        folder, name = self._model.parent, Path(location)
        try:
            path = (folder / name).resolve()
            is_beside_target = ".." not in name.parts and path.parent == self._model.resolve().parent
            if name.is_absolute() or not (is_beside_target or path.is_relative_to(folder.resolve())):
                raise ModelError(f"the external data {location!r} lies outside the model's folder")
            if not path.is_file():
                raise ModelError(f"the external data {location!r} is not a file in {folder}")
        except (OSError, ValueError, RuntimeError) as error:
            raise ModelError(f"cannot read the external data {location!r}: {error}") from error
        return path

    def read(self, location: str) -> memoryview:
        """The content of a file that the model names. Each is opened once."""
        path = self.paths.get(location) or self.resolve(location)
        if path not in self._contents:
            try:
                may_map = self.mapped or not path.stat().st_mode & 0o222
                self._contents[path] = system.map_file(path) if may_map else memoryview(path.read_bytes())
            except (OSError, ValueError) as error:
                raise ModelError(f"cannot read the external data {location!r}: {error}") from error
        self.paths[location] = path
        return self._contents[path]
