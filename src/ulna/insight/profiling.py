"""`ulna.profile`: where a run's time goes."""

from __future__ import annotations

import functools
import json
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ulna.backends.cpu.backend import CpuBackend
from ulna.errors import Error
from ulna.graph import Source
from ulna.insight.arenas import Arena
from ulna.insight.layers import all_nodes, graph_of, label, multiply_adds
from ulna.insight.peak import peak_gops
from ulna.insight.recording import PARTITION, Event, Recording, recorded_twin
from ulna.loading import load, origin_of
from ulna.records import Array
from ulna.runtime import Model
from ulna.runtime.model import named_inputs

_NO_LAYER = Source("(copy)", "copy")
"""For an output that is one of the inputs."""
Row: TypeAlias = tuple[Source, str]
"""A layer and a backend."""


@dataclass(frozen=True)
class LayerTime:
    name: str
    operator: str
    index: int | None
    backend: str
    kernels: tuple[str, ...]
    fused: tuple[str, ...]
    """The other layers whose work its kernels do, as "operator name"."""
    time_ms: float
    """Its share of the elapsed time: an instant is divided among the threads that are at work then."""
    multiply_adds: int
    gops: float | None
    of_peak: float | None
    """`gops` as a share of the peak of all threads for its arithmetic, on the cpu backend."""

    @property
    def fused_operators(self) -> list[str]:
        return list(dict.fromkeys(layer.partition(" ")[0] for layer in self.fused))


@dataclass(frozen=True)
class Profile:
    """Times are medians of `runs` runs."""

    model: str
    runs: int
    threads: int
    latency_ms: float
    """Of `Model.run` with no timers inside."""
    peak_gops: dict[str, float]
    """Of one core, for "float32" and "int8". Empty without the cpu backend."""
    layers: tuple[LayerTime, ...]
    """In the order in which they start."""
    arenas: tuple[Arena, ...]
    """One for each program of the cpu backend."""
    _calls: Sequence[tuple[Row, Event]] = field(repr=False)
    """Of the median run."""

    @property
    def time_ms(self) -> float:
        return sum(layer.time_ms for layer in self.layers)

    @property
    def multiply_adds(self) -> int:
        return sum(layer.multiply_adds for layer in self.layers)

    def as_dict(self) -> dict[str, Any]:
        totals = ("model", "runs", "threads", "latency_ms", "time_ms", "multiply_adds", "peak_gops")
        parts = {"layers": list(map(asdict, self.layers)), "arenas": list(map(asdict, self.arenas))}
        return {name: getattr(self, name) for name in totals} | parts

    def chrome_trace(self) -> str:
        """Every call of one run on its thread, as JSON for Perfetto."""
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self.model}},
            *(
                {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread + 1, "args": {"name": f"thread {thread}"}}
                for thread in sorted({event.thread for _, event in self._calls})
            ),
        ]
        for (layer, backend), event in self._calls:
            events.append(
                {"ph": "X", "name": label(layer), "cat": layer.operator, "pid": 1, "tid": event.thread + 1}
                | {"ts": event.start / 1e3, "dur": (event.end - event.start) / 1e3}
                | {"args": {"backend": backend, "kernel": event.kernel, "fused": _others(event.sources, layer)}}
            )
        return json.dumps({"displayTimeUnit": "ns", "traceEvents": events})

    def html(self) -> str:
        """A page that needs no other file."""
        from ulna.insight.report import render

        return render(self)


def profile(model: Model, inputs: Mapping[str, ArrayLike] | ArrayLike, *, runs: int = 20) -> Profile:
    """Time each layer of a twin of the model, which has the same code. Every run starts from fresh state."""
    if not isinstance(runs, Integral) or runs < 1:
        raise Error(f"runs must be a positive integer, not {runs!r}")
    origin, arrays = origin_of(model), named_inputs(model, inputs)
    resized = {s.name: arrays[s.name].shape for s in model.inputs if s.open_axes and arrays[s.name].shape != s.shape}
    graph, backends = graph_of(origin, resized), origin.backends
    with load(origin.source, **origin.options) as plain:
        latency = statistics.median(list(_latencies(plain, arrays, runs + 1))[1:])

    recordings: list[Recording] = []
    with recorded_twin(graph, origin, recordings) as twin:
        for _ in range(runs + 1):
            recordings.append(Recording())
            twin.reset()
            twin.run(arrays)
    recordings = sorted(recordings[1:], key=lambda recording: recording.end)
    typical, threads = recordings[len(recordings) // 2], backends[0].options.threads

    targets = [backend.target for backend in backends if isinstance(backend, CpuBackend)]
    peaks = {dtype: peak_gops(target, dtype) for target in targets for dtype in ("float32", "int8")}
    weighty = {node.sources[0] for node in all_nodes(graph) if node.sources and multiply_adds(node) != 0}
    weighty |= {_lead(products.sources, weighty) for products in typical.multiply_adds}

    lead = functools.partial(_lead, weighty=weighty)

    return Profile(
        origin.source.name if isinstance(origin.source, Path) else "model",
        int(runs),
        threads,
        1e3 * latency,
        peaks,
        tuple(_layers(recordings, typical, lead, {dtype: peak * threads for dtype, peak in peaks.items()})),
        tuple(filter(None, (Arena.of(plan, sizes, threads, lead) for plan, sizes in typical.native.items()))),
        [((lead(event.sources), event.backend), event) for event in typical.events],
    )


def _latencies(model: Model, arrays: Mapping[str, Array], runs: int) -> Iterator[float]:
    for _ in range(runs):
        model.reset()
        start = time.perf_counter()
        model.run(arrays)
        yield time.perf_counter() - start


def _lead(sources: Sequence[Source], weighty: Container[Source]) -> Source:
    """The layer that fused work is listed under: a convolution, say, and not the padding before it."""
    leading = (source for source in sources if source in weighty or source.operator == PARTITION)
    return next(leading, sources[0] if sources else _NO_LAYER)


def _others(sources: Sequence[Source], lead: Source) -> tuple[str, ...]:
    return tuple(f"{source.operator} {label(source)}" for source in dict.fromkeys(sources) if source != lead)


def _layers(
    recordings: Sequence[Recording],
    typical: Recording,
    lead: Callable[[Sequence[Source]], Source],
    peaks: Mapping[str, float],
) -> Iterator[LayerTime]:
    times: list[Counter[Row]] = [Counter() for _ in recordings]
    for totals, recording in zip(times, recordings, strict=True):
        for event, share in zip(recording.events, elapsed_shares(recording.events), strict=True):
            totals[lead(event.sources), event.backend] += share
    events: dict[Row, list[Event]] = defaultdict(list)
    for event in sorted(typical.events, key=lambda event: event.start):
        events[lead(event.sources), event.backend].append(event)
    # A layer's multiply-adds go to the row that it leads, or else to the first that it is fused into.
    homes = {source: row for row in reversed(events) for event in events[row] for source in event.sources}
    homes |= {row[0]: row for row in reversed(events)}
    work: dict[Row, Counter[str]] = defaultdict(Counter)
    for products, count in typical.multiply_adds.items():
        if home := homes.get(lead(products.sources)):
            work[home]["int8" if products.is_integer else "float32"] += count

    for row, own in events.items():
        (layer, backend), nanoseconds = row, statistics.median(totals[row] for totals in times)
        gops = of_peak = None
        if (count := work[row].total()) and nanoseconds:
            gops = 2 * count / nanoseconds
            if backend == CpuBackend.name:
                of_peak = sum(2 * part / peaks[dtype] for dtype, part in work[row].items()) / nanoseconds
        kernels = tuple(dict.fromkeys(event.kernel for event in own))
        fused = _others([source for event in own for source in event.sources], layer)
        heading = label(layer), layer.operator, layer.index, backend
        yield LayerTime(*heading, kernels, fused, nanoseconds / 1e6, count, gops, of_peak)


def elapsed_shares(events: Sequence[Event]) -> list[int]:
    """Each event's nanoseconds, with every instant divided among the events that overlap there."""
    edges = np.array([(event.start, event.end) for event in events], np.int64).reshape(-1, 2)
    instants, positions = np.unique(edges, return_inverse=True)
    starts, ends = positions.reshape(-1, 2).T
    active = np.cumsum(np.bincount(starts, minlength=len(instants)) - np.bincount(ends, minlength=len(instants)))
    passed = np.concatenate([[0], np.cumsum(np.diff(instants) / np.maximum(active[:-1], 1))])
    return np.rint(passed[ends] - passed[starts]).astype(np.int64).tolist()
