"""Choosing each kernel's tiling: from the tuning file, by measuring, or by a guess.

A measured tiling is kept only if it wins by more than the noise, first alone and then in the whole model.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ulna.backends.opencl.compiler import Compilation, LoweredGraph
from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.program import DeviceProgram
from ulna.backends.opencl.separable import Separable
from ulna.backends.opencl.tiling import Tiling, choices, describe, distances, guess, usual_sizes
from ulna.backends.opencl.tuning_file import TunedTiling, TuningFile
from ulna.errors import InputError
from ulna.graph import Graph
from ulna.graph.dimensions import Sizes
from ulna.lowering.primitives import Contraction, Primitive
from ulna.lowering.routine import Task
from ulna.records import Array

log = logging.getLogger("ulna")

REPEATS = {"rapid": 7, "normal": 11, "exhaustive": 21}
COVERED = {"rapid": 0.7, "normal": 0.95, "exhaustive": 1.0}
"""The share of a run's time that the measured kernels make up. Compiling the others' candidates would not pay."""
RUNS = 21
"""Of the whole model, with and without the new tilings."""
LEAST_GAIN, LEAST_GAIN_OF_A_MODEL = 0.05, 0.01


class Tuner:
    def __init__(self, graph: Graph, device: Device, level: str, file: TuningFile) -> None:
        self.graph, self.sizes = graph, usual_sizes(graph)
        self.device, self.level, self.file = device, level, file

    def compile(self) -> DeviceProgram:
        """Its plan's `tuned` has what the file should gain."""
        apart = {key for key, entry in self.file.entries.items() if entry.apart and entry.is_from_at_least(self.level)}
        lowered = self._lowered(apart)
        program = self._built(lowered, {})
        if self.level == "off":
            return program
        try:
            program.geometry(self.sizes)
        except InputError as error:
            log.warning("to tune this model, give its inputs shapes: at %s, %s", self.sizes, error)
            return program
        tuned = {}
        if pairs := {key: each for key, each in self._unsettled(lowered).items() if isinstance(each, Separable)}:
            split = self._lowered(apart | set(pairs))
            if _is_faster(rival := self._built(split, {}), program, self.sizes):
                lowered, program = split, rival
                tuned = {key: TunedTiling(*self._tiling(pair), self.level, True) for key, pair in pairs.items()}
        # Those that are not measured are settled too, or each load would go on to the next most costly.
        tilings = {key: self._tiling(primitive) for key, primitive in self._unsettled(lowered).items()}
        winners = tilings | {key: self._best(p, tilings[key]) for key, p in self._costly(lowered, program).items()}
        if winners != tilings and _is_faster(rival := self._built(lowered, winners), program, self.sizes):
            program, tilings = rival, winners
        tuned |= {key: TunedTiling(*tiling, self.level) for key, tiling in tilings.items()}
        program.plan = replace(program.plan, tuned=tuned)
        return program

    def _lowered(self, apart: Container[str]) -> LoweredGraph:
        return LoweredGraph(self.graph, self.device, lambda pair: self._key(pair) in apart)

    def _built(self, lowered: LoweredGraph, tilings: Mapping[str, Tiling]) -> DeviceProgram:
        plan = lowered.plan(lambda primitive: tilings.get(self._key(primitive)) or self._tiling(primitive))
        return DeviceProgram(plan, self.device)

    def _key(self, primitive: Primitive) -> str:
        layer = primitive.pointwise if isinstance(primitive, Separable) else primitive
        in_float16 = self.device.float16 and isinstance(layer, Contraction) and layer.weights.dtype.kind == "f"
        return describe(primitive, self.sizes) + ", in float16" * in_float16

    def _tiling(self, primitive: Primitive) -> Tiling:
        """Without measuring."""
        entry = self.file.entries.get(self._key(primitive))
        known = entry and Tiling(entry.lanes, entry.rows, entry.group)
        return (
            known if known and known in choices(primitive, self.device) else guess(primitive, self.device, self.sizes)
        )

    def _unsettled(self, lowered: LoweredGraph) -> dict[str, Primitive]:
        """The kernels that have a choice, which the file has not made with as much care."""
        primitives = {self._key(item.primitive): item.primitive for item in lowered.work if isinstance(item, Task)}
        settled = {key for key, entry in self.file.entries.items() if entry.is_from_at_least(self.level)}
        return {key: p for key, p in primitives.items() if key not in settled and len(choices(p, self.device)) > 1}

    def _costly(self, lowered: LoweredGraph, program: DeviceProgram) -> dict[str, Primitive]:
        if not (unsettled := self._unsettled(lowered)):
            return {}
        seconds: Counter[str] = Counter()
        for item, time in zip(lowered.work, np.median(program.time_launches(3, self.sizes), axis=0), strict=True):
            if isinstance(item, Task):
                seconds[self._key(item.primitive)] += time
        costly, covered = {}, 0.0
        for key, time in seconds.most_common():
            if key in unsettled and covered <= COVERED[self.level] * seconds.total():
                costly[key] = unsettled[key]
            covered += time
        return costly

    def _best(self, primitive: Primitive, start: Tiling) -> Tiling:
        near = candidates(choices(primitive, self.device), start, self.level)
        task, tilings = Task(primitive, ()), list(dict.fromkeys([start, *near]))
        compilation = Compilation([task], self.device, self.sizes)
        program = DeviceProgram(compilation.plan([compilation.launch(task, each) for each in tilings]), self.device)
        fastest = int(np.median(program.time_launches(REPEATS[self.level], self.sizes), axis=0).argmin())
        # The least of many noisy times is too good to be true, so fresh ones decide.
        seconds = program.time_launches(REPEATS[self.level], self.sizes)
        best = tilings[fastest] if wins(seconds[:, fastest], seconds[:, 0], LEAST_GAIN) else start
        log.info("tuned %s: %s", self._key(primitive), best)
        return best


def _is_faster(rival: DeviceProgram, program: DeviceProgram, sizes: Sizes) -> bool:
    """They take turns, so that a clock which drifts treats both alike."""
    new, old = np.array([[rival.time_run(sizes), program.time_run(sizes)] for _ in range(1 + RUNS)])[1:].T
    log.info("a run takes %.3f ms, and %.3f ms with a change", 1e3 * np.median(old), 1e3 * np.median(new))
    return wins(new, old, LEAST_GAIN_OF_A_MODEL)


def wins(new: Array, old: Array, least_gain: float) -> bool:
    """Whether new times are below old ones by a share of those, and by more than the spread of either."""
    (low, middle, high), (old_low, old_middle, old_high) = (np.percentile(each, (25, 50, 75)) for each in (new, old))
    return bool(old_middle - middle > max(least_gain * old_middle, high - low, old_high - old_low))


def candidates(valid: Sequence[Tiling], start: Tiling, level: str) -> list[Tiling]:
    """Each tile costs a compilation, so the levels differ in how many doublings from the guess they look."""
    if level == "exhaustive":
        return list(valid)
    tile_reach, group_reach = (1, 1) if level == "rapid" else (2, 3)
    near = ((tiling, distances(tiling, start)) for tiling in valid)
    return [tiling for tiling, (lanes, rows, group) in near if lanes + rows <= tile_reach and group <= group_reach]
