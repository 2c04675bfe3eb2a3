"""What a model's file says about its own use: how to normalize images, and the names of its classes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ulna import Model, ModelError, formats, system
from ulna.cli.images import Normalization
from ulna.cli.labels import Labels
from ulna.cli.terminal import note


@dataclass(frozen=True)
class Hints:
    """Each is by the name of an input or output."""

    normalizations: dict[str, Normalization] = field(default_factory=dict)
    score_labels: dict[str, Labels] = field(default_factory=dict)
    value_labels: dict[str, Labels] = field(default_factory=dict)
    """For outputs that hold class numbers, as a detector's do."""


def read_hints(path: Path, model: Model, signature: str | None) -> Hints:
    """A model that came through a pipe cannot be read again, and so gives none."""
    hints = Hints()
    if not path.is_file():
        return hints
    try:
        metadata = formats.read_metadata(system.map_file(path), signature)
    except ModelError as error:
        note(f"the model's metadata is ignored: {error}")
        return hints
    for spec, normalization in zip(model.inputs, metadata.normalizations, strict=False):
        if normalization:
            hints.normalizations[spec.name] = (normalization.mean, normalization.std)
    for spec, labels in zip(model.outputs, metadata.labels, strict=False):  # Extra outputs have none.
        if labels:
            (hints.value_labels if labels.of_values else hints.score_labels)[spec.name] = Labels(labels.names)
    return hints
