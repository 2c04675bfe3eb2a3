"""What `ulna run` does for detectors and segmenters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import click
import numpy as np

from ulna import Error, InputError, Model, TensorSpec, archive
from ulna.cli.hints import Hints
from ulna.cli.images import Imaging
from ulna.cli.labels import Labels
from ulna.cli.options import option_group
from ulna.cli.terminal import note
from ulna.records import Array
from ulna.vision import Decoder, Detection, draw
from ulna.vision.decoding import DEFAULT_OVERLAP, HeadName, states_its_head
from ulna.vision.inputs import image_axes

_ASK = f"--head {', '.join(get_args(HeadName)[:-1])} or {get_args(HeadName)[-1]}"
_FEWEST_BOXES = 100

decoding_options = option_group(
    "decoding",
    [
        click.Option(
            ["--head"],
            type=click.Choice(get_args(HeadName)),
            help="What a detector's or a segmenter's outputs are, where the model does not say.",
        ),
        click.Option(
            ["--threshold"], metavar="SCORE", type=float, help="What a detection must exceed.  [default: 0.25]"
        ),
        click.Option(
            ["--overlap"],
            metavar="IOU",
            type=click.FloatRange(0, 1),
            help=f"Where a raw YOLO's boxes overlap by more, keep the best.  [default: {DEFAULT_OVERLAP}]",
        ),
    ],
)


def decoder_for(
    model: Model, hints: Hints, decoding: Mapping[str, Any], imaging: Imaging, labels: Labels | None, *, draws: bool
) -> Decoder | None:
    """None for a model that is not known to detect or segment, unless an option needs that."""
    if not ("head" in decoding or states_its_head(hints.metadata, model.outputs)):
        outputs = ", ".join(map(str, model.outputs))
        if decoding or draws:
            raise click.UsageError(f"the model does not say what its outputs mean ({outputs}): give {_ASK}")
        if _may_detect(model):
            note(f"the model does not say what its outputs mean; if it is a detector, give {_ASK}")
        return None
    try:
        decoder = Decoder(model, **decoding, fit=imaging.fit)
    except InputError as error:
        if decoding or draws:
            raise
        note(f"the outputs are not decoded: {error}")
        return None
    if not labels:
        return decoder
    count = decoder.class_count
    names = labels.for_classes(count) if count else labels.in_order()
    if names is None:
        raise InputError(f"there are {len(labels)} labels for {count} classes")
    return Decoder(model, **decoding, fit=imaging.fit, labels=names)


def _may_detect(model: Model) -> bool:
    """Whether it turns one image into a long table."""
    tables = [spec.shape[1:] for spec in model.outputs if len(spec.shape) == 3]
    is_long = any(isinstance(side, str) or side >= _FEWEST_BOXES for table in tables for side in table)
    return is_long and [len(spec.shape) for spec in model.inputs] == [4]


def array_picture_shape(
    model_inputs: Sequence[TensorSpec], arrays: Mapping[str, Array], hints: Hints
) -> Sequence[int] | None:
    """Where arrays are given and no photo: the height and width of the one picture among them, if there is one."""
    for spec in model_inputs:
        shape = arrays[spec.name].shape
        if hints.images[spec.name].framing:
            return shape
        if len(shape) == 4 and shape[0] == 1 and (axes := image_axes(spec)):
            return shape[axes.index("h")], shape[axes.index("w")]
    return None


def describe(detections: Sequence[Detection]) -> list[dict[str, Any]]:
    return [
        {"index": found.index, "label": found.label, "score": found.score, "box": list(found.box)}
        | ({} if found.mask is None else {"pixels": int(np.count_nonzero(found.mask))})
        for found in detections
    ]


def as_lines(described: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    yield f"{len(described) or 'no'} detection{'s' * (len(described) != 1)}"
    width = max((len(entry["label"] or "") for entry in described), default=0)
    for entry in described:
        score = "" if entry["score"] is None else f"{entry['score']:8.4f}  "
        box = "left {:.0f}  top {:.0f}  right {:.0f}  bottom {:.0f}".format(*entry["box"])
        area = f"  {entry['pixels']:,} pixels" if "pixels" in entry else ""
        yield f"  {score}{entry['index']:5}  {entry['label'] or '':{width}}  {box}{area}"


def picture_format(path: Path) -> str:
    from PIL import Image

    format = Image.registered_extensions().get(path.suffix.lower())
    if format not in ("PNG", "JPEG", "BMP", "TIFF", "WEBP"):
        raise click.BadParameter("end the name in .png, .jpg, .bmp, .tif or .webp", param_hint="--draw")
    return format


def save_drawing(path: Path, format: str, photo: Array, detections: Sequence[Detection]) -> None:
    try:
        with archive.replacing(path) as file:
            draw(photo, detections).save(file, format, quality=90)
    except (OSError, ValueError) as error:
        raise Error(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
