"""An exported object as IR: its entry points, around the same kernels and interpreter that run in Python.

A run is a meeting of the caller's threads. The first to arrive leads: it describes the job, and declares it
finished. The last to leave resets the counters. No thread ever waits for one that has not arrived.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
from collections.abc import Iterator

from ulna.backends.cpu import ir, machine
from ulna.backends.cpu.compiler import Compilation
from ulna.backends.cpu.export import processor
from ulna.backends.cpu.export.layout import End, Layout, ProgramPlaces, Status
from ulna.backends.cpu.ir import INT32, INT64, Function, Index, Pointer, Value
from ulna.backends.cpu.machine.interpreter import INTERPRET
from ulna.backends.cpu.machine.sharing import HELP, await_count
from ulna.backends.cpu.machine.words import BYTE, address_of, call, copy, get, put, read_word, update_word
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.runtime.abi import ALIGNMENT, Job, Pool

_POINTER_WORD = "{ptr, [0 x i64]}"
"""The interpreter keeps a pointer in an int64, whatever its own size."""


class Stage(enum.IntEnum):
    IDLE = 0
    STARTED = 1
    FINISHED = 2


def module_text(compilation: Compilation, layout: Layout, name: str) -> str:
    """Only the entry points are visible to the linker. No other name here can end as theirs do."""
    runtime = machine.functions(compilation.recipes)
    entries = {"prepare": _prepare(layout), "start": _start(layout), "meet": _meet(layout, compilation.recipes)}
    kernels = list(compilation.kernels)
    pool = ["sched_yield" if word == Pool.YIELD else None for word in range(Pool.MAILBOXES)]
    signature = "".join(f"\\{byte:02x}" for byte in layout.signature)
    head, room = f"[{len(layout.signature)} x i8]", f"[{len(layout.data)} x i8]"
    return f"""
source_filename = "{name}"
; `externally_initialized` keeps LLVM from folding the zeros that stand for the data.
@data = internal externally_initialized constant {{{head}, {room}}}
  {{{head} c"{signature}", {room} zeroinitializer}}, align {ALIGNMENT}
@kernels = internal constant {_pointer_words(kernels)}
@pool = internal constant {_pointer_words(pool)}
declare i32 @sched_yield()

define i32 @{name}_init(ptr %arena) nounwind {{
  %status = call i32 @prepare(ptr %arena)
  ret i32 %status
}}

define i32 @{name}_run(ptr %arena, ptr %inputs, ptr %outputs) nounwind {{
  %status = call i32 @{name}_run_shared(ptr %arena, ptr %inputs, ptr %outputs, i32 1)
  ret i32 %status
}}

define i32 @{name}_run_shared(ptr %arena, ptr %inputs, ptr %outputs, i32 %threads) nounwind {{
  %status = call i32 @{name}_run_sized(ptr %arena, ptr %inputs, ptr null, ptr %outputs, ptr null, i32 %threads)
  ret i32 %status
}}

define i32 @{name}_run_sized(ptr %arena, ptr %inputs, ptr %given, ptr %outputs, ptr %found, i32 %threads) nounwind {{
  %count = alloca i32
  store i32 %threads, ptr %count
  %status = call i32 @meet(ptr %arena, ptr %inputs, ptr %given, ptr %outputs, ptr %found, ptr %count)
  ret i32 %status
}}

{ir.module(compilation.kernels | runtime | entries, linkage="internal")}
"""


def _pointer_words(functions: list[str] | list[str | None]) -> str:
    words = (f"{_POINTER_WORD} {{ptr {f'@{name}' if name else 'null'}, [0 x i64] []}}" for name in functions)
    return f"[{len(functions)} x {_POINTER_WORD}] [{', '.join(words)}]"


def _refuse(condition: Value, status: Status) -> None:
    function = condition.function
    with function.when(condition):
        function.finish(int(status))


def _refuse_bad_arena(arena: Pointer) -> None:
    _refuse(address_of(arena).equals(0) | (address_of(arena) & (ALIGNMENT - 1)).differs(0), Status.BAD_ARGUMENT)


def _in_arena(function: Function, offset: int) -> Pointer:
    return function.parameters[0].to(BYTE) + offset


def _in_data(function: Function, layout: Layout, offset: int) -> Pointer:
    return Pointer(function, "@data", BYTE) + (len(layout.signature) + offset)


def _mark(layout: Layout) -> int:
    return int.from_bytes(layout.signature[:8], "little", signed=True)


def _element(array: Pointer, position: int) -> Pointer:
    """From one of the caller's arrays of pointers."""
    return array.function.pointer(f"getelementptr ptr, {array}, i32 {position}", BYTE).load_pointer(BYTE)


def _prepare(layout: Layout) -> Function:
    """prepare(arena) does nothing that a lesser processor cannot, until it knows that this is not one."""
    function = Function(1)
    (arena,) = function.parameters
    _refuse_bad_arena(arena)
    for lacking in processor.shortfalls(function, layout.target):
        _refuse(lacking, Status.WRONG_PROCESSOR)
    function.finish(function.call("start", INT32, 1, arena))
    return function


def _start(layout: Layout) -> Function:
    function = Function(1)
    (arena,) = function.parameters
    with function.loop(0, layout.cleared_bytes // 8) as word:
        (arena + word).store(0)
    for state, end in zip(layout.states, layout.inputs[layout.input_count :], strict=True):
        for axis, extent in enumerate(state.initial_shape):
            put(_in_arena(function, state.extents).to(INT64), axis, extent)
        if state.initial is not None:
            size = End(end.type, state.initial_shape).bytes
            copy(_in_arena(function, state.before), _in_data(function, layout, state.initial), size)
    _in_arena(function, layout.mark).to(INT64).store(_mark(layout))
    function.finish()
    return function


def _meet(layout: Layout, recipes: Recipes) -> Function:
    """meet(arena, inputs, input shapes, outputs, output shapes, threads) is one of `*threads` calls that make a run."""
    function = Function(6)
    arena, inputs, given, outputs, found, count = function.parameters
    threads = count.to(INT32).load().cast(INT64)
    _refuse_bad_arena(arena)
    _refuse(threads < 1, Status.BAD_ARGUMENT)
    _refuse(_in_arena(function, layout.mark).to(INT64).load().differs(_mark(layout)), Status.NOT_INITIALIZED)
    sources = _tensors(inputs, layout.inputs[: layout.input_count])
    destinations = _tensors(outputs, layout.outputs[: layout.output_count])
    shapes = [_given_shape(given, position, end) for position, end in enumerate(layout.inputs[: layout.input_count])]

    thread = update_word(arena + Job.JOINED, "add", 1)
    with function.when(thread.equals(0)):
        is_alone = threads.equals(1)
        for program, is_chosen in zip(layout.programs, (is_alone, is_alone ^ 1), strict=False):
            with function.when(is_chosen) if len(layout.programs) > 1 else contextlib.nullcontext():
                _describe(layout, program, arena, sources, shapes, destinations, threads)
                update_word(arena + Job.STAGE, "xchg", int(Stage.STARTED))
                _lead(layout, program, arena, found)
        update_word(arena + Job.OPEN, "xchg", 0)
        update_word(arena + Job.STAGE, "xchg", int(Stage.FINISHED))
    _await_stage(recipes, arena, Stage.STARTED)
    with function.when(thread < layout.threads):
        call(function, HELP, arena, thread)
    _await_stage(recipes, arena, Stage.FINISHED)

    status = read_word(arena + Job.STATUS)
    with function.when((update_word(arena + Job.LEFT, "add", 1) + 1).equals(threads)):
        for counter in (Job.STAGE, Job.LEFT, Job.JOINED):
            update_word(arena + counter, "xchg", 0)
    function.finish(status)
    return function


def _await_stage(recipes: Recipes, arena: Pointer, stage: Stage) -> None:
    function = arena.function
    await_count(recipes, Pointer(function, "@pool", INT64), arena + Job.STAGE, function.index(int(stage)))


def _tensors(array: Pointer, ends: list[End]) -> list[Pointer]:
    """The caller's pointers. Only that of an empty tensor may be null."""
    if ends:
        _refuse(address_of(array).equals(0), Status.BAD_ARGUMENT)
    tensors = [_element(array, position) for position in range(len(ends))]
    for tensor, end in zip(tensors, ends, strict=True):
        if end.bytes:
            _refuse(address_of(tensor).equals(0), Status.BAD_ARGUMENT)
    return tensors


@contextlib.contextmanager
def _with_shape(shapes: Pointer, position: int) -> Iterator[Pointer]:
    """The block runs if the caller has passed such a shape."""
    with shapes.function.when(address_of(shapes).differs(0)):
        shape = _element(shapes, position).to(INT64)
        with shapes.function.when(address_of(shape).differs(0)):
            yield shape


def _given_shape(shapes: Pointer, position: int, end: End) -> list[Value]:
    """By default the largest."""
    extents = [ir.Variable(shapes.function.index(extent)) for extent in end.largest]
    with _with_shape(shapes, position) as shape:
        for axis, extent in enumerate(extents):
            extent.value = get(shape, axis)
            _refuse(extent.value < 0, Status.BAD_ARGUMENT)
            _refuse(extent.value > end.largest[axis], Status.TOO_LARGE)
    return [extent.value for extent in extents]


def _describe(
    layout: Layout,
    program: ProgramPlaces,
    arena: Pointer,
    inputs: list[Pointer],
    shapes: list[list[Value]],
    outputs: list[Pointer],
    threads: Value,
) -> None:
    """Every address is written anew, so between runs the arena may be moved, or copied to keep its state."""
    function, schedule = arena.function, program.schedule
    registers = schedule.program.registers
    copy(
        arena + Job.WORDS, _in_data(function, layout, program.registers + 8 * Job.WORDS), registers[Job.WORDS :].nbytes
    )
    words: dict[int, Index | Pointer] = {
        Job.CODE: _in_data(function, layout, program.code),
        Job.KERNELS: Pointer(function, "@kernels", INT64),
        Job.CONSTANTS: _in_data(function, layout, 0),
        Job.ARENA: _in_arena(function, layout.activations),
        Job.THREADS: threads.minimum(layout.threads),
        Job.POOL: Pointer(function, "@pool", INT64),
        Job.CLAIMS: layout.claims,
        Job.ARENA_BYTES: schedule.arena_bytes,
        Job.ENDS_ALLOWED: 2**62,
        Job.POSITION: 0,
        Job.OPEN: 1,
    }
    inputs = [*inputs, *(_in_arena(function, state.before) for state in layout.states)]
    outputs = [*outputs, *(_in_arena(function, state.after) for state in layout.states)]
    for state in layout.states:
        saved = _in_arena(function, state.extents).to(INT64)
        shapes = [*shapes, [get(saved, axis) for axis in range(len(state.initial_shape))]]
    for first, address, shape in zip(schedule.interface.input_registers, inputs, shapes, strict=True):
        words |= dict(enumerate((address, *shape), first))
    words |= {
        numbers[0]: address for numbers, address in zip(schedule.interface.output_registers, outputs, strict=True)
    }
    for register, value in words.items():
        put(arena, register, address_of(value) if isinstance(value, Pointer) else value)


def _lead(layout: Layout, program: ProgramPlaces, arena: Pointer, found: Pointer) -> None:
    """Run both parts of the program. If they succeed, and the new state fits, keep that and report the shapes."""
    function, status = arena.function, arena + Job.STATUS
    status.store(call(function, INTERPRET, arena))
    with function.when(status.load().equals(0)):
        status.store(call(function, INTERPRET, arena))
    shapes = [[get(arena, number) for number in numbers[1:]] for numbers in program.schedule.interface.output_registers]
    states = list(zip(layout.states, layout.inputs[layout.input_count :], shapes[layout.output_count :], strict=True))
    for _, end, shape in states:
        for extent, largest in zip(shape, end.largest, strict=True):
            with function.when(status.load().equals(0) & (extent > largest)):
                status.store(int(Status.TOO_LARGE))
    with function.when(status.load().equals(0)):
        for state, end, shape in states:
            for axis, extent in enumerate(shape):
                put(_in_arena(function, state.extents).to(INT64), axis, extent)
            if state.after != state.before:
                size = functools.reduce(operator.mul, shape, end.type.dtype.itemsize)
                copy(_in_arena(function, state.before), _in_arena(function, state.after), size)
        for position, shape in enumerate(shapes[: layout.output_count]):
            with _with_shape(found, position) as reported:
                for axis, extent in enumerate(shape):
                    put(reported, axis, extent)
