"""From an image file to a model's input: orientation, colour, size, layout and normalization."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np

from ulna import InputError, TensorSpec
from ulna.cli.options import option_group
from ulna.records import Array

if TYPE_CHECKING:
    from PIL.Image import Image

PerChannel = tuple[float, ...]
Normalization = tuple[PerChannel, PerChannel]
"""The mean and the standard deviation in real = (pixel - mean) / std, for pixels from 0 to 255."""

NORMALIZATIONS: dict[str, Normalization] = {
    "signed": ((127.5,), (127.5,)),
    "unit": ((0.0,), (255.0,)),
    "raw": ((0.0,), (1.0,)),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def _per_channel(context: click.Context, option: click.Parameter, text: str | None) -> PerChannel | None:
    if text is None:
        return None
    numbers = tuple(click.FLOAT(part, option, context) for part in text.split(","))
    if not np.isfinite(numbers).all() or (option.name == "std" and not all(numbers)):
        raise click.BadParameter(f"pixels cannot be normalized with {text}")
    return numbers


image_options = option_group(
    "imaging",
    [
        click.Option(
            ["--normalize"],
            type=click.Choice(list(NORMALIZATIONS)),
            help="Pixels to -1..1, to 0..1, as they are, or by ImageNet's statistics.",
        ),
        click.Option(["--mean"], metavar="M[,M,M]", callback=_per_channel, help="Subtract from pixels of 0..255."),
        click.Option(["--std"], metavar="S[,S,S]", callback=_per_channel, help="Then divide by this."),
        click.Option(["--layout"], type=click.Choice(["nhwc", "nchw"], case_sensitive=False), help="If in doubt."),
        click.Option(["--crop"], is_flag=True, help="Cut out the middle of an image instead of stretching it."),
        click.Option(["--bgr"], is_flag=True, help="The model wants blue first."),
    ],
)


@dataclass(frozen=True)
class Imaging:
    """How images become inputs. The fields are the values of `image_options`."""

    normalize: str | None = None
    mean: PerChannel | None = None
    std: PerChannel | None = None
    layout: str | None = None
    crop: bool = False
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.normalize and (self.mean or self.std):
            raise click.UsageError("give either --normalize, or --mean and --std")

    def read(self, path: Path, spec: TensorSpec, stated: Normalization | None = None) -> Array:
        """`stated` is the normalization that the model's file asks for."""
        axes = self._axes(path, spec)
        extents = dict(zip(axes, spec.shape, strict=True))
        channels = extents.get("c", 1)
        pixels = self._pixels(_open(path), extents["h"], extents["w"], channels if isinstance(channels, int) else 3)
        values = self._normalized(pixels, spec, stated)[np.newaxis]
        values = values.transpose(["nhwc".index(axis) for axis in dict.fromkeys(axes + "nc")])
        return spec.quantize(values.reshape(values.shape[: len(axes)]))

    def _axes(self, path: Path, spec: TensorSpec) -> str:
        """Which axis of the input is the batch, the height, the width and the channels."""
        layouts = {4: ["nhwc", "nchw"], 3: ["hwc", "chw", "nhw"], 2: ["hw"]}.get(len(spec.shape), [])
        if self.layout:
            layouts = [axes for axes in layouts if axes in self.layout or "c" not in axes]
        candidates = []
        for axes in layouts:
            extents = dict(zip(axes, spec.shape, strict=True))
            batch, channels = extents.get("n", 1), extents.get("c", 1)
            fits = (batch == 1 or isinstance(batch, str)) and (channels in _MODES or isinstance(channels, str))
            if fits and not {extents["h"], extents["w"]} & {0, 1}:
                candidates.append((isinstance(channels, str), axes))
        if not candidates:
            raise InputError(f"{path} cannot be an image for the input {spec}, which has not the shape of one")
        varying, axes = min(candidates, key=lambda candidate: candidate[0])
        if varying and len(candidates) > 1:
            raise InputError(f"any axis of the input {spec} could be the channels: give --layout or --shape")
        return axes

    def _pixels(self, image: Image, height: int | str, width: int | str, channels: int) -> Array:
        """Height x width x channels, from 0 to 255. An extent that may vary stays the image's own."""
        from PIL import Image, ImageOps

        if image.mode.startswith("I") or image.mode == "F":
            # Pillow's own conversion clips deep grey at 255. Floats run to 1 by convention, and integers to 65535.
            image = Image.fromarray(np.asarray(image, np.float32) * (255 if image.mode == "F" else 1 / 257))
        elif image.has_transparency_data and channels != 4:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != "F":
            image = image.convert(_MODES[channels])
        size = (width if isinstance(width, int) else image.width, height if isinstance(height, int) else image.height)
        image = ImageOps.fit(image, size) if self.crop else image.resize(size)
        pixels = np.atleast_3d(np.asarray(image, np.float32))
        pixels = np.broadcast_to(pixels, (*pixels.shape[:2], channels)).clip(0, 255)
        if image.mode == "F" and channels == 4:
            pixels[..., 3] = 255
        return pixels[..., [2, 1, 0, 3][:channels]] if self.bgr and channels > 1 else pixels

    def _normalized(self, pixels: Array, spec: TensorSpec, stated: Normalization | None) -> Array:
        """The real values that the model should see."""
        is_plain_integer = spec.dtype.kind in "iub" and not spec.quantization
        if self.normalize or self.mean or self.std:
            if is_plain_integer:
                raise InputError(f"the input {spec} has no scale, so it takes pixels without normalization")
            mean, std = NORMALIZATIONS[self.normalize] if self.normalize else (self.mean or (0,), self.std or (1,))
        elif spec.dtype in (np.uint8, np.int8):
            # A converter spreads the range of the training images over all 256 codes, whatever that range was.
            return spec.dequantize((np.rint(pixels) + np.iinfo(spec.dtype).min).astype(spec.dtype))
        elif is_plain_integer:
            return np.rint(pixels)
        elif stated:
            mean, std = stated
        else:
            raise click.UsageError(
                f"the model does not say how to scale pixels for the input {spec}, and a wrong guess gives wrong "
                "results. Give the range that it was trained on: --normalize signed (-1..1), unit (0..1), "
                "raw (0..255) or imagenet (ImageNet's statistics), or --mean and --std"
            )
        if not {len(mean), len(std)} <= {1, pixels.shape[-1]}:
            raise InputError(f"the input {spec} takes a mean and a std for {pixels.shape[-1]} channel(s)")
        if self.bgr and self.normalize:
            mean, std = mean[::-1], std[::-1]
        return (pixels - np.array(mean)) / np.array(std)


def _open(path: Path) -> Image:
    """The image, upright."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not an image, a .npy or .npz file, or numbers in a .txt or .csv file") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error
