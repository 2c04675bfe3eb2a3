"""Describing a model's outputs: statistics for any tensor, and the best classes for a vector of scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ulna import TensorSpec
from ulna.records import Array

VALUES_SHOWN = 16


def class_count(shape: Sequence[int]) -> int | None:
    """The number of classes, if the shape is that of one vector of scores for each item of a batch."""
    extents = [extent for extent in (shape[1:] or shape) if extent != 1]
    return extents[0] if len(extents) == 1 and 0 not in shape else None


def summarize(spec: TensorSpec, array: Array) -> dict[str, Any]:
    """Statistics are of real values, also where the tensor is quantized."""
    summary: dict[str, Any] = {"name": spec.name, "dtype": array.dtype.name, "shape": list(array.shape)}
    real = spec.dequantize(array)
    if real.dtype.kind in "biuf":
        if real.size:
            with np.errstate(all="ignore"):
                summary |= {"min": real.min().item(), "max": real.max().item(), "mean": real.mean(dtype=float).item()}
        if real.size <= VALUES_SHOWN:
            summary["values"] = real.ravel().tolist()
    return summary


def best_classes(scores: Array, top: int, names: Sequence[str] | None) -> list[list[dict[str, Any]]]:
    """For each item of the batch, the best first. Of equal scores the lower index wins, and NaN comes last."""
    return [
        [
            {"index": index, "label": names[index] if names else None, "score": row[index].item()}
            for index in np.argsort(-row, kind="stable")[:top].tolist()
        ]
        for row in scores.astype(np.float64).reshape(-1, class_count(scores.shape) or 1)
    ]


def as_lines(summary: dict[str, Any]) -> Iterator[str]:
    yield f"{summary['name']}  {summary['dtype']}{summary['shape']}"
    if batch := summary.get("classes"):
        for position, classes in enumerate(batch):
            if len(batch) > 1:
                yield f" item {position}"
            for entry in classes:
                yield f"  {entry['score']:8.4f}  {entry['index']:5}  {entry['label'] or ''}".rstrip()
    elif labels := summary.get("labels"):
        shown = [label or "?" for label in labels[:VALUES_SHOWN]]
        yield "  " + ", ".join(shown + ["..."] * (len(labels) > VALUES_SHOWN))
    elif values := summary.get("values"):
        yield "  " + " ".join(map(_number, values))
    elif "min" in summary:
        yield "  " + "  ".join(f"{statistic} {_number(summary[statistic])}" for statistic in ("min", "max", "mean"))


def _number(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
