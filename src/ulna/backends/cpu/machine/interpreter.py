"""The loop that carries out a program's instructions, on the thread that leads a run.

All of its state is in the job, so it can return for more memory or for a signal, and be resumed.
"""

from __future__ import annotations

from collections.abc import Callable

from ulna import system
from ulna.backends.cpu.ir import BOOL, INT64, Function, Index, Pointer, Value, Variable
from ulna.backends.cpu.machine import bands, sharing
from ulna.backends.cpu.machine.encoding import INSTRUCTION_WORDS, LARGEST_PRODUCT, SLACK_BYTES, ChainField, Opcode
from ulna.backends.cpu.machine.words import call, code_at, copy, get, in_arena, named, now, number, put, read_word
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.runtime.abi import ALIGNMENT, Job, Pool, Status

INTERPRET = "ulna_interpret"
_EXECUTE = "ulna_execute"
PAUSE_NANOSECONDS = 50_000_000
"""How long a loop runs before Python gets to see Ctrl-C."""


def functions(recipes: Recipes) -> dict[str, Function]:
    return {_EXECUTE: _Interpreter(recipes).function, INTERPRET: _interpret()}


def _interpret() -> Function:
    """interpret(job) goes on from `Job.POSITION`, and gives a status. No worker is in the job once it returns."""
    function = Function(1)
    (job,) = function.parameters
    status = call(function, _EXECUTE, job)
    with function.when(get(job, Job.ASKED).differs(0)):
        call(function, sharing.DISMISS, job)
    function.finish(status)
    return function


class _Interpreter:
    def __init__(self, recipes: Recipes) -> None:
        self.recipes, self.function = recipes, Function(1)
        function, (self.job,) = self.function, self.function.parameters
        self.position, self.deadline = Variable(get(self.job, Job.POSITION)), Variable(function.index(0))
        code = code_at(self.job, 0)
        with function.forever():
            self.here = self.position.value
            instruction = code + self.here
            self.position.value = self.here + INSTRUCTION_WORDS
            self.x, a, b = number(instruction, 1), named(self.job, instruction, 2), named(self.job, instruction, 3)
            for opcode in function.switch(instruction.load(), list(Opcode)):
                handler: Callable[[Value, Value], Value | None] = getattr(self, f"_{Opcode(opcode).name.lower()}")
                if (result := handler(a, b)) is not None:
                    put(self.job, self.x, result)
        function.finish()

    def _return_if(self, condition: Value, status: Index, resume_at: Value) -> None:
        with self.function.when(condition):
            put(self.job, Job.POSITION, resume_at)
            self.function.finish(status)

    def _add(self, a: Value, b: Value) -> Value:
        return a + b

    def _subtract(self, a: Value, b: Value) -> Value:
        return a - b

    def _multiply(self, a: Value, b: Value) -> Value:
        function = self.function
        function.declarations.add("declare {i64, i1} @llvm.smul.with.overflow.i64(i64, i64)")
        pair = function.value(f"call {{i64, i1}} @llvm.smul.with.overflow.i64({a}, {b})", INT64).name
        product, wrapped = (
            function.value(f"extractvalue {{i64, i1}} {pair}, {n}", t) for n, t in enumerate((INT64, BOOL))
        )
        self._return_if(
            wrapped | (product > LARGEST_PRODUCT) | (product < -LARGEST_PRODUCT), Status.TOO_LARGE, self.here
        )
        return product

    def _divide(self, a: Value, b: Value) -> Value:
        quotient = a / b.equals(0).select(self.function.index(1), b)
        rounded_up = (quotient * b).differs(a) & ((a ^ b) < 0)
        return b.differs(0).select(quotient - rounded_up.cast(INT64), 0)

    def _minimum(self, a: Value, b: Value) -> Value:
        return a.minimum(b)

    def _maximum(self, a: Value, b: Value) -> Value:
        return a.maximum(b)

    def _read(self, offset: Value, _: Value) -> Value:
        return in_arena(self.job, offset).to(INT64).load()

    def _check(self, margin: Value, _: Value) -> None:
        self._return_if(margin < 0, self.x, self.here)

    def _skip(self, condition: Value, _: Value) -> None:
        self.position.value = (condition > 0).select(self.position.value, self.x)

    def _repeat(self, *_: Value) -> None:
        self.position.value = self.x
        with self.function.when(get((self.job + Job.POOL).load_pointer(INT64), Pool.CLOCK).differs(0)):
            time, deadline = now(self.job, system.COARSE_CLOCK, self.recipes.index_type), self.deadline.value
            self.deadline.value = deadline = deadline.equals(0).select(time + PAUSE_NANOSECONDS, deadline)
            self._return_if(time > deadline, Status.PAUSED, self.x)

    def _require_arena(self, end: Value) -> None:
        job = self.job
        put(job, Job.NEEDED, needed := end + SLACK_BYTES)
        short = (needed > get(job, Job.ARENA_BYTES)) | (get(job, Job.ENDS) > get(job, Job.ENDS_ALLOWED))
        self._return_if(short, Status.MORE_MEMORY, self.here)

    def _reserve(self, heap: Value, ends: Value) -> None:
        for register, value in (
            (Job.HEAP, heap),
            (Job.ENDS, ends),
            (Job.BLOCK_COUNT, 0),
            (Job.STATUS, 0),
            (Job.TURNS, 0),
        ):
            put(self.job, register, value)
        self._require_arena(heap)

    def _blocks(self) -> tuple[Pointer, Value]:
        """The heap's list, and its length in words."""
        return self.job + get(self.job, Job.BLOCKS), get(self.job, Job.BLOCK_COUNT) * 2

    def _allocate(self, size: Value, _: Value) -> Value:
        function, (blocks, length) = self.function, self._blocks()
        size = (size.maximum(1) + (ALIGNMENT - 1)) & -ALIGNMENT
        start, at = Variable(get(self.job, Job.HEAP)), Variable(function.index(0))
        with function.forever() as leave:
            leave(at.value >= length)
            leave(get(blocks, at.value) - start.value >= size)
            start.value = get(blocks, at.value + 1)
            at.value += 2
        self._require_arena(start.value + size)
        with function.loop(0, length - at.value, may_be_empty=True) as moved:
            put(blocks, length + 1 - moved, get(blocks, length - 1 - moved))
        put(blocks, at.value, start.value)
        put(blocks, at.value + 1, start.value + size)
        put(self.job, Job.BLOCK_COUNT, get(self.job, Job.BLOCK_COUNT) + 1)
        return start.value

    def _free(self, offset: Value, _: Value) -> None:
        function, (blocks, length) = self.function, self._blocks()
        with function.loop(2, length, 2, may_be_empty=True) as at, function.when(get(blocks, at) > offset):
            (blocks + (at - 2)).store((blocks + at).load(2))
        put(self.job, Job.BLOCK_COUNT, get(self.job, Job.BLOCK_COUNT) - 1)

    def _copy(self, source: Value, size: Value) -> None:
        copy(in_arena(self.job, get(self.job, self.x)), in_arena(self.job, source), size)

    def _run(self, *_: Value) -> None:
        function, job = self.function, self.job
        chain = code_at(job, self.x)
        put(job, Job.TURNS, get(job, Job.TURNS) + 1)
        shared = named(job, chain, ChainField.TASKS) > 1
        with function.when(shared):
            call(function, sharing.SHARE, job, chain)
        with function.when(shared ^ 1):
            call(function, bands.RUN_TASK, job, chain, 0, 0)
        status = read_word(job + Job.STATUS)
        self._return_if(status.differs(0), status, self.here)

    def _stop(self, *_: Value) -> None:
        self._return_if(self.function.constant(True, BOOL), Status.DONE, self.position.value)
