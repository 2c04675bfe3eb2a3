"""The backend that writes OpenCL C 1.2 for a GPU.

pyopencl is optional, and a load from the cache needs no code generator, so both are imported late.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from ulna.backends import Backend, Options, Program, Support
from ulna.backends.opencl import devices
from ulna.backends.opencl.plan import DevicePlan
from ulna.backends.opencl.tuning_file import TuningFile
from ulna.errors import UnsupportedError
from ulna.graph import Graph, Node
from ulna.graph.dimensions import UndecidableError
from ulna.records import Record

log = logging.getLogger("ulna")


class OpenclBackend(Backend):
    name = "opencl"
    has_own_memory = True

    def __init__(self, options: Options) -> None:
        """With no device it declines every node, so that one list of backends serves machines with and without."""
        super().__init__(options)
        self._missing: str | None = None
        try:
            device = devices.choose(options.device)
        except devices.NoDeviceError as error:
            self._missing = str(error)
            log.warning("%s", error)
        else:
            self.device = replace(device, float16=device.float16 and options.float16)
            self.tuning_file = TuningFile(options.tuning_file, device.name)

    def supports(self, node: Node) -> Support:
        from ulna.backends.opencl.compiler import require_kernels

        if self._missing:
            return Support(self._missing)
        try:
            require_kernels(node, self.device)
        except UndecidableError:
            raise
        except UnsupportedError as error:
            return Support(str(error))
        return Support()

    def compile(self, graph: Graph) -> Program:
        from ulna.backends.opencl.tuner import Tuner

        program = Tuner(graph, self.device, self.options.tuning, self.tuning_file).compile()
        self.tuning_file.add(program.plan.tuned)
        return program

    def restore(self, saved: Record) -> Program:
        from ulna.backends.opencl.program import DeviceProgram

        assert isinstance(saved, DevicePlan)
        self.tuning_file.add(saved.tuned)  # Also on a cache hit: whoever asks for tuning expects the file.
        return DeviceProgram(saved, self.device)

    def fingerprint(self) -> str:
        return self._missing or f"{self.device} {self.tuning_file.entries}"
