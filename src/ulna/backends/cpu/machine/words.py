"""Reading a job's registers and a program's fields, and the atomic steps by which threads agree."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ulna.backends.cpu.ir import BOOL, INT32, INT64, Function, Index, Pointer, Value
from ulna.graph.types import DType
from ulna.runtime.abi import Job, Pool

BYTE = np.dtype(np.uint8)


def get(job: Pointer, register: Index) -> Value:
    return (job + register).load()


def put(job: Pointer, register: Index, value: Index) -> None:
    (job + register).store(value)


def number(record: Pointer, field: Index) -> Value:
    """A field of the code."""
    return (record + field).load().cast(INT64)


def named(job: Pointer, record: Pointer, field: Index) -> Value:
    """The register that a field names."""
    return get(job, number(record, field))


def code_at(job: Pointer, position: Index) -> Pointer:
    return (job + Job.CODE).load_pointer(INT32) + position


def in_arena(job: Pointer, offset: Index) -> Pointer:
    return (job + Job.ARENA).load_pointer(BYTE) + offset


def address_of(pointer: Pointer) -> Value:
    return pointer.function.value(f"ptrtoint {pointer} to i64", INT64)


def pointer_to(address: Value, dtype: DTypeLike) -> Pointer:
    return address.function.pointer(f"inttoptr {address} to ptr", np.dtype(dtype))


def on_stack(function: Function, count: int, dtype: DType = INT64) -> Pointer:
    with function.at_entry():
        return function.pointer(f"alloca i{8 * dtype.itemsize}, i32 {count}, align 8", dtype)


def call(function: Function, name: str, *arguments: Any) -> Value:
    """One of the functions here, all of whose parameters are pointers. A number travels as one."""
    pointers = [a if isinstance(a, Pointer) else pointer_to(function.index(a), BYTE) for a in arguments]
    return function.call(name, INT32, 1, *pointers).cast(INT64)


def copy(destination: Pointer, source: Pointer, size: Index) -> None:
    function = destination.function
    function.declarations.add("declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
    function.emit(f"call void @llvm.memcpy.p0.p0.i64({destination}, {source}, {function.index(size)}, i1 false)")


def call_system(pool: Pointer, name: int, *arguments: Pointer | Value) -> None:
    pool.function.call((pool + name).load_pointer(INT64), INT32, 1, *arguments)


def now(job: Pointer, clock: int, long: DType) -> Value:
    """In nanoseconds. `long` is C's type of that name."""
    function = job.function
    time = on_stack(function, 2, long)
    call_system((job + Job.POOL).load_pointer(INT64), Pool.CLOCK, function.constant(clock, INT32), time)
    return time.load().cast(INT64) * 10**9 + (time + 1).load().cast(INT64)


def read_word(word: Pointer) -> Value:
    return word.function.value(f"load atomic i64, {word} acquire, align 8", INT64)


def publish_word(word: Pointer, value: Index) -> None:
    word.function.emit(f"store atomic {word.function.index(value)}, {word} release, align 8")


def update_word(word: Pointer, operation: str, operand: Index) -> Value:
    """Atomically; gives the old value."""
    return word.function.value(f"atomicrmw {operation} {word}, {word.function.index(operand)} seq_cst, align 8", INT64)


def replace_word(word: Pointer, expected: Index, new: Index) -> Value:
    """Whether the word held `expected`, and so now holds `new`."""
    function = word.function
    operands = f"{word}, {function.index(expected)}, {function.index(new)}"
    pair = function.value(f"cmpxchg {operands} seq_cst seq_cst, align 8", INT64)
    return function.value(f"extractvalue {{i64, i1}} {pair.name}, 1", BOOL)
