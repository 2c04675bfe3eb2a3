"""Telling what a model's outputs mean, and reading them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Literal, TypeAlias, get_args

import numpy as np

from ulna.errors import Error, InputError
from ulna.graph.fitting import Fit
from ulna.graph.metadata import Metadata
from ulna.records import Array
from ulna.runtime import Model, TensorSpec
from ulna.vision import heads
from ulna.vision.detection import Detection, Geometry
from ulna.vision.inputs import Stated, image_axes
from ulna.vision.metadata import metadata_of, ultralytics_names, ultralytics_property

HeadName: TypeAlias = Literal["yolo", "yolov5", "yolo-nms", "boxes", "segments"]
DEFAULT_OVERLAP = 0.7
_BACKGROUND = re.compile(r"_*background_*", re.IGNORECASE)


class Decoder:
    """Turns the outputs of a detector or a segmenter into detections. It raises `Error` if it cannot tell how.

    Args:
        model: A loaded model, for its inputs, outputs and metadata.
        head: What the outputs are, where the model does not say: "yolo", "yolov5", "yolo-nms", "boxes" or "segments".
        labels: A name for each class, in place of the model's own.
        fit: How photos were fitted to the input, unless the model does that. A YOLO's are letterboxed by default, and
            others' stretched.
        threshold: The score that a detection must exceed. By default 0.25, and 0.5 for a mask of one class.
        overlap: For a raw YOLO head, the intersection over union above which the better of two boxes replaces both.
    """

    class_count: int | None
    """None if the model does not show it."""

    def __init__(
        self,
        model: Model,
        head: HeadName | None = None,
        *,
        labels: Sequence[str] | None = None,
        fit: Fit | None = None,
        threshold: float | None = None,
        overlap: float = DEFAULT_OVERLAP,
    ) -> None:
        for name, given, choices in (("head", head, get_args(HeadName)), ("fit", fit, get_args(Fit))):
            if given not in (None, *choices):
                raise Error(f"{name} must be one of {', '.join(choices)}, not {given!r}")
        if not (threshold is None or (isinstance(threshold, float | Real) and not math.isnan(threshold))):
            raise Error(f"threshold must be a number, not {threshold!r}")
        if not (isinstance(overlap, float | Real) and 0 <= overlap <= 1):
            raise Error(f"overlap must be a number from 0 to 1, not {overlap!r}")
        if isinstance(labels, str):
            raise Error(f"labels must be a list of names, not {labels!r}")
        metadata, self._outputs = metadata_of(model), model.outputs
        own_labels = ultralytics_names(metadata) or next((entry.names for entry in metadata.labels if entry), None)
        self._head = _head(head, metadata, model.outputs, len(own_labels) if own_labels else None, overlap)
        self._threshold = self._head.threshold if threshold is None else threshold
        self.class_count = self._head.class_count
        self._labels = own_labels if labels is None else list(labels)
        if labels is not None and self.class_count not in (None, len(labels)):
            raise InputError(f"there are {len(labels)} labels for {self.class_count} classes")
        self._stated, self._size = _image_input(model.inputs, metadata)
        usual = "letterbox" if isinstance(self._head, heads.Yolo) else self._stated.fit
        self.fit: Fit = self._stated.framing.fit if self._stated.framing else fit or usual

    def __call__(self, outputs: Mapping[str, Array], shape: Sequence[int]) -> list[Detection]:
        """What `Model.run` found in one photo, the best first. `shape` is that of the photo's array, or the frame's."""
        if not (
            np.ndim(shape) == 1 and len(shape) in (2, 3) and all(isinstance(n, int | Integral) and n > 0 for n in shape)
        ):
            raise InputError("the second argument is the photo's shape: its height, its width and any channels")
        if missing := [spec.name for spec in self._outputs if spec.name not in outputs]:
            raise InputError(f"the model's output {missing[0]!r} is missing")
        is_nv12 = self._stated.framing and self._stated.framing.colours == "nv12" and len(shape) == 2
        photo = int(shape[0] // 3 * 2 if is_nv12 else shape[0]), int(shape[1])
        geometry = Geometry(photo, (self._size[0] or photo[0], self._size[1] or photo[1]), self.fit)
        arrays = [spec.dequantize(outputs[spec.name]) for spec in self._outputs]
        with np.errstate(all="ignore"):
            found = [self._labelled(each) for each in self._head.find(arrays, geometry, self._threshold)]
        return [each for each in found if not _BACKGROUND.fullmatch(each.label or "")]

    def _labelled(self, found: Detection) -> Detection:
        is_named = self._labels and 0 <= found.index < len(self._labels)
        return replace(found, label=self._labels[found.index] or None) if self._labels and is_named else found


def states_its_head(metadata: Metadata, outputs: Sequence[TensorSpec]) -> bool:
    return bool(metadata.post_process or _stated_name(metadata, outputs))


def _head(
    name: HeadName | None, metadata: Metadata, outputs: Sequence[TensorSpec], class_count: int | None, overlap: float
) -> heads.Head:
    if metadata.post_process and not name:
        return heads.PostProcessed(outputs, metadata.post_process)
    match name or _stated_name(metadata, outputs):
        case "boxes":
            return heads.Listed(outputs)
        case "segments":
            return heads.Segments(outputs, _labelled_map(metadata, outputs), class_count)
        case "yolo-nms":
            return heads.SuppressedYolo(outputs, class_count)
        case "yolo" | "yolov5":
            match ultralytics_property(metadata, "kpt_shape"):
                case [int(points), int(numbers)]:
                    keypoints = max(points * numbers, 0)
                case _:
                    keypoints = 0
            return heads.RawYolo(outputs, class_count, keypoints, overlap, objectness=name == "yolov5")
    raise InputError(
        f"the model does not say what its outputs mean ({', '.join(map(str, outputs))}): "
        f"give its head as one of {', '.join(get_args(HeadName))}"
    )


def _stated_name(metadata: Metadata, outputs: Sequence[TensorSpec]) -> HeadName | None:
    properties, tables = metadata.ultralytics, [spec.shape for spec in outputs if len(spec.shape) == 3]
    if properties.get("task") in ("detect", "segment", "pose") and properties.get("head") != "RTDETRDecoder" and tables:
        arguments = ultralytics_property(metadata, "args")
        is_suppressed = properties.get("end2end") == "True" or (isinstance(arguments, dict) and arguments.get("nms"))
        # Older exports have neither property. A raw head has far more than six boxes.
        return "yolo-nms" if is_suppressed or tables[0][2] == 6 else "yolo"
    shapes = {spec.name: spec.shape for spec in outputs}
    if shapes.keys() == set(heads.Listed.NAMES) and shapes["boxes"][1:] == (4,):
        return "boxes"
    return None if _labelled_map(metadata, outputs) is None else "segments"


def _labelled_map(metadata: Metadata, outputs: Sequence[TensorSpec]) -> int | None:
    """The output that has a height, a width, and a score for each of its labels."""
    for place, (spec, labels) in enumerate(zip(outputs, metadata.labels, strict=False)):
        if labels and len(spec.shape) == 4:
            _, *sides = spec.shape
            if sides.pop(heads.channel_axis(spec.shape, len(labels.names)) - 1) == len(labels.names) and 1 not in sides:
                return place
    return None


def _image_input(inputs: Sequence[TensorSpec], metadata: Metadata) -> tuple[Stated, tuple[int | None, ...]]:
    """With the height and width that the network sees. None stands for the photo's own."""
    for position, spec in enumerate(inputs):
        stated = Stated.of(metadata, position)
        if stated.framing:
            return stated, (stated.framing.height, stated.framing.width)
        if axes := image_axes(spec):
            return stated, stated.size_of(spec, axes)
    raise InputError(f"no input has the shape of an image: {', '.join(map(str, inputs))}")
