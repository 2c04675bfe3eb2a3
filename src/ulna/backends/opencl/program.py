"""A plan that the driver has built, and the sessions that run it."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyopencl as cl

from ulna.backends import Program
from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.geometry import geometry_of
from ulna.backends.opencl.plan import ALL_WELL, DevicePlan
from ulna.backends.opencl.session import Session
from ulna.errors import Error, InputError
from ulna.graph.dimensions import Sizes
from ulna.records import Array, Record

log = logging.getLogger("ulna")


class DeviceProgram(Program):
    def __init__(self, plan: DevicePlan, device: Device) -> None:
        self.plan, self.device = plan, device
        self.geometry = geometry_of(plan, device.largest_block)
        self._idle: list[Session] = []
        with _reporting(device):
            self.context = _context(device.handle)
            self.code = self._build() if plan.launches else None
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            self.constants = {
                position: cl.Buffer(self.context, flags, hostbuf=block.content)
                for position, block in enumerate(plan.blocks)
                if block.content is not None
            }

    def run(self, inputs: Sequence[Array], sizes: Sizes) -> list[Array]:
        with self._session(sizes) as session:
            outputs, status = session.run(inputs)
        if status != ALL_WELL:
            raise InputError(self.plan.problems[status])
        return outputs

    def save(self) -> Record:
        if self.plan.binary or not self.code:
            return self.plan
        with _reporting(self.device):
            return replace(self.plan, binary=self.code.binaries[0])

    def time_launches(self, repeats: int, sizes: Sizes) -> Array:
        """[repeats, launches]: the seconds that each launch takes on the device, over zeros."""
        with _reporting(self.device):
            session = self._new_session(cl.command_queue_properties.PROFILING_ENABLE)
            session.resize(self.geometry, sizes)
            session.clear()
            rounds = [session.enqueue() for _ in range(1 + repeats)][1:]  # The first warms the caches.
            session.queue.finish()
            seconds = np.zeros((repeats, len(self.plan.launches)))
            has_work = np.array(self.geometry(sizes).items) > 0
            seconds[:, has_work] = [[(e.profile.end - e.profile.start) / 1e9 for e in events] for events in rounds]
            return seconds

    def time_run(self, sizes: Sizes) -> float:
        """The seconds from the first launch to the end of the last, as the host sees them."""
        with self._session(sizes) as session:
            session.clear()
            start = time.perf_counter()
            session.enqueue()
            session.queue.finish()
            return time.perf_counter() - start

    @contextlib.contextmanager
    def _session(self, sizes: Sizes) -> Iterator[Session]:
        """One that a failure of the driver has left in an unknown state is not used again."""
        with _reporting(self.device):
            try:
                session = self._idle.pop()
            except IndexError:
                session = self._new_session()
            try:
                session.resize(self.geometry, sizes)
            except InputError:
                self._idle.append(session)
                raise
            try:
                yield session
            except BaseException:
                session.queue.finish()  # Kernels may be reading the caller's arrays.
                raise
        self._idle.append(session)

    def _new_session(self, properties: int = 0) -> Session:
        queue = cl.CommandQueue(self.context, properties=properties)  # type: ignore[arg-type]
        return Session(self.plan, self.device, queue, self.code, self.constants)

    def _build(self) -> cl.Program:
        options = [f"-cl-std={self.device.language}", "-w"]
        options += ["-cl-fp32-correctly-rounded-divide-sqrt"] * self.device.exact_division
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            if self.plan.binary:
                try:
                    return cl.Program(self.context, [self.device.handle], [self.plan.binary]).build(options)
                except cl.Error as error:
                    log.info("the OpenCL driver refuses its cached program, so it is compiled again: %s", error)
            return cl.Program(self.context, self.plan.source).build(options, cache_dir=False)  # type: ignore[arg-type]


@functools.cache
def _context(device: cl.Device) -> cl.Context:
    return cl.Context([device])


@contextlib.contextmanager
def _reporting(device: Device) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise Error(f"the OpenCL device {device.name} failed: {error}") from error
