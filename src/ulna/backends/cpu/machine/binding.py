"""The way from Python into a run, as IR: a built-in function that uses only CPython's stable ABI.

Through ctypes, finding the arrays' addresses and making the outputs would take as long as a small model does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ulna.backends.cpu.ir import BOOL, INT32, INT64, Function, Index, Pointer, Value, Variable, type_name
from ulna.backends.cpu.machine.encoding import InputField, OutputField
from ulna.backends.cpu.machine.interpreter import INTERPRET
from ulna.backends.cpu.machine.words import (
    BYTE,
    address_of,
    call,
    code_at,
    copy,
    get,
    in_arena,
    named,
    number,
    on_stack,
    pointer_to,
    put,
)
from ulna.graph.types import DType
from ulna.runtime.abi import Job, Status

_JOB, _GROW, _EMPTY, _FIRST_DTYPE = range(4)
"""In the tuple that the function is bound to."""
_WRITABLE, _WITH_SHAPE = 1, 8
"""`PyBUF_WRITABLE` and `PyBUF_ND`. The second also demands C order."""
_NULL = "ptr null"


def call_from_python(long: DType) -> Function:
    """call(*inputs) gives a list of new outputs, or else a status.

    It is bound to a tuple of the job's address, a function that grows the arena, `numpy.empty` and the outputs' types.
    A program first works out its sizes, and stops. The outputs are made then, and the rest runs without the
    interpreter lock. `long` is the integer that is as wide as a pointer.
    """
    return _Binding(long).function


class _Binding:
    def __init__(self, long: DType) -> None:
        self.long, self.function = long, Function(3, result_type="ptr")
        function = self.function
        self.bound, self.arguments, count = function.parameters
        self.buffer = on_stack(function, 12, long)  # A `Py_buffer`.
        self.job = job = self._object("PyLong_AsVoidPtr", self._item(_JOB))
        interface = code_at(job, get(job, Job.INTERFACE))
        self.input_count, self.output_count = number(interface, 0), number(interface, 1)
        self.inputs, self.outputs = interface + 2, Pointer(function, "null", INT64)

        self._end_with_status(address_of(count).differs(self.input_count), Status.UNFIT)
        self._read_inputs()
        put(job, Job.POSITION, 0)
        self._proceed(detached=False)
        self.outputs = self._object("PyList_New", self._long(self.output_count))
        self._fail_if(address_of(self.outputs).equals(0))
        with self._each_output(late=False) as (position, record):
            put(job, number(record, OutputField.ADDRESS), address_of(self._make_output(position, record)))
        self._proceed(detached=True)
        with self._each_output(late=True) as (position, record):
            start = self._make_output(position, record)
            copy(start, in_arena(job, named(job, record, OutputField.ADDRESS)), get(self.buffer, 2).cast(INT64))
        function.finish(self.outputs)

    def _python(self, result: str, name: str, *given: object) -> str:
        types = ", ".join(str(argument).split()[0] for argument in given)
        self.function.declarations.add(f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, given))})"

    def _object(self, name: str, *given: object) -> Pointer:
        return self.function.pointer(self._python("ptr", name, *given), INT64)

    def _integer(self, name: str, *given: object) -> Value:
        return self.function.value(self._python(type_name(INT32), name, *given), INT32)

    def _do(self, name: str, *given: object) -> None:
        self.function.emit(self._python("void", name, *given))

    def _long(self, value: Index) -> Value:
        return self.function.index(value).cast(self.long)

    def _item(self, position: Index) -> Pointer:
        return self._object("PyTuple_GetItem", self.bound, self._long(position))

    def _argument(self, position: Index) -> Pointer:
        return (self.arguments.to(self.long) + position).load_pointer(INT64)

    def _fail_if(self, condition: Value) -> None:
        """With the exception that Python has set."""
        with self.function.when(condition):
            self._do("Py_DecRef", self.outputs)
            self.function.finish(Pointer(self.function, "null", INT64))

    def _end_with_status(self, condition: Value, status: Index) -> None:
        with self.function.when(condition):
            self._do("PyErr_Clear")
            self._do("Py_DecRef", self.outputs)
            self.function.finish(self._object("PyLong_FromLong", self._long(status)))

    def _read_inputs(self) -> None:
        function, job, buffer = self.function, self.job, self.buffer
        with function.loop(0, self.input_count, may_be_empty=True) as position:
            record = self.inputs + position * int(InputField.WORDS)
            flags = (record + InputField.IS_WRITTEN).load() * _WRITABLE + _WITH_SHAPE
            refused = self._integer("PyObject_GetBuffer", self._argument(position), buffer, flags)
            self._end_with_status(refused.differs(0), Status.UNFIT)
            self._do("PyBuffer_Release", buffer)  # The caller's reference keeps the memory, and NumPy the shape.
            after_sizes = (buffer + 4).to(INT32)
            rank, shape = number(after_sizes, 1), ((after_sizes + 2).to(self.long) + 1).load_pointer(self.long)
            fits = rank.equals(number(record, InputField.RANK))
            fits &= get(buffer, 3).cast(INT64).equals(number(record, InputField.ELEMENT_BYTES))
            self._end_with_status(fits ^ 1, Status.UNFIT)
            registers = job + number(record, InputField.ADDRESS)
            registers.store(address_of(buffer.load_pointer(BYTE)))
            with function.loop(0, rank, may_be_empty=True) as axis:
                put(registers, axis + 1, get(shape, axis).cast(INT64))

    def _proceed(self, *, detached: bool) -> None:
        """Interpret until the program stops."""
        function = self.function
        with function.forever() as leave:
            state = self._object("PyEval_SaveThread") if detached else None
            status = call(function, INTERPRET, self.job)
            if state:
                self._do("PyEval_RestoreThread", state)
            leave(status.equals(Status.DONE))
            self._end_with_status(status.differs(Status.MORE_MEMORY) & status.differs(Status.PAUSED), status)
            self._fail_if(self._integer("PyErr_CheckSignals").differs(0))
            with function.when(status.equals(Status.MORE_MEMORY)):
                result = self._object("PyObject_CallObject", self._item(_GROW), _NULL)
                self._fail_if(address_of(result).equals(0))
                self._do("Py_DecRef", result)

    @contextlib.contextmanager
    def _each_output(self, *, late: bool) -> Iterator[tuple[Index, Pointer]]:
        function = self.function
        offset = Variable(self.input_count * int(InputField.WORDS))
        with function.loop(0, self.output_count, may_be_empty=True) as position:
            record = self.inputs + offset.value
            offset.value += number(record, OutputField.RANK) + OutputField.EXTENTS
            with function.when(number(record, OutputField.IS_LATE).equals(int(late))):
                yield position, record

    def _make_output(self, position: Index, record: Pointer) -> Pointer:
        """Puts it in the list, and gives its memory."""
        function, job, rank = self.function, self.job, number(record, OutputField.RANK)
        reused, array = number(record, OutputField.REUSES), Variable(function.index(0))
        with function.when(reused >= 0):
            extents = job + (number(self.inputs + reused * int(InputField.WORDS), InputField.ADDRESS) + 1)
            equal = Variable(function.constant(True, BOOL))
            with function.loop(0, rank, may_be_empty=True) as axis:
                equal.value &= get(extents, axis).equals(named(job, record, axis + OutputField.EXTENTS))
            with function.when(equal.value):
                self._do("Py_IncRef", self._argument(reused))
                array.value = address_of(self._argument(reused))
        with function.when(array.value.equals(0)):
            array.value = address_of(self._empty(position, record, rank))
        made = pointer_to(array.value, INT64)
        self._integer("PyList_SetItem", self.outputs, self._long(position), made)
        self._fail_if(self._integer("PyObject_GetBuffer", made, self.buffer, f"i32 {_WRITABLE}").differs(0))
        self._do("PyBuffer_Release", self.buffer)
        return self.buffer.load_pointer(BYTE)

    def _empty(self, position: Index, record: Pointer, rank: Value) -> Pointer:
        function = self.function
        shape = self._object("PyTuple_New", self._long(rank))
        self._fail_if(address_of(shape).equals(0))
        with function.loop(0, rank, may_be_empty=True) as axis:
            extent = self._object("PyLong_FromLongLong", named(self.job, record, axis + OutputField.EXTENTS))
            self._fail_if(address_of(extent).equals(0))
            self._integer("PyTuple_SetItem", shape, self._long(axis), extent)
        function.declarations.add("declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)")
        arguments = f"{self._item(_EMPTY)}, {shape}, {self._item(position + _FIRST_DTYPE)}, {_NULL}"
        array = function.pointer(f"call ptr (ptr, ...) @PyObject_CallFunctionObjArgs({arguments})", INT64)
        self._do("Py_DecRef", shape)
        self._fail_if(address_of(array).equals(0))
        return array
