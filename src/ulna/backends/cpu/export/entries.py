"""An exported object as IR: its three entry points, around the same kernels and walker that run in Python.

A run is a meeting of the caller's threads. The first to arrive leads: it describes the job, and declares it
finished. The last to leave resets the counters. No thread ever waits for one that has not arrived.
"""

from __future__ import annotations

import enum

import numpy as np

from ulna.backends.cpu import ir, job, walker
from ulna.backends.cpu.compiler import Compilation
from ulna.backends.cpu.export import processor
from ulna.backends.cpu.export.layout import Layout, Status
from ulna.backends.cpu.ir import INT32, INT64, Function, Pointer, Value
from ulna.backends.cpu.job import Job, Pool
from ulna.backends.cpu.plan import kernel_name
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.backends.cpu.walker import address_of, await_count, read_word, update_word
from ulna.lowering.memory import ALIGNMENT

BYTE = np.dtype(np.uint8)
_POINTER_WORD = "{ptr, [0 x i64]}"
"""The walker keeps a pointer in an int64, whatever its own size."""


class Stage(enum.IntEnum):
    IDLE = 0
    STARTED = 1
    FINISHED = 2


def module_text(compilation: Compilation, layout: Layout, name: str) -> str:
    """Only the entry points are visible to the linker. No other name here can end as theirs do."""
    runtime = walker.runtime_functions(compilation.recipes)
    del runtime[job.RUN], runtime[job.SERVE]
    entries = {"prepare": _prepare(layout), "start": _start(layout), "meet": _meet(layout, compilation.recipes)}
    kernels = [job.FILL, job.MOVE, *map(kernel_name, range(layout.plan.kernel_count))]
    pool = ["sched_yield" if word == Pool.YIELD else None for word in range(Pool.MAILBOXES)]
    signature = "".join(f"\\{byte:02x}" for byte in layout.signature)
    head, room = f"[{len(layout.signature)} x i8]", f"[{layout.data_bytes} x i8]"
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
  %count = alloca i32
  store i32 %threads, ptr %count
  %status = call i32 @meet(ptr %arena, ptr %inputs, ptr %outputs, ptr %count)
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


def _copy(destination: Pointer, source: Pointer, size: int) -> None:
    destination.function.declarations.add("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
    destination.function.emit(f"call void @llvm.memcpy.p0.p0.i64({destination}, {source}, i64 {size}, i1 false)")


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
    for state in layout.states:
        _copy(_in_arena(function, state.before), _in_data(function, layout, state.initial), state.size)
    _in_arena(function, layout.mark).to(INT64).store(_mark(layout))
    function.finish()
    return function


def _meet(layout: Layout, recipes: Recipes) -> Function:
    """meet(arena, inputs, outputs, threads) is one of `*threads` calls that make a run."""
    function = Function(4)
    arena, inputs, outputs, count = function.parameters
    threads = count.to(INT32).load().cast(INT64)
    _refuse_bad_arena(arena)
    _refuse(threads < 1, Status.BAD_ARGUMENT)
    _refuse(_in_arena(function, layout.mark).to(INT64).load().differs(_mark(layout)), Status.NOT_INITIALIZED)
    tensors = _tensors(inputs, layout.input_bytes), _tensors(outputs, layout.output_bytes)
    with function.at_entry():
        number = function.pointer("alloca i64", INT64)

    number.store(thread := update_word(arena + Job.JOINED, "add", 1))
    with function.when(thread.equals(0)):
        _describe(layout, arena, *tensors, threads)
        update_word(arena + Job.STAGE, "xchg", int(Stage.STARTED))
    with function.when(thread.differs(0)):
        _await_stage(recipes, arena, Stage.STARTED)
    with function.when(thread < layout.threads):
        function.call(job.WORK, INT32, 1, arena, number)
    with function.when(thread.equals(0)):
        with function.when(read_word(arena + Job.STATUS).equals(0)):
            for state in layout.states:
                _copy(_in_arena(function, state.before), _in_arena(function, state.after), state.size)
        update_word(arena + Job.STAGE, "xchg", int(Stage.FINISHED))
    _await_stage(recipes, arena, Stage.FINISHED)

    status = read_word(arena + Job.STATUS)
    with function.when((update_word(arena + Job.LEFT, "add", 1) + 1).equals(threads)):
        for counter in (Job.STATUS, Job.DONE, Job.STAGE, Job.LEFT, Job.JOINED):
            update_word(arena + counter, "xchg", 0)
    function.finish(status)
    return function


def _await_stage(recipes: Recipes, arena: Pointer, stage: Stage) -> None:
    function = arena.function
    await_count(recipes, Pointer(function, "@pool", INT64), arena + Job.STAGE, function.index(int(stage)))


def _tensors(array: Pointer, sizes: list[int]) -> list[Pointer]:
    """The caller's pointers. Only that of an empty tensor may be null."""
    if sizes:
        _refuse(address_of(array).equals(0), Status.BAD_ARGUMENT)
    tensors = [_element(array, position) for position in range(len(sizes))]
    for tensor, size in zip(tensors, sizes, strict=True):
        if size:
            _refuse(address_of(tensor).equals(0), Status.BAD_ARGUMENT)
    return tensors


def _describe(layout: Layout, arena: Pointer, inputs: list[Pointer], outputs: list[Pointer], threads: Value) -> None:
    """Every address is written anew, so between runs the arena may be moved, or copied to keep its state."""
    function = arena.function
    bases = [
        _in_arena(function, layout.activations),
        _in_data(function, layout, layout.constants),
        _in_arena(function, layout.scratch),
        *inputs,
        *(_in_arena(function, state.before) for state in layout.states),
        *outputs,
        *(_in_arena(function, state.after) for state in layout.states),
    ]
    for position, base in enumerate(bases):
        _in_arena(function, layout.bases + 8 * position).store_pointer(base)
    table = threads.equals(1).select(function.index(layout.table_alone), layout.table_shared)
    (arena + Job.TABLE).store_pointer(_in_data(function, layout, 0) + table)
    (arena + Job.KERNELS).store_pointer(Pointer(function, "@kernels", INT64))
    (arena + Job.POOL).store_pointer(Pointer(function, "@pool", INT64))
    (arena + Job.BASES).store_pointer(_in_arena(function, layout.bases))
    (arena + Job.CLAIMS).store_pointer(_in_arena(function, layout.claims))
    (arena + Job.BASE_COUNT).store(layout.base_count)
    (arena + Job.SCRATCH_BYTES).store(layout.scratch_bytes)
    (arena + Job.THREADS).store(threads.minimum(layout.threads))
    (arena + Job.RUN).store((arena + Job.RUN).load() + 1)
