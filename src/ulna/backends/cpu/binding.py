"""The way from Python into a run, as IR: a built-in function that uses only CPython's stable ABI.

Through ctypes, finding the arrays' addresses and making the call would take as long as a small model does.
"""

from __future__ import annotations

from ulna.backends.cpu import job as names
from ulna.backends.cpu.ir import INT32, INT64, Function, Pointer
from ulna.backends.cpu.job import Job
from ulna.backends.cpu.plan import FIRST_INPUT
from ulna.backends.cpu.walker import address_of

_BUFFER_WORDS = 10
"""In a `Py_buffer`. The first is the address."""
_CONTIGUOUS_BYTES = "i32 0"
"""`PyBUF_SIMPLE`."""


def call_from_python() -> Function:
    """call(job, *inputs, *outputs) runs a job, given by its address, without the interpreter lock.

    It gives the run's status, or `NOT_CONTIGUOUS`.
    """
    function = Function(3, result_type="ptr")
    _, arguments, count = function.parameters

    def python(result: str, name: str, *given: object) -> str:
        types = ", ".join(str(argument).split()[0] for argument in given)
        function.declarations.add(f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, given))})"

    def pointer_from(name: str, *given: object) -> Pointer:
        return function.pointer(python("ptr", name, *given), INT64)

    job = pointer_from("PyLong_AsVoidPtr", arguments.load_pointer(INT64))
    bases = (job + Job.BASES).load_pointer(INT64)
    buffer = function.pointer(f"alloca i64, i32 {_BUFFER_WORDS}", INT64)
    with function.loop(0, address_of(count) - 1, may_be_empty=True) as position:
        array = (arguments + position + 1).load_pointer(INT64)
        failed = function.value(python("i32", "PyObject_GetBuffer", array, buffer, _CONTIGUOUS_BYTES), INT32)
        with function.when(failed.differs(0)):
            function.emit(python("void", "PyErr_Clear"))
            function.finish(pointer_from("PyLong_FromLong", function.index(names.NOT_CONTIGUOUS)))
        (bases + position + FIRST_INPUT).store(buffer.load())
        function.emit(python("void", "PyBuffer_Release", buffer))  # The caller's reference keeps the memory.
    state = pointer_from("PyEval_SaveThread")
    status = function.call(names.RUN, INT32, 1, job)
    function.emit(python("void", "PyEval_RestoreThread", state))
    function.finish(pointer_from("PyLong_FromLong", status.cast(INT64)))
    return function
