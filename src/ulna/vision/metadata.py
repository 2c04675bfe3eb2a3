"""The metadata of a loaded model."""

from __future__ import annotations

import ast
import json
from typing import Any

from ulna.graph import Graph
from ulna.graph.metadata import Metadata
from ulna.runtime import Model
from ulna.runtime.compiled import CompiledFile
from ulna.runtime.model import provenance_of

_LONGEST_PROPERTY = 1 << 20


def metadata_of(model: Model) -> Metadata:
    if isinstance(file := provenance_of(model), CompiledFile):
        return Metadata.from_json(json.loads(file.metadata)) if file.metadata else Metadata()
    return _of_source(model)


def _of_source(model: Model) -> Metadata:
    """Only a model whose outputs could be those of a detection post-process is imported again."""
    from ulna import formats
    from ulna.compiler.sources import described_graph, read_source
    from ulna.loading import origin_of

    origin = origin_of(model)
    source, signature = origin.source, origin.options["signature"]
    if len(model.outputs) >= 3 and any(spec.shape[2:] == (4,) for spec in model.outputs):
        return described_graph(source, origin.options["shapes"], signature).metadata
    return source.metadata if isinstance(source, Graph) else formats.read_metadata(read_source(source)[0], signature)


def ultralytics_property(metadata: Metadata, key: str) -> Any:
    """They are Python literals. None if it is missing or is no such thing."""
    try:
        return ast.literal_eval(metadata.ultralytics.get(key, "")[:_LONGEST_PROPERTY])
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def ultralytics_names(metadata: Metadata) -> list[str] | None:
    names = ultralytics_property(metadata, "names")
    if isinstance(names, dict):  # JSON has made the numbers text.
        by_number = {str(number): name for number, name in names.items()}
        return [str(by_number.get(str(number), "")) for number in range(len(names))]
    return list(map(str, names)) if isinstance(names, list) else None
