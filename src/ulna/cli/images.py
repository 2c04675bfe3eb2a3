"""From an image file to a model's input: orientation, colour, size, layout and normalization."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np

from ulna import InputError, TensorSpec
from ulna.cli.options import option_group
from ulna.graph.fitting import LETTERBOX_GREY, Fit, spans
from ulna.graph.metadata import Framing
from ulna.records import Array
from ulna.vision.inputs import (
    NORMALIZATIONS,
    Normalization,
    PerChannel,
    Stated,
    UnknownScalingError,
    chosen_normalization,
    given_normalization,
    image_axes,
)

if TYPE_CHECKING:
    from PIL.Image import Image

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
        click.Option(["--letterbox"], is_flag=True, help="Keep all of an image in proportion, between grey borders."),
        click.Option(["--stretch"], is_flag=True, help="Stretch an image, whatever the model's metadata implies."),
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
    letterbox: bool = False
    stretch: bool = False
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.normalize and (self.mean or self.std):
            raise click.UsageError("give either --normalize, or --mean and --std")
        if self.crop + self.letterbox + self.stretch > 1:
            raise click.UsageError("give only one of --crop, --letterbox and --stretch")

    @property
    def fit(self) -> Fit | None:
        return "crop" if self.crop else "letterbox" if self.letterbox else "stretch" if self.stretch else None

    @property
    def normalization(self) -> Normalization | None:
        return given_normalization(self.normalize, self.mean, self.std, self.bgr)

    def read(self, path: Path, spec: TensorSpec, stated: Stated | None = None) -> Array:
        """`stated` is what the model's file asks for."""
        stated = stated or Stated()
        if stated.framing:
            if self != Imaging():
                raise click.UsageError(
                    f"the model prepares the frames for its input {spec}, so it takes no such option"
                )
            return _as_frame(read_photo(path), stated.framing)
        if not (axes := image_axes(spec, self.layout)):
            raise InputError(f"{path} cannot be an image for the input {spec}, which has not the shape of one")
        channels = dict(zip(axes, spec.shape, strict=True)).get("c", 1)
        channels = channels if isinstance(channels, int) else 3
        image = _converted(_open(path), channels)
        height, width = stated.size_of(spec, axes)
        pixels = _fitted(image, (height or image.height, width or image.width), self.fit or stated.fit, channels)
        pixels = pixels[..., [2, 1, 0, 3][:channels]] if self.bgr and channels > 1 else pixels
        with asking_for_scaling():
            normalization = chosen_normalization(spec, channels, self.normalization, stated.normalization)
        if normalization:
            values = spec.quantize((pixels - np.array(normalization[0])) / np.array(normalization[1]))
        else:
            values = (np.rint(pixels) - 128 * (spec.dtype == np.int8)).astype(spec.dtype)
        values = values[np.newaxis].transpose(["nhwc".index(axis) for axis in dict.fromkeys(axes + "nc")])
        return values.reshape(values.shape[: len(axes)])


@contextlib.contextmanager
def asking_for_scaling() -> Iterator[None]:
    try:
        yield
    except UnknownScalingError as error:
        raise click.UsageError(
            f"{error.problem}. Give the range that it was trained on: --normalize signed (-1..1), unit (0..1), "
            "raw (0..255) or imagenet (ImageNet's statistics), or --mean and --std"
        ) from error


def read_photo(path: Path) -> Array:
    """Upright, as uint8 of [height, width, 3]."""
    image = _converted(_open(path), 3)
    return np.rint(_pixels(image, 3)).astype(np.uint8) if image.mode == "F" else np.asarray(image)


def _as_frame(photo: Array, framing: Framing) -> Array:
    from PIL import Image

    if framing.colours == "grey":
        return np.asarray(Image.fromarray(photo).convert("L"))
    if framing.colours != "nv12":
        return photo if framing.colours == "rgb" else photo[..., ::-1]
    height, width = (side + side % 2 for side in photo.shape[:2])
    full_range = Image.fromarray(photo).resize((width, height)).convert("YCbCr")
    luma = np.asarray(full_range)[..., 0] * (219 / 255) + 16
    chroma = (np.asarray(full_range.reduce(2))[..., 1:] - 128.0) * (224 / 255) + 128
    return np.rint(np.vstack([luma, chroma.reshape(-1, width)])).astype(np.uint8)


def _converted(image: Image, channels: int) -> Image:
    """With so many channels, or as one of floats from 0 to 255."""
    from PIL import Image

    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips deep grey at 255. Floats run to 1 by convention, and integers to 65535.
        return Image.fromarray(np.asarray(image, np.float32) * (255 if image.mode == "F" else 1 / 257))
    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(_MODES[channels])


def _fitted(image: Image, size: tuple[int, int], fit: Fit, channels: int) -> Array:
    from PIL import ImageOps

    if fit == "crop":
        return _pixels(ImageOps.fit(image, size[::-1]), channels)
    (top, height), (left, width) = (map(int, span) for span in spans((image.height, image.width), size, fit))
    canvas = np.full((*size, channels), (LETTERBOX_GREY,) * min(channels, 3) + (255,) * (channels == 4), np.float32)
    canvas[top : top + height, left : left + width] = _pixels(image.resize((width, height)), channels)
    return canvas


def _pixels(image: Image, channels: int) -> Array:
    """Height x width x channels, from 0 to 255."""
    pixels = np.atleast_3d(np.asarray(image, np.float32))
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], channels)).clip(0, 255)
    if image.mode == "F" and channels == 4:
        pixels[..., 3] = 255
    return pixels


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
