"""What a model's file says about its own use: how to prepare images, and the names of its classes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ulna import Model, ModelError, TensorSpec
from ulna.cli.labels import Labels
from ulna.cli.terminal import note
from ulna.graph.metadata import Metadata
from ulna.vision.inputs import Stated
from ulna.vision.metadata import metadata_of, ultralytics_names


@dataclass(frozen=True)
class Hints:
    """The dicts are by the name of an input or output."""

    metadata: Metadata
    images: dict[str, Stated]
    score_labels: dict[str, Labels]
    value_labels: dict[str, Labels]
    """For outputs that hold class numbers, as a detector's do."""


def read_hints(model: Model) -> Hints:
    try:
        metadata = metadata_of(model)
    except ModelError as error:
        note(f"the model's metadata is ignored: {error}")
        metadata = Metadata()
    hints = Hints(metadata, stated_of(model.inputs, metadata), {}, {})
    if metadata.ultralytics.get("task") == "classify" and (names := ultralytics_names(metadata)):
        hints.score_labels[model.outputs[0].name] = Labels(tuple(names))
    for spec, labels in zip(model.outputs, metadata.labels, strict=False):  # Extra outputs have none.
        if labels:
            (hints.value_labels if labels.of_values else hints.score_labels)[spec.name] = Labels(labels.names)
    return hints


def stated_of(inputs: Sequence[TensorSpec], metadata: Metadata) -> dict[str, Stated]:
    return {spec.name: Stated.of(metadata, position) for position, spec in enumerate(inputs)}
