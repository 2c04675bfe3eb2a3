"""Finding a model file's entry in the cache, and making it. Only that imports the compiler."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ulna import cache, limits, system
from ulna.backends import Backend
from ulna.errors import ModelError
from ulna.runtime import artifact

_LARGE_BYTES = 16 << 20


def identity(backends: Iterable[Backend]) -> list[tuple[str, object, str | None]]:
    """All that the backends' answers depend on."""
    return [(backend.name, backend.options, backend.fingerprint()) for backend in backends]


class Entry:
    """A model's place in the cache. It holds the compiled model, and a digest of each other file that this read."""

    def __init__(self, source: Any, options: Mapping[str, Any], backends: Sequence[Backend]) -> None:
        self._options, self._backends = options, backends
        self.path = Path(source) if isinstance(source, str | os.PathLike) and os.path.isfile(source) else None
        if self.path:
            with _reading(self.path):
                self.stamp, self._digest = system.file_stamp(self.path), cache.content_digest(self.path)
        elif type(source) is bytes:
            self.data = source
        else:
            from ulna.compiler.sources import read_source

            self.data = bytes(read_source(source)[0])
        choices = [options[name] for name in ("shapes", "signature", "extra_outputs", "carry")]
        settings = identity(backends)
        self._key = cache.key(
            cache.bytes_digest(self.data) if not self.path else self._digest,
            repr((settings, choices, limits.in_force())),
        )
        self._has_plugin = any(fingerprint is None for _, _, fingerprint in settings)

    def fetch(self) -> artifact.Artifact | None:
        found = None if self._has_plugin else cache.open_entry(self._key)
        return found if found and self._digests(found.item[1]) == found.item[1] else None

    def build(self) -> artifact.Artifact:
        is_collecting = gc.isenabled()
        gc.disable()  # Nearly all that is made lives to the end, and searching it takes up to a sixth of the time.
        try:
            built = self._compile()
        finally:
            if is_collecting:
                gc.enable()
        if len(built.constants) > _LARGE_BYTES:
            gc.collect()  # A graph has cycles, through which it would hold the source's pages during the first runs.
        return built

    def _compile(self) -> artifact.Artifact:
        from ulna.compiler.models import Network
        from ulna.compiler.sources import read_source
        from ulna.formats.external import ExternalFiles

        options, carry = self._options, self._options["carry"]
        # What goes through an artifact keeps no view of the file, so the file need not be copied first.
        external = ExternalFiles(self.path, mapped=not self._has_plugin)
        data, _ = read_source(self.path or self.data)
        network = Network.read(
            data, self.path, options["shapes"], options["signature"], options["extra_outputs"], external
        )
        others = self._digests(external.paths)

        def is_current() -> bool:
            is_same = not self.path or cache.content_digest(self.path) == self._digest
            return is_same and self._digests(external.paths) == others

        if self._has_plugin:
            from ulna.compiler.beside_plugins import fetch_or_build

            return fetch_or_build(network, self._backends, carry, self._key, others, is_current)
        return cache.build(self._key, lambda pool: (network.compiled(self._backends, pool, carry), others), is_current)

    def _digests(self, locations: Iterable[str]) -> dict[str, str]:
        digests = {}
        for location in locations:
            from ulna.formats.external import ExternalFiles

            with _reading(path := ExternalFiles(self.path).resolve(location)):
                digests[location] = cache.content_digest(path)
        return digests


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
