"""What quantizing did to a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class FloatLayer:
    layer: str
    reason: str


@dataclass(frozen=True)
class Accuracy:
    """Beside the float model, on samples that took no part in calibration."""

    errors: Mapping[str, float]
    """For each output, its distance from the float model's as a share of that one's norm."""
    top_1_agreement: float | None
    """For a classifier, the share of samples that have the same best class."""
    samples: int

    @property
    def worst(self) -> float:
        return max(self.errors.values(), default=0.0)


@dataclass(frozen=True)
class Report:
    quantized_layers: int
    float_layers: Sequence[FloatLayer]
    accuracy: Accuracy | None = None
    """None if there were no samples."""
    calibration_samples: int = 0
    outliers: Sequence[int] = field(default_factory=tuple)
    """The positions of the samples that were left out for their extreme values."""
