"""`ulna.preprocess`: a model that takes a camera's frames as they come."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np

from ulna.compiler.sources import described_graph, fix_shapes
from ulna.errors import Error, InputError
from ulna.graph import Attribution, Element, Graph, Source, Value, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.fitting import LETTERBOX_GREY, Colours, Fit
from ulna.graph.metadata import Framing
from ulna.graph.rewrite import apply, copy_nodes
from ulna.graph.types import FLOAT32
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic, Binary, Convert
from ulna.ops.frames import FitFrame
from ulna.ops.movement import Reshape, Transpose
from ulna.options import checked_shapes
from ulna.runtime import TensorSpec
from ulna.runtime.specs import describe
from ulna.vision.inputs import (
    NORMALIZATIONS,
    Normalization,
    PerChannel,
    Stated,
    chosen_normalization,
    given_normalization,
    image_axes,
)

_BYTES = Element(np.dtype(np.uint8))


def preprocess(
    source: str | os.PathLike[str] | bytes | Graph,
    frame: Colours = "rgb",
    *,
    fit: Fit | None = None,
    fill: int = LETTERBOX_GREY,
    normalize: Literal["signed", "unit", "raw", "imagenet"] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool = False,
    layout: Literal["nhwc", "nchw"] | None = None,
    input: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    signature: str | None = None,
) -> Graph:
    """A model whose image input, under the same name, is a uint8 frame of any size.

    Args:
        source: What `load` takes: a path, the bytes of a file, or a graph.
        frame: "rgb" or "bgr" of [height, width, 3], "grey" of [height, width], or "nv12" of [height * 3 / 2, width].
        fit: "stretch", "crop" or "letterbox". By default what the model's metadata implies, or else "stretch".
        fill: The grey of a letterbox's borders.
        normalize: Pixels to -1..1, to 0..1, as they are, or by ImageNet's statistics. By default as the metadata says.
        mean: Instead of that, what to subtract from pixels of 0..255: one number, or one for each channel.
        std: And what to divide by then.
        bgr: Whether the model itself wants blue first.
        layout: Of the model's input, where its shape does not tell.
        input: The input's name, if the model takes several images.
        shapes: Shapes for the source's inputs, by name. The image's height and width must be known.
        signature: Which of the source's signatures to use.
    """
    _require_choice("frame", frame, get_args(Colours))
    _require_choice("fit", fit, (*get_args(Fit), None))
    _require_choice("normalize", normalize, (*NORMALIZATIONS, None))
    _require_choice("layout", layout, ("nhwc", "nchw", None))
    if not (isinstance(fill, int | Integral) and 0 <= fill <= 255):
        raise Error(f"fill must be a whole number from 0 to 255, not {fill!r}")
    if normalize and not (mean is None and std is None):
        raise Error("give either normalize, or mean and std")
    given = given_normalization(normalize, _per_channel("mean", mean), _per_channel("std", std), bgr)

    graph = described_graph(source, checked_shapes(shapes or {}), signature)
    metadata = graph.metadata
    position, spec, axes = _image_input(graph, input, layout)
    stated = Stated.of(metadata, position)
    if stated.framing:
        raise InputError(f"the input {spec} takes frames already")
    extents = _known_extents(spec, axes, stated)
    graph = fix_shapes(graph, {spec.name: [extents[axis] for axis in axes]})

    result: Literal["rgb", "bgr", "grey"] = "grey" if extents["c"] == 1 else "bgr" if bgr else "rgb"
    fitting = FitFrame(frame, extents["h"], extents["w"], fit or stated.fit, result, int(fill))
    sides = symbol(f"{spec.name}_rows"), symbol(f"{spec.name}_columns")
    frames = placeholder(_BYTES.of_shape((*sides, 3) if frame in ("rgb", "bgr") else sides), spec.name)
    image, attribution = graph.inputs[position], Attribution(Source(spec.name, "Preprocess"))
    normalization = chosen_normalization(spec, extents["c"], given, stated.normalization)
    values = _stored(apply(fitting, frames), image.element, normalization)
    values = apply(Transpose(tuple("nhwc".index(axis) for axis in dict.fromkeys(axes + "nc"))), values)
    copies: dict[Value | None, Value] = {image: attribution.of(apply(Reshape(image.shape), values))}
    copy_nodes(graph.nodes, copies)

    framings = [Stated.of(metadata, other).framing for other in range(len(graph.inputs))]
    framings[position] = Framing(frame, fitting.fit, fitting.height, fitting.width)
    return Graph(
        [frames if value is image else value for value in graph.inputs],
        [copies.get(value, value) for value in graph.outputs],
        graph.output_names,
        [replace(state, after=copies.get(state.after, state.after)) for state in graph.states],
        replace(metadata, framings=tuple(framings)),
    )


def _require_choice(name: str, given: Any, choices: Sequence[str | None]) -> None:
    if not (isinstance(given, str | None) and given in choices):
        raise Error(f"{name} must be one of {', '.join(filter(None, choices))}, not {given!r}")


def _per_channel(name: str, given: Any) -> PerChannel | None:
    if given is None:
        return None
    numbers = np.ravel(given)
    is_usable = numbers.size and numbers.dtype.kind in "iuf" and np.isfinite(numbers).all()
    if not is_usable or (name == "std" and not numbers.all()):
        raise Error(f"pixels cannot be normalized with a {name} of {given!r}")
    return tuple(map(float, numbers))


def _image_input(graph: Graph, name: str | None, layout: str | None) -> tuple[int, TensorSpec, str]:
    specs = [describe(value.name, value.type) for value in graph.inputs]
    named = [(position, spec) for position, spec in enumerate(specs) if name in (None, spec.name)]
    found = [(position, spec, axes) for position, spec in named if (axes := image_axes(spec, layout))]
    if len(found) != 1:
        problem = "several inputs could be the image, so name one" if found else "no input has the shape of an image"
        raise InputError(f"{problem if named else f'there is no input {name!r}'}: {', '.join(map(str, specs))}")
    return found[0]


def _known_extents(spec: TensorSpec, axes: str, stated: Stated) -> dict[str, int]:
    extents = {"n": 1, "c": 3 if "c" in axes else 1} | dict(zip("hw", stated.size or (), strict=False))
    extents |= {axis: extent for axis, extent in zip(axes, spec.shape, strict=True) if isinstance(extent, int)}
    if not extents.keys() >= {"h", "w"}:
        raise InputError(f"the input {spec} has no size of its own to fit frames to: give its shape")
    if extents["c"] == 4:
        raise InputError(f"the input {spec} takes transparency, which frames do not have")
    return extents


def _stored(pixels: Value, element: Element, normalization: Normalization | None) -> Value:
    """What the model's input holds for the pixels."""
    if not normalization:
        flipped = apply(Binary(Arithmetic.XOR), pixels, constant(np.uint8(128))) if element.dtype == np.int8 else pixels
        return apply(Cast(element), flipped)
    values = apply(Cast(FLOAT32), pixels)
    mean, std = map(np.array, normalization)
    for function, numbers, neutral in ((Arithmetic.MULTIPLY, 1 / std, 1), (Arithmetic.ADD, -mean / std, 0)):
        if (numbers != neutral).any():
            # Repeated for a whole row, they let a kernel's vectors run along it, and not over just three channels.
            row = numbers[0] if np.ptp(numbers) == 0 else np.tile(numbers, (int(pixels.shape[2]), 1))
            values = apply(Binary(function), values, constant(row.astype(np.float32)))
    return values if element == FLOAT32 else apply(Convert(element), values)
