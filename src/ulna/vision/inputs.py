"""What a model's input says of the pictures that it takes, by its shape and by the model's metadata."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from ulna.errors import InputError
from ulna.graph.fitting import Fit
from ulna.graph.metadata import Framing, Metadata
from ulna.runtime import TensorSpec
from ulna.vision.metadata import ultralytics_property

PerChannel: TypeAlias = tuple[float, ...]
Normalization: TypeAlias = tuple[PerChannel, PerChannel]
"""The mean and the standard deviation in real = (pixel - mean) / std, for pixels from 0 to 255."""

NORMALIZATIONS: dict[str, Normalization] = {
    "signed": ((127.5,), (127.5,)),
    "unit": ((0.0,), (255.0,)),
    "raw": ((0.0,), (1.0,)),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}


class UnknownScalingError(InputError):
    """Neither the model nor its user has said how to scale pixels."""

    def __init__(self, spec: TensorSpec) -> None:
        self.problem = (
            f"the model does not say how to scale pixels for the input {spec}, and a wrong guess gives wrong results"
        )
        super().__init__(f"{self.problem}. Give normalize as one of {', '.join(NORMALIZATIONS)}, or mean and std")


@dataclass(frozen=True)
class Stated:
    """What metadata says of one input."""

    normalization: Normalization | None = None
    fit: Fit = "stretch"
    size: tuple[int, int] | None = None
    """The height and width to use where the input's own are open."""
    framing: Framing | None = None

    @classmethod
    def of(cls, metadata: Metadata, position: int) -> Stated:
        scaling = dict(enumerate(metadata.normalizations)).get(position)
        framing = dict(enumerate(metadata.framings)).get(position)
        fit: Fit = "stretch"
        if metadata.ultralytics and metadata.ultralytics.get("head") != "RTDETRDecoder":
            fit = "crop" if metadata.ultralytics.get("task") == "classify" else "letterbox"
        size = None
        match ultralytics_property(metadata, "imgsz"):
            case [int(height), int(width)] if 0 < min(height, width) <= max(height, width) <= 8192:
                size = height, width
        return cls((scaling.mean, scaling.std) if scaling else None, fit, size, framing)

    def size_of(self, spec: TensorSpec, axes: str) -> tuple[int | None, ...]:
        """The height and width to give the input. None leaves the picture its own."""
        pairs = zip((spec.shape[axes.index(axis)] for axis in "hw"), self.size or (None, None), strict=True)
        return tuple(own if isinstance(own, int) else usual for own, usual in pairs)


def image_axes(spec: TensorSpec, layout: str | None = None) -> str | None:
    """Which axis of the input is the batch, the height, the width and the channels. None if it takes no image."""
    layouts = {4: ["nhwc", "nchw"], 3: ["hwc", "chw", "nhw"], 2: ["hw"]}.get(len(spec.shape), [])
    if layout:
        layouts = [axes for axes in layouts if axes in layout or "c" not in axes]
    candidates = []
    for axes in layouts:
        extents = dict(zip(axes, spec.shape, strict=True))
        batch, channels = extents.get("n", 1), extents.get("c", 1)
        fits = (batch == 1 or isinstance(batch, str)) and (channels in (1, 3, 4) or isinstance(channels, str))
        if fits and not {extents["h"], extents["w"]} & {0, 1}:
            candidates.append((isinstance(channels, str), axes))
    if not candidates:
        return None
    varying, axes = min(candidates, key=lambda candidate: candidate[0])
    if varying and len(candidates) > 1:
        raise InputError(f"any axis of the input {spec} could be the channels: give --layout or --shape")
    return axes


def chosen_normalization(
    spec: TensorSpec, channels: int, given: Normalization | None, stated: Normalization | None
) -> Normalization | None:
    """None if the pixels are the input's stored values, or for int8 those plus 128."""
    is_plain_integer = spec.dtype.kind in "iub" and not spec.quantization
    if given and is_plain_integer:
        raise InputError(f"the input {spec} has no scale, so it takes pixels without normalization")
    # A converter spreads the range of the training images over all 256 codes, whatever that range was.
    if not given and (is_plain_integer or spec.dtype.name in ("uint8", "int8")):
        return None
    if not (normalization := given or stated):
        raise UnknownScalingError(spec)
    if not set(map(len, normalization)) <= {1, channels}:
        raise InputError(f"the input {spec} takes a mean and a std for {channels} channel(s)")
    return normalization


def given_normalization(
    normalize: str | None, mean: PerChannel | None, std: PerChannel | None, bgr: bool
) -> Normalization | None:
    """In the order of the model's channels, which a mean and a std are in already."""
    if normalize:
        mean, std = NORMALIZATIONS[normalize]
        return (mean[::-1], std[::-1]) if bgr else (mean, std)
    return (mean or (0.0,), std or (1.0,)) if mean or std else None
