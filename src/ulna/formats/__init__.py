"""Importers. Each ends its framework's quirks, and loads only when a file of its kind arrives."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias, cast

from ulna import archive, system
from ulna.errors import ModelError
from ulna.graph import Dimension, Graph, Shape, Symbolic, TensorType, Value
from ulna.graph.metadata import Metadata

if TYPE_CHECKING:
    from ulna.formats.external import ExternalFiles
    from ulna.formats.listing import Listing
    from ulna.ops.control import Deferred

Shapes: TypeAlias = Mapping[str, Sequence[Dimension]]


class Importer(Protocol):
    """What the package of each format offers."""

    def read(
        self,
        data: memoryview,
        *,
        shapes: Shapes,
        signature: str | None,
        external: ExternalFiles,
        listing: Listing | None = None,
    ) -> Graph:
        """The model in data. `shapes` overrides inputs' shapes; `external` gives the files that it names.

        A `listing` is filled with the layers and tensors of the main graph.
        """

    def read_metadata(self, data: memoryview) -> Metadata:
        """What the model says about its own use. Only a format in `_METADATA_MARKS` has this."""

    def data_files(self, data: memoryview) -> list[str]:
        """The other files that the model names. Only ONNX and TFLite have this."""

    def open_shapes(self, data: memoryview, signature: str | None) -> dict[str, Shape]:
        """Only TFLite and Ulna's own format have this."""

    def optional_inputs(self, data: memoryview) -> dict[str, TensorType]:
        """Only ONNX has this."""

    def resume(self, deferred: Deferred, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of layers that this importer put off, now that their inputs are known."""


_MISTAKES = {
    rb"\x89Ulna compiled": (
        "this file holds machine code from `ulna compile`: if you trust it as a program, open it with "
        "ulna.load_compiled, or pass --compiled"
    ),
    rb"\Z": "the file is empty",
    rb"version https://git-lfs": "this is a Git LFS pointer, not the model that it stands for: run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)": (
        "this is an HTML page, not a model: the download saved a web page, so look there for a link to the raw file"
    ),
    rb"PK(\x03\x04|\x05\x06)": "this is a zip archive, not a model: unpack it, or export it to TFLite or ONNX",
    rb"\x1f\x8b\x08": "this is gzip data, not a model: decompress it first",
    rb"(?s).{4}ORTM": "this is ONNX Runtime's own .ort format: load the .onnx file that it was converted from",
    rb"\x89HDF": "this is an HDF5 file: export the Keras model to TFLite or ONNX",
}
"""What people pass in place of a model, by how it begins."""

# A protocol buffer has no signature, but writers go by field number: the IR version, else the producer or the graph.
_ONNX = rb"\x08[^\x00]|\x12|\x3a"
_SHORTEST_MODEL = 32
_METADATA_MARKS = {"tflite": rb"TFLITE_METADATA|metadata\.json", "onnx": rb"Ultralytics", "ulna": rb""}
"""Looking for these first spares most models the import of their reader."""


def identify(data: memoryview) -> str:
    """The name of the package that reads this content."""
    head = bytes(data[:512])
    if head[4:8] == b"TFL3":
        return "tflite"
    if archive.is_archive(data):
        return "ulna"
    for pattern, message in _MISTAKES.items():
        if re.match(pattern, head):
            raise ModelError(message)
    if head[4:8] == b"ARMN" or _has_armnn_root(data):
        return "armnn"
    if re.match(_ONNX, head) and head[2:4] != b"\0\0":
        return "onnx"
    if len(data) < _SHORTEST_MODEL:
        raise ModelError(f"{len(data)} bytes are too few for a model: the file may have been cut short")
    raise ModelError("this is not a TFLite, ONNX, Arm NN or Ulna model, or its first bytes are damaged")


def _has_armnn_root(data: memoryview) -> bool:
    """Arm NN omits its file identifier, so look for a flatbuffer whose root has three or four fields."""
    root = int.from_bytes(data[:4], "little")
    if root not in range(4, 64, 4) or len(data) < root + 4 or bytes(data[4:8]).isalnum():
        return False
    fields = root - int.from_bytes(data[root : root + 4], "little", signed=True)
    # The list of fields may be shared with a table far on in the file, which a cut-off download lacks.
    return fields + 2 > len(data) or int.from_bytes(data[fields : fields + 2], "little") in (10, 12)


def open_axes(data: memoryview, signature: str | None) -> dict[str, tuple[int, ...]]:
    """For each input, the axes whose extent in the graph is only an example. Only TFLite has such."""
    return {
        name: tuple(axis for axis, extent in enumerate(shape) if isinstance(extent, Symbolic))
        for name, shape in open_shapes(data, signature).items()
    }


def open_shapes(data: memoryview, signature: str | None) -> dict[str, Shape]:
    """The shapes of the inputs that have `open_axes`, with symbols for those. `axis_names` knows their defaults.

    As an importer's `shapes`, they ask for a graph that takes any size. Where the file's constants or its state allow
    only one size at a time, that graph has the defaults after all.
    """
    format = identify(data)
    return importer(format).open_shapes(data, signature) if format in ("tflite", "ulna") else {}


def optional_inputs(data: memoryview) -> dict[str, TensorType]:
    """Inputs that have a default in the file. Each is a constant, unless `shapes` names it. Only ONNX has such."""
    return importer("onnx").optional_inputs(data) if identify(data) == "onnx" else {}


def read_metadata(data: memoryview, signature: str | None = None) -> Metadata:
    """Metadata describes the main graph's tensors by position, so it says nothing of a signature's."""
    format = identify(data)
    if signature is None and format in _METADATA_MARKS and re.search(_METADATA_MARKS[format], data):
        return importer(format).read_metadata(data)
    return Metadata()


def files_of(path: Path | None) -> Iterator[Path]:
    """The model's file and those that hold its data, none of which may be written over. Nothing is read until asked."""
    if path and path.is_file():
        yield path
        data = system.map_file(path)
        if (format := identify(data)) in ("onnx", "tflite"):
            yield from (path.parent / location for location in importer(format).data_files(data))


def importer(format: str) -> Importer:
    return cast(Importer, importlib.import_module(f"{__name__}.{format}"))
