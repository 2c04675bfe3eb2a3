"""The Arm NN importer. `file` reads a flatbuffer into a `Network`; `translate` needs only the latter."""

from __future__ import annotations

from ulna.errors import Error
from ulna.formats import Shapes
from ulna.formats.armnn.file import read_network
from ulna.formats.armnn.translator import resume, translate
from ulna.formats.external import ExternalFiles
from ulna.formats.listing import Listing
from ulna.graph import Graph

__all__ = ["read", "resume", "translate"]


def read(
    data: memoryview, *, shapes: Shapes, signature: str | None, external: ExternalFiles, listing: Listing | None = None
) -> Graph:
    if signature is not None:
        raise Error("an .armnn file has no signatures")
    return translate(read_network(data), shapes, listing)
