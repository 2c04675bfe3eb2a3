"""The profiler of a loaded network."""

from __future__ import annotations

import statistics
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ulna.compat.engine import raising
from ulna.runtime import Model

if TYPE_CHECKING:
    from ulna.compat.reports import Timings

__all__ = ["IProfiler", "ProfilerData", "get_profiling_data"]


class IProfiler:
    def __init__(self, model: Model, enabled: bool) -> None:
        self._model, self._enabled = model, enabled

    @cached_property
    def timings(self) -> Timings:
        from ulna.compat.reports import Timings

        return Timings(self._model)

    def EnableProfiling(self, enableProfiling: bool) -> None:
        self._enabled = bool(enableProfiling)

    def IsProfilingEnabled(self) -> bool:
        return self._enabled

    def as_json(self) -> str:
        with raising(RuntimeError):
            return self.timings.as_json()

    def event_log(self) -> str:
        """A table of each event's times over the runs."""
        whole, workloads = get_profiling_data(self)
        lines = ["Event Stats - Name | Avg (ms) | Min (ms) | Max (ms) | Total (ms) | Count"]
        for name, event in ({"EnqueueWorkload": whole} | workloads).items():
            if times := event["execution_time"]:
                figures = (f"{summary(times) / 1e3:.6f}" for summary in (statistics.fmean, min, max, sum))
                lines.append(" | ".join([name, *figures, str(len(times))]))
        return "\n".join(lines) + "\n"


class ProfilerData(NamedTuple):
    inference_data: dict[str, Any]
    per_workload_execution_data: dict[str, dict[str, Any]]


def get_profiling_data(profiler: IProfiler) -> ProfilerData:
    def event(microseconds: list[float]) -> dict[str, Any]:
        return {"time_unit": "us", "execution_time": list(microseconds)}

    with raising(RuntimeError):
        workloads = profiler.timings.workloads()
    by_name = {each.name: event(each.microseconds) | {"backend": each.backend} for each in workloads}
    return ProfilerData(event(profiler.timings.microseconds), by_name)
