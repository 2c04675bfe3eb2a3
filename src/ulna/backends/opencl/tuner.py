"""Choosing each kernel's tiling: from the tuning file, by measuring, or by a guess."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from ulna.backends.opencl.compiler import Compilation
from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.program import DeviceProgram
from ulna.backends.opencl.tiling import Tiling, choices, describe, distances, guess
from ulna.backends.opencl.tuning_file import TunedTiling, TuningFile
from ulna.lowering.primitives import Contraction, Map, Primitive
from ulna.lowering.routine import Task

log = logging.getLogger("ulna")

REPEATS = {"rapid": 3, "normal": 5, "exhaustive": 9}
SMALLEST_TUNED_MAP = 4096
"""In elements. A smaller one costs only its launch."""


class Tuner:
    def __init__(self, device: Device, level: str, file: TuningFile) -> None:
        self.device, self.level, self.file = device, level, file
        self.measured: dict[str, TunedTiling] = {}

    def tiling(self, primitive: Primitive) -> Tiling:
        key, valid = describe(primitive), choices(primitive, self.device)
        if self.device.float16 and isinstance(primitive, Contraction) and primitive.weights.dtype.kind == "f":
            key += ", in float16"
        entry = self.measured.get(key) or self.file.entries.get(key)
        if entry and entry.is_from_at_least(self.level):
            known = Tiling(entry.lanes, entry.rows, entry.group)
            if known in valid:
                return known
        best = guess(primitive, self.device)
        is_small = isinstance(primitive, Map) and primitive.output.buffer.size < SMALLEST_TUNED_MAP
        if self.level == "off" or is_small or len(valid) == 1:
            return best
        best = self._fastest(primitive, sorted(candidates(valid, best, self.level), key=lambda other: other != best))
        self.measured[key] = TunedTiling(*best, self.level)
        log.info("tuned %s: %s", key, best)
        return best

    def _fastest(self, primitive: Primitive, tilings: Sequence[Tiling]) -> Tiling:
        task = Task(primitive, ())
        compilation = Compilation([task], self.device)
        plan = compilation.plan([compilation.launch(task, tiling) for tiling in tilings])
        seconds = DeviceProgram(plan, self.device).time_launches(REPEATS[self.level])
        return tilings[seconds.index(min(seconds))]


def candidates(valid: Sequence[Tiling], start: Tiling, level: str) -> list[Tiling]:
    """Each tile costs a compilation, so the levels differ in how many doublings from the guess they look."""
    if level == "exhaustive":
        return list(valid)
    tile_reach, group_reach = (1, 1) if level == "rapid" else (2, 3)
    near = ((tiling, distances(tiling, start)) for tiling in valid)
    return [tiling for tiling, (lanes, rows, group) in near if lanes + rows <= tile_reach and group <= group_reach]
