"""How threads share a chain, and the life of a worker.

The leader waits for tasks to be done, never for threads to arrive, and any thread may take any task. So a run
is never held up by a worker that is asleep, descheduled or serving another model: the leader does it all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from ulna.backends.cpu.ir import INT32, INT64, Function, Index, Pointer, Value, Variable
from ulna.backends.cpu.machine import bands
from ulna.backends.cpu.machine.encoding import ChainField
from ulna.backends.cpu.machine.words import (
    address_of,
    call,
    call_system,
    get,
    named,
    pointer_to,
    publish_word,
    put,
    read_word,
    replace_word,
    update_word,
)
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.runtime.abi import LINE, TASK_BITS, Job, Mailbox, Pool

SHARE, HELP, DISMISS = "ulna_share", "ulna_help", "ulna_dismiss"
_TAKE_TASKS = "ulna_take_tasks"
SPINS_BEFORE_YIELDING = 2_000
SPINS_BEFORE_SLEEPING = 3_000
"""The last thousand each yield the core. In all it is about a millisecond, which bridges back-to-back runs."""


def functions(recipes: Recipes) -> dict[str, Function]:
    return {_TAKE_TASKS: _take_tasks(), SHARE: _share(recipes), HELP: _help(recipes), DISMISS: _dismiss(recipes)}


def await_count(recipes: Recipes, pool: Pointer, counter: Pointer, least: Index) -> None:
    spins = Variable(pool.function.index(0))
    with pool.function.forever() as leave:
        leave(read_word(counter) >= least)
        _idle(recipes, pool, spins)


def _idle(recipes: Recipes, pool: Pointer, spins: Variable) -> None:
    recipes.pause(pool.function)
    spins.value += 1
    with pool.function.when(spins.value > SPINS_BEFORE_YIELDING):
        call_system(pool, Pool.YIELD)


def _pool(job: Pointer) -> Pointer:
    return (job + Job.POOL).load_pointer(INT64)


@contextlib.contextmanager
def _each_mailbox(pool: Pointer) -> Iterator[Pointer]:
    with pool.function.loop(0, read_word(pool + Pool.WORKERS), may_be_empty=True) as worker:
        yield pool + (worker * Mailbox.WORDS + Pool.MAILBOXES)


def _take_tasks() -> Function:
    """take_tasks(job, thread) does those tasks of the present phase that no other thread has claimed.

    A thread that comes late finds every claim at its epoch or beyond. One that wins a claim keeps the phase from
    ending, and with it the registers from changing.
    """
    function = Function(2)
    job, thread = function.parameters[0], address_of(function.parameters[1])
    phase = read_word(job + Job.PHASE)
    epoch, count = phase >> TASK_BITS, phase & (1 << TASK_BITS) - 1
    # Each thread starts with the same part of every phase, whose rows are then in its own cache.
    own = thread * count // get(job, Job.THREADS)
    with function.loop(0, count, may_be_empty=True) as turn:
        task = (own + turn < count).select(own + turn, own + turn - count)
        claim = job + (get(job, Job.CLAIMS) + task * LINE)
        with function.when(read_word(claim) < epoch), function.when(update_word(claim, "max", epoch) < epoch):
            call(function, bands.RUN_TASK, job, (job + Job.CHAIN).load_pointer(INT32), task, thread)
            update_word(job + Job.DONE, "add", 1)
    function.finish()
    return function


def _share(recipes: Recipes) -> Function:
    """share(job, chain) returns when all of the chain's tasks are done. The first call of a run wakes the workers."""
    function = Function(2)
    job, chain = function.parameters
    tasks = named(job, chain.to(INT32), ChainField.TASKS)
    done = get(job, Job.DONE) + tasks
    (job + Job.CHAIN).store_pointer(chain)
    publish_word(job + Job.PHASE, ((get(job, Job.PHASE) >> TASK_BITS) + 1) << TASK_BITS | tasks)
    with function.when(get(job, Job.ASKED).equals(0) & read_word(_pool(job) + Pool.WORKERS).differs(0)):
        _summon(job)
    call(function, _TAKE_TASKS, job, 0)
    await_count(recipes, _pool(job), job + Job.DONE, done)
    function.finish()
    return function


def _summon(job: Pointer) -> None:
    function, pool = job.function, _pool(job)
    for register, value in ((Job.JOINED, 0), (Job.LEFT, 0), (Job.OPEN, 1)):
        put(job, register, value)
    present = Variable(function.index(1))
    with _each_mailbox(pool) as mailbox, function.when(present.value < get(job, Job.THREADS)):
        spinning = replace_word(mailbox, Mailbox.SPINNING, address_of(job))
        present.value += spinning.cast(INT64)
        with function.when(spinning ^ 1), function.when(replace_word(mailbox, Mailbox.ASLEEP, address_of(job))):
            call_system(pool, Pool.POST, mailbox + Mailbox.SEMAPHORE)
            present.value += 1
    put(job, Job.ASKED, present.value)


def _dismiss(recipes: Recipes) -> Function:
    """dismiss(job) withdraws it from workers that never came, and sees the rest out."""
    function = Function(1)
    (job,) = function.parameters
    publish_word(job + Job.OPEN, 0)
    came = Variable(get(job, Job.ASKED) - 1)
    with _each_mailbox(_pool(job)) as mailbox, function.when(read_word(mailbox).equals(address_of(job))):
        came.value -= replace_word(mailbox, address_of(job), Mailbox.SPINNING).cast(INT64)
    await_count(recipes, _pool(job), job + Job.LEFT, came.value)
    put(job, Job.ASKED, 0)
    function.finish()
    return function


def _help(recipes: Recipes) -> Function:
    """help(job, thread) takes part in each phase for as long as the job is open."""
    function = Function(2)
    job, thread = function.parameters
    seen, spins = Variable(function.index(0)), Variable(function.index(0))
    with function.forever() as leave:
        leave(read_word(job + Job.OPEN).equals(0))
        phase = read_word(job + Job.PHASE)
        with function.when(phase.differs(seen.value)):
            call(function, _TAKE_TASKS, job, thread)
            seen.value, spins.value = phase, function.index(0)
        _idle(recipes, _pool(job), spins)
    function.finish()
    return function


def serve(recipes: Recipes) -> Function:
    """serve(pool, mailbox) is a worker's whole life."""
    function = Function(2)
    pool, mailbox = function.parameters
    spins = Variable(function.index(0))
    with function.forever():
        state: Value = read_word(mailbox)
        with function.when(state.equals(Mailbox.SPINNING)):
            _idle(recipes, pool, spins)
            with function.when(spins.value > SPINS_BEFORE_SLEEPING):
                replace_word(mailbox, Mailbox.SPINNING, Mailbox.ASLEEP)
        with function.when(state.equals(Mailbox.ASLEEP)):
            call_system(pool, Pool.WAIT, mailbox + Mailbox.SEMAPHORE)
            spins.value = function.index(0)
        with (
            function.when(state.cast(np.uint64) > Mailbox.BUSY),
            function.when(replace_word(mailbox, state, Mailbox.BUSY)),
        ):
            job = pointer_to(state, INT64)
            call(function, HELP, job, update_word(job + Job.JOINED, "add", 1) + 1)
            update_word(mailbox, "xchg", Mailbox.SPINNING)
            update_word(job + Job.LEFT, "add", 1)
            spins.value = function.index(0)
    function.finish()
    return function
