"""The native runtime, as IR: the loop that walks a table of calls, and the workers that help it.

A barrier waits for tasks to be done, never for threads to arrive, and any thread may take any task. So a run
is never held up by a worker that is asleep, descheduled or serving another model: the caller does it all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from ulna import system
from ulna.backends.cpu import job as names
from ulna.backends.cpu.ir import BOOL, INT32, INT64, Function, Index, Pointer, Value, Variable
from ulna.backends.cpu.job import LINE, Job, Mailbox, Pool, State
from ulna.backends.cpu.plan import SCRATCH
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.backends.cpu.schedule import CALL_HEADER

SPINS_BEFORE_YIELDING = 2_000
SPINS_BEFORE_SLEEPING = 3_000
"""The last thousand each yield the core. In all it is about a millisecond, which bridges back-to-back runs."""
_WALK = "ulna_walk"


def runtime_functions(recipes: Recipes) -> dict[str, Function]:
    return {
        _WALK: _walk(),
        names.WORK: _work(recipes),
        names.RUN: _run(recipes),
        names.SERVE: _serve(recipes),
        names.FILL: _fill(recipes),
        names.MOVE: _move(recipes),
    }


def read_word(word: Pointer) -> Value:
    return word.function.value(f"load atomic i64, {word} acquire, align 8", INT64)


def update_word(word: Pointer, operation: str, operand: Index) -> Value:
    """Atomically; gives the old value."""
    return word.function.value(f"atomicrmw {operation} {word}, {word.function.index(operand)} seq_cst", INT64)


def _replace(word: Pointer, expected: Index, new: Index) -> Value:
    """Whether the word held `expected`, and so now holds `new`."""
    function = word.function
    pair = function.value(f"cmpxchg {word}, {function.index(expected)}, {function.index(new)} seq_cst seq_cst", INT64)
    return function.value(f"extractvalue {{i64, i1}} {pair.name}, 1", BOOL)


def address_of(pointer: Pointer) -> Value:
    return pointer.function.value(f"ptrtoint {pointer} to i64", INT64)


def _system(pool: Pointer, name: Pool, *arguments: Pointer | Value) -> None:
    pool.function.call((pool + name).load_pointer(INT64), INT32, 1, *arguments)


def _now(job: Pointer) -> Value:
    """In nanoseconds."""
    function = job.function
    with function.at_entry():
        time = function.pointer("alloca i64, i32 2", INT64)
    _system((job + Job.POOL).load_pointer(INT64), Pool.CLOCK, function.constant(system.MONOTONIC_CLOCK, INT32), time)
    return time.load() * 10**9 + (time + 1).load()


def _idle(recipes: Recipes, pool: Pointer, spins: Variable) -> None:
    function = pool.function
    recipes.pause(function)
    spins.value += 1
    with function.when(spins.value > SPINS_BEFORE_YIELDING), function.when(address_of(pool).differs(0)):
        _system(pool, Pool.YIELD)


def await_count(recipes: Recipes, pool: Pointer, counter: Pointer, least: Value) -> None:
    spins = Variable(pool.function.index(0))
    with pool.function.forever() as leave:
        leave(read_word(counter) >= least)
        _idle(recipes, pool, spins)


def _await(recipes: Recipes, job: Pointer, counter: Job, least: Value) -> None:
    await_count(recipes, (job + Job.POOL).load_pointer(INT64), job + counter, least)


@contextlib.contextmanager
def _each_mailbox(pool: Pointer) -> Iterator[Pointer]:
    with pool.function.loop(0, read_word(pool + Pool.WORKERS), may_be_empty=True) as worker:
        yield pool + (worker * int(Mailbox.WORDS) + Pool.MAILBOXES)


def _walk() -> Function:
    """walk(job, bases, span) makes the calls from position `span[0]` of the table up to `span[1]`."""
    function = Function(3)
    job, bases, span = function.parameters
    table, kernels, times = ((job + field).load_pointer(INT64) for field in (Job.TABLE, Job.KERNELS, Job.TIMES))
    timed = address_of(times).differs(0)
    position, end = Variable(span.load()), (span + 1).load()
    with function.forever() as leave:
        leave(position.value >= end)
        call = table + position.value
        with function.when(timed):
            (times + position.value).store(_now(job))
        status = function.call((kernels + call.load()).load_pointer(INT64), INT32, 1, call + CALL_HEADER, bases)
        with function.when(timed):
            (times + position.value + 1).store(_now(job))
            (times + position.value + 2).store((bases + SCRATCH).load())
        with function.when(status.differs(0)):
            _replace(job + Job.STATUS, 0, status.cast(INT64))
        position.value += (call + 1).load()
    function.finish()
    return function


def _work(recipes: Recipes) -> Function:
    """work(job, thread) takes part in a run until all its tasks are done. `*thread` is its number; 0 leads."""
    function = Function(2)
    job, thread = function.parameters[0], function.parameters[1].load()
    table, shared, claims = ((job + field).load_pointer(INT64) for field in (Job.TABLE, Job.BASES, Job.CLAIMS))
    base_count, threads, run = ((job + field).load() for field in (Job.BASE_COUNT, Job.THREADS, Job.RUN))
    bases = function.pointer(f"alloca i64, {base_count}", INT64)
    with function.loop(0, base_count) as base:
        (bases + base).store((shared + base).load())
    (bases + SCRATCH).store_pointer(
        (shared + SCRATCH).load_pointer(np.uint8) + thread * (job + Job.SCRATCH_BYTES).load()
    )

    phases = table.load()
    first_tasks = table + 2
    first_calls = first_tasks + (phases + 1)
    with function.loop(0, phases, may_be_empty=True) as phase:
        first, end = (first_tasks + phase).load(), (first_tasks + phase + 1).load()
        count = end - first
        with function.when((count > 1) | thread.equals(0)):
            _await(recipes, job, Job.DONE, first)
            # Each thread starts with the same part of every phase, whose rows are then in its own cache.
            own = thread * count // threads
            with function.loop(0, count) as turn:
                task = first + (own + turn < count).select(own + turn, own + turn - count)
                claim = claims + task * LINE
                with (
                    function.when(read_word(claim).differs(run)),
                    function.when(update_word(claim, "xchg", run).differs(run)),
                ):
                    function.call(_WALK, INT32, 1, job, bases, first_calls + task)
                    update_word(job + Job.DONE, "add", 1)
    with function.when(thread.equals(0)):
        _await(recipes, job, Job.DONE, (table + 1).load())
    function.finish()
    return function


def _run(recipes: Recipes) -> Function:
    """run(job) gives the status of the first check that failed, or zero."""
    function = Function(1)
    (job,) = function.parameters
    table, pool = ((job + field).load_pointer(INT64) for field in (Job.TABLE, Job.POOL))
    helpers = (job + Job.THREADS).load() - 1
    (job + Job.STATUS).store(0)
    with function.when(helpers.equals(0) & (table + 1).load().differs(0)):
        function.call(_WALK, INT32, 1, job, (job + Job.BASES).load_pointer(INT64), table + 4)
    with function.when(helpers > 0):
        (job + Job.RUN).store((job + Job.RUN).load() + 1)
        for counter in (Job.DONE, Job.JOINED, Job.LEFT):
            (job + counter).store(0)
        asked = Variable(function.index(0))
        with _each_mailbox(pool) as mailbox, function.when(asked.value < helpers):
            spinning = _replace(mailbox, State.SPINNING, address_of(job))
            asked.value += spinning.cast(INT64)
            with function.when(spinning ^ 1), function.when(_replace(mailbox, State.ASLEEP, address_of(job))):
                _system(pool, Pool.POST, mailbox + Mailbox.SEMAPHORE)
                asked.value += 1
        _join(job, function.index(0))
        # The job is reused by the next run, so withdraw it from workers that never came, and see the rest out.
        with _each_mailbox(pool) as mailbox, function.when(read_word(mailbox).equals(address_of(job))):
            asked.value -= _replace(mailbox, address_of(job), State.SPINNING).cast(INT64)
        _await(recipes, job, Job.LEFT, asked.value)
    function.finish((job + Job.STATUS).load())
    return function


def _join(job: Pointer, thread: Value) -> None:
    function = job.function
    with function.at_entry():
        number = function.pointer("alloca i64", INT64)
    number.store(thread)
    function.call(names.WORK, INT32, 1, job, number)


def _serve(recipes: Recipes) -> Function:
    """serve(pool, mailbox) is a worker's whole life."""
    function = Function(2)
    pool, mailbox = function.parameters
    spins = Variable(function.index(0))
    with function.forever():
        state = read_word(mailbox)
        with function.when(state.equals(State.SPINNING)):
            _idle(recipes, pool, spins)
            with function.when(spins.value > SPINS_BEFORE_SLEEPING):
                _replace(mailbox, State.SPINNING, State.ASLEEP)
        with function.when(state.equals(State.ASLEEP)):
            _system(pool, Pool.WAIT, mailbox + Mailbox.SEMAPHORE)
            spins.value = function.index(0)
        with function.when(state.cast(np.uint64) > State.BUSY), function.when(_replace(mailbox, state, State.BUSY)):
            job = function.pointer(f"inttoptr {state} to ptr", INT64)
            _join(job, update_word(job + Job.JOINED, "add", 1) + 1)
            update_word(mailbox, "xchg", State.SPINNING)
            update_word(job + Job.LEFT, "add", 1)
            spins.value = function.index(0)
    function.finish()
    return function


def _address(function: Function, position: int) -> Pointer:
    arguments, bases = function.parameters
    return (bases + (arguments + position).load()).load_pointer(np.uint8) + (arguments + (position + 1)).load()


def _in_pieces(function: Function, length: Value, widest: int) -> Iterator[tuple[Value, int]]:
    """Loops over exactly `length` bytes in rising order, with pieces as wide as will fit."""
    done = Variable(function.index(0))
    for width in (widest, 8, 1):
        with function.forever() as leave:
            leave(done.value + width > length)
            yield done.value, width
            done.value += width


def _fill(recipes: Recipes) -> Function:
    """A kernel of (address, length, count, pitch, byte), which sets `count` stretches of bytes."""
    function = Function(2)
    start = _address(function, 0)
    length, count, pitch, byte = ((function.parameters[0] + position).load() for position in range(2, 6))
    with function.loop(0, count) as stretch:
        for at, width in _in_pieces(function, length, recipes.vector_bytes):
            (start + (stretch * pitch + at)).store(byte.cast(np.uint8).splat(width))
    function.finish()
    return function


def _move(recipes: Recipes) -> Function:
    """A kernel of (destination, source, length). They may overlap if the destination is the lower."""
    function = Function(2)
    destination, source = _address(function, 0), _address(function, 2)
    for at, width in _in_pieces(function, (function.parameters[0] + 4).load(), 2 * recipes.vector_bytes):
        (destination + at).store((source + at).load(width))
    function.finish()
    return function
