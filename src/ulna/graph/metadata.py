"""What a model's file says about preparing its inputs and naming its results, whatever its format."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from ulna.errors import ModelError
from ulna.graph.fitting import Colours, Fit
from ulna.graph.operator import require


@dataclass(frozen=True)
class Normalization:
    """The real input is (pixel - mean) / std, for pixels from 0 to 255. There is one entry, or one a channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        is_usable = all(map(math.isfinite, self.mean + self.std)) and all(self.std)
        require(is_usable, f"cannot normalize with mean {self.mean} and std {self.std}")


ULTRALYTICS_PIXELS = Normalization((0.0,), (255.0,))
"""What every export from Ultralytics takes. Its files name their author, and leave this unsaid."""


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]
    of_values: bool
    """Whether the tensor holds class numbers. Otherwise it has a score for each class along an axis."""


@dataclass(frozen=True)
class Framing:
    """An input that takes whole frames, which the model itself fits to its first layer's height and width."""

    colours: Colours
    fit: Fit
    height: int
    width: int

    def __post_init__(self) -> None:
        is_known = self.colours in get_args(Colours) and self.fit in get_args(Fit)
        require(is_known and min(self.height, self.width) > 0, f"{self} is no way to take frames")


@dataclass(frozen=True)
class PostProcess:
    """Where the results of TFLite's detection post-process are, among the model's outputs."""

    boxes: int
    classes: int
    scores: int
    count: int | None
    class_count: int


@dataclass(frozen=True)
class Metadata:
    normalizations: tuple[Normalization | None, ...] = ()
    """For the model's inputs in order, as far as anything is said of them."""
    labels: tuple[Labels | None, ...] = ()
    """Likewise for its outputs."""
    ultralytics: Mapping[str, str] = field(default_factory=dict)
    """The properties of such an export (`task`, `names`, `stride` ...), as text. Empty for any other model."""
    framings: tuple[Framing | None, ...] = ()
    """For the inputs, as the normalizations are."""
    post_process: PostProcess | None = None

    @classmethod
    def from_json(cls, stored: Any) -> Metadata:
        """The inverse of `dataclasses.asdict`, for data that anyone may have written."""
        try:
            return cls(
                tuple(
                    Normalization(tuple(map(float, entry["mean"])), tuple(map(float, entry["std"]))) if entry else None
                    for entry in stored["normalizations"]
                ),
                tuple(
                    Labels(tuple(map(str, entry["names"])), bool(entry["of_values"])) if entry else None
                    for entry in stored["labels"]
                ),
                {key: str(value) for key, value in dict(stored["ultralytics"]).items()},
                tuple(
                    Framing(entry["colours"], entry["fit"], int(entry["height"]), int(entry["width"]))
                    if entry
                    else None
                    for entry in stored.get("framings", ())
                ),
                _post_process(entry) if (entry := stored.get("post_process")) else None,
            )
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ModelError(f"the stored metadata is not valid: {error!r}") from error


def _post_process(stored: Any) -> PostProcess:
    boxes, classes, scores, class_count = (int(stored[key]) for key in ("boxes", "classes", "scores", "class_count"))
    return PostProcess(boxes, classes, scores, None if stored["count"] is None else int(stored["count"]), class_count)
