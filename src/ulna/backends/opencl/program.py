"""Running a plan on a device: copy the inputs in, queue every launch, and wait once, for the outputs."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyopencl as cl

from ulna.backends import Program
from ulna.backends.opencl.devices import Device
from ulna.backends.opencl.plan import ALL_WELL, DevicePlace, DevicePlan, Launch, LaunchLoop
from ulna.errors import Error, InputError
from ulna.graph.dimensions import Sizes
from ulna.records import Array, Record

log = logging.getLogger("ulna")

TURNS_IN_FLIGHT = 256
"""A long loop waits for the device this often, which bounds the queue's memory."""


class DeviceProgram(Program):
    def __init__(self, plan: DevicePlan, device: Device) -> None:
        self.plan, self.device = plan, device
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
        with _reporting(self.device):
            try:
                session = self._idle.pop()
            except IndexError:
                session = Session(self)
            outputs, status = session.run(inputs)
        self._idle.append(session)
        if status != ALL_WELL:
            raise InputError(self.plan.problems[status])
        return outputs

    def save(self) -> Record:
        if self.plan.binary or not self.code:
            return self.plan
        with _reporting(self.device):
            return replace(self.plan, binary=self.code.binaries[0])

    def time_launches(self, repeats: int) -> list[float]:
        """The least seconds that each launch of a plan with no loop takes on the device, over zeros."""
        with _reporting(self.device):
            session = Session(self, cl.command_queue_properties.PROFILING_ENABLE)
            session.clear()
            calls = [call for call in session.calls if isinstance(call, _Call)]
            rounds = [[call.enqueue(session.queue, {}) for call in calls] for _ in range(repeats)]
            session.queue.finish()
            nanoseconds = [[event.profile.end - event.profile.start for event in events] for events in rounds]
        return (np.min(nanoseconds, axis=0) / 1e9).tolist()

    def _build(self) -> cl.Program:
        options = ["-cl-std=CL1.2", "-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.device.exact_division]
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            if self.plan.binary:
                try:
                    return cl.Program(self.context, [self.device.handle], [self.plan.binary]).build(options)
                except cl.Error as error:
                    log.info("the OpenCL driver refuses its cached program, so it is compiled again: %s", error)
            return cl.Program(self.context, self.plan.source).build(options, cache_dir=False)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Call:
    """A launch whose arguments are set, but for the indices of loops."""

    kernel: cl.Kernel
    items: tuple[int]
    group: tuple[int]
    indices: list[tuple[int, str]]

    def enqueue(self, queue: cl.CommandQueue, turns: Mapping[str, int]) -> cl.Event:
        for position, name in self.indices:
            self.kernel.set_arg(position, np.uint32(turns.get(name, 0)))
        return cl.enqueue_nd_range_kernel(queue, self.kernel, self.items, self.group)


@dataclass(frozen=True)
class _Loop:
    index: str
    count: int
    body: list[_Call | _Loop]


class Session:
    """What one run at a time uses: a queue, an arena, and kernels that point into it."""

    def __init__(self, program: DeviceProgram, properties: int = 0) -> None:
        self.plan, self._constants = program.plan, program.constants
        self.queue = cl.CommandQueue(program.context, properties=properties)  # type: ignore[arg-type]
        self.buffers = [
            program.constants.get(position) or cl.Buffer(program.context, cl.mem_flags.READ_WRITE, block.size)
            for position, block in enumerate(self.plan.blocks)
        ]
        self.calls = [self._prepared(launch, program) for launch in self.plan.launches]

    def run(self, inputs: Sequence[Array]) -> tuple[list[Array], int]:
        """The outputs and the status word."""
        plan = self.plan
        outputs = [np.empty(type.static_shape, type.dtype) for type, _ in plan.outputs]
        all_well, status = np.full((2, 1), ALL_WELL, np.uint32)
        copies = []  # Dropping the event of a copy would wait for it.
        for array, place in zip((all_well, *inputs), (plan.status, *plan.inputs), strict=True):
            if place:
                target = self.buffers[place.block]
                copies.append(
                    cl.enqueue_copy(self.queue, target, _bytes(array), dst_offset=place.offset, is_blocking=False)
                )
        self._enqueue(self.calls, {})
        for array, place in zip((status, *outputs), (plan.status, *(place for _, place in plan.outputs)), strict=True):
            if place:
                source = self.buffers[place.block]
                copies.append(
                    cl.enqueue_copy(self.queue, _bytes(array), source, src_offset=place.offset, is_blocking=False)
                )
        self.queue.finish()
        return outputs, int(status[0])

    def clear(self) -> None:
        for position, buffer in enumerate(self.buffers):
            if position not in self._constants:
                cl.enqueue_copy(self.queue, buffer, np.zeros(buffer.size, np.uint8))

    def _enqueue(self, calls: Sequence[_Call | _Loop], turns: dict[str, int]) -> None:
        for call in calls:
            if isinstance(call, _Call):
                call.enqueue(self.queue, turns)
                continue
            for turn in range(call.count):
                turns[call.index] = turn
                self._enqueue(call.body, turns)
                if (turn + 1) % TURNS_IN_FLIGHT == 0:
                    self.queue.finish()

    def _prepared(self, launch: Launch | LaunchLoop, program: DeviceProgram) -> _Call | _Loop:
        if isinstance(launch, LaunchLoop):
            return _Loop(launch.index, launch.count, [self._prepared(inner, program) for inner in launch.body])
        assert program.code
        kernel, indices = cl.Kernel(program.code, launch.kernel), []
        for position, argument in enumerate(launch.arguments):
            if isinstance(argument, DevicePlace):
                kernel.set_arg(position, self.buffers[argument.block])
            elif isinstance(argument, str):
                indices.append((position, argument))
            else:
                kernel.set_arg(position, np.uint32(argument))
        # On a Mali, the more registers a kernel takes, the smaller its groups must be.
        largest = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, program.device.handle)
        group = min(launch.group, largest)
        groups = -(-launch.items // (launch.group if launch.in_teams else group))
        return _Call(kernel, (groups * group,), (group,), indices)


def _bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@functools.cache
def _context(device: cl.Device) -> cl.Context:
    return cl.Context([device])


@contextlib.contextmanager
def _reporting(device: Device) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise Error(f"the OpenCL device {device.name} failed: {error}") from error
