"""What a .tflite file says about preparing its inputs and naming its results.

A flatbuffer of its own, in the buffer "TFLITE_METADATA", describes each input and output, and refers by name to
files in a zip archive at the end of the model. Its few fields that matter here are read by slot.
"""

from __future__ import annotations

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Sequence

from flatbuffers.number_types import Float32Flags, Uint8Flags
from flatbuffers.table import Table

from ulna.errors import ModelError
from ulna.formats.tflite import slots
from ulna.formats.tflite.file import File, reading
from ulna.graph import require
from ulna.graph.metadata import ULTRALYTICS_PIXELS, Labels, Metadata, Normalization

_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = 2, 3
_TENSOR_PROCESS_UNITS, _TENSOR_FILES = 4, 6
_UNIT_KIND, _UNIT_OPTIONS, _NORMALIZATION = 0, 1, 1
_MEAN, _STD = 0, 1
_FILE_NAME, _FILE_KIND, _AXIS_LABELS, _VALUE_LABELS = 0, 2, 2, 3
_LARGEST_LABEL_FILE = 64 << 20


def read_metadata(data: memoryview) -> Metadata:
    """Every entry is None if the file has no metadata."""
    file = File(data)
    subgraph = file.subgraph(0)
    with reading():
        stored = file.metadata("TFLITE_METADATA")
        described = (
            slots.children(Table(stored, struct.unpack_from("<I", stored)[0]), _MODEL_SUBGRAPHS) if stored else []
        )

        def tensors(slot: int, indices: Sequence[int]) -> list[Table | None]:
            tables = slots.children(described[0], slot) if described else []
            return [tables[position] if position < len(tables) else None for position in range(len(indices))]

        inputs, outputs = tensors(_SUBGRAPH_INPUTS, subgraph.inputs), tensors(_SUBGRAPH_OUTPUTS, subgraph.outputs)
        ultralytics = _ultralytics_properties(data)
        implied = ULTRALYTICS_PIXELS if ultralytics else None
        return Metadata(
            tuple((tensor and _normalization(tensor)) or implied for tensor in inputs),
            tuple(tensor and _labels(tensor, data) for tensor in outputs),
            ultralytics,
        )


def _ultralytics_properties(data: memoryview) -> dict[str, str]:
    """Its exporter packs them as JSON. Each becomes the text that it writes into an ONNX file."""
    try:
        stored = json.loads(_packed_file(data, "metadata.json") or b"{}")
    except ValueError:  # Another tool's file of that name.
        return {}
    is_theirs = isinstance(stored, dict) and stored.get("author") == "Ultralytics"
    return {key: str(value) for key, value in stored.items()} if is_theirs else {}


def _normalization(tensor: Table) -> Normalization | None:
    for unit in slots.children(tensor, _TENSOR_PROCESS_UNITS):
        if slots.number(unit, _UNIT_KIND, Uint8Flags) == _NORMALIZATION and (
            options := slots.child(unit, _UNIT_OPTIONS)
        ):
            mean, std = (slots.numbers(options, slot, Float32Flags) for slot in (_MEAN, _STD))
            return Normalization(mean or (0.0,), std or (1.0,))
    return None


def _labels(tensor: Table, data: memoryview) -> Labels | None:
    """The first list of labels; any others are translations. It may be named but not packed with the model."""
    for entry in slots.children(tensor, _TENSOR_FILES):
        kind, name = slots.number(entry, _FILE_KIND, Uint8Flags), slots.text(entry, _FILE_NAME)
        if kind in (_AXIS_LABELS, _VALUE_LABELS) and name:
            content = _packed_file(data, name)
            if content is not None:
                lines = (line.decode(errors="replace").strip() for line in content.splitlines())
                return Labels(tuple(lines), of_values=kind == _VALUE_LABELS)
    return None


def _packed_file(data: memoryview, name: str) -> bytes | None:
    stream = io.BytesIO(data)
    try:
        if not zipfile.is_zipfile(stream):
            return None
        with zipfile.ZipFile(stream) as archive:
            if name not in archive.namelist():
                return None
            require(archive.getinfo(name).file_size <= _LARGEST_LABEL_FILE, f"the label file {name!r} is too large")
            return archive.read(name)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise ModelError(f"the files packed with the model are damaged: {error}") from error
