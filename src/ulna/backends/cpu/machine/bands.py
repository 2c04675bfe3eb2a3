"""One task of a chain: a band of rows at a time, through all of its steps.

What passes between the steps stays in cache, in the scratch memory of one thread, and needs no barrier. For each
band, a pass from the last step to the first works out which rows each must make, and a pass forward makes them.
Rows of a feed are counted with its padding.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator

from ulna import system
from ulna.backends.cpu.ir import INT32, INT64, Function, Index, Pointer, Value, Variable
from ulna.backends.cpu.machine.encoding import LONGEST_CHAIN, OPERAND_WORDS, Axis, ChainField, LinkField
from ulna.backends.cpu.machine.words import (
    BYTE,
    address_of,
    call,
    get,
    in_arena,
    named,
    now,
    number,
    on_stack,
    pointer_to,
    put,
    replace_word,
    update_word,
)
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.runtime.abi import EVENT_WORDS, Job

RUN_TASK = "ulna_run_task"
_PRODUCE, _PAD = "ulna_produce", "ulna_pad"


class Portion(enum.IntEnum):
    """What one step does for one band."""

    FIRST_ROW = 0
    END_ROW = enum.auto()
    FIRST_PANEL = enum.auto()
    END_PANEL = enum.auto()
    IMAGE = enum.auto()
    THREAD = enum.auto()
    READ_BAND = enum.auto()
    """Where the buffer that it reads would start if it were all there."""
    WRITTEN_BAND = enum.auto()
    FIRST_NEEDED = enum.auto()
    """The first row of its feed that the next step reads. Those up to `FIRST_NEW` are kept from the band before."""
    FIRST_NEW = enum.auto()
    END_NEW = enum.auto()
    MADE = enum.auto()
    FIRST_HELD = enum.auto()
    WORDS = enum.auto()


def functions(recipes: Recipes) -> dict[str, Function]:
    return {_PAD: _pad(recipes), _PRODUCE: _produce(recipes), RUN_TASK: _Task(recipes).function}


class _Link:
    def __init__(self, job: Pointer, record: Pointer, portion: Pointer) -> None:
        self.job, self.record, self.portion = job, record.to(INT32), portion

    def __getitem__(self, field: LinkField | Portion) -> Value:
        return get(self.portion, field) if isinstance(field, Portion) else named(self.job, self.record, field)

    def __setitem__(self, field: Portion, value: Index) -> None:
        put(self.portion, field, value)

    @property
    def image_start(self) -> Value:
        """In bytes from the start of its feed."""
        rows = self[LinkField.TOP] + self[LinkField.ROWS] + self[LinkField.BOTTOM]
        return self[Portion.IMAGE] * rows * self[LinkField.PITCH]


class _Task:
    """run_task(job, chain, task, thread)."""

    def __init__(self, recipes: Recipes) -> None:
        self.recipes, self.function = recipes, Function(4)
        function = self.function
        self.job, chain, task, thread = function.parameters
        self.chain, self.thread = chain.to(INT32), address_of(thread)
        self.portions = on_stack(function, LONGEST_CHAIN * Portion.WORDS)
        self.length = number(self.chain, ChainField.LENGTH)
        self.last = last = self._link(self.length - 1)
        extents = self._field(ChainField.IMAGES), last[LinkField.ROWS], last[LinkField.PANELS]
        images, rows, panels = self._share(address_of(task), extents)
        height = self._band_height(rows[1] - rows[0])
        last[Portion.FIRST_PANEL], last[Portion.END_PANEL] = panels
        with function.loop(*images, may_be_empty=True) as image:
            with function.loop(0, self.length) as position:
                link = self._link(position)
                link[Portion.IMAGE], link[Portion.THREAD], link[Portion.MADE] = image, self.thread, 0
            first = Variable(rows[0])
            with function.forever() as leave:  # Even a step with no rows may have padding to write.
                end = (first.value + height).minimum(rows[1])
                self._plan_band(first.value, end)
                self._run_band()
                leave(end >= rows[1])
                first.value = end
        function.finish()

    def _field(self, field: ChainField) -> Value:
        return named(self.job, self.chain, field)

    def _link(self, position: Index) -> _Link:
        record = self.chain + number(self.chain, position + ChainField.LINKS)
        return _Link(self.job, record, self.portions + position * int(Portion.WORDS))

    def _share(self, task: Value, extents: tuple[Value, ...]) -> list[tuple[Value, Value]]:
        """The task's span of each axis."""
        function, tasks = self.function, self._field(ChainField.TASKS)
        spans = on_stack(function, 2 * len(Axis))
        for axis, extent in zip(Axis, extents, strict=True):
            put(spans, 2 * axis, 0)
            put(spans, 2 * axis + 1, extent)
        with function.when(tasks > 1):
            span, grain = spans + self._field(ChainField.AXIS) * 2, self._field(ChainField.TASK_GRAIN)
            extent = get(span, 1)
            grains = (extent + grain - 1) // grain
            each = grains // tasks
            for side in range(2):  # grains * part // tasks, in 32 bits.
                part = task + side
                put(span, side, ((each * part + (grains - each * tasks) * part // tasks) * grain).minimum(extent))
        return [(get(spans, 2 * axis), get(spans, 2 * axis + 1)) for axis in Axis]

    def _band_height(self, rows: Value) -> Value:
        """Bands are of one height, as near as the grain allows."""
        height, tallest, grain = Variable(rows), self._field(ChainField.BAND), self._field(ChainField.BAND_GRAIN)
        with self.function.when(rows > tallest):
            count = (rows + tallest - 1) // tallest
            height.value = ((rows + count - 1) // count + grain - 1) // grain * grain
        return height.value

    def _plan_band(self, first: Value, end: Value) -> None:
        function, last = self.function, self.last
        last[Portion.FIRST_ROW], last[Portion.END_ROW] = first, end
        with function.when(number(last.record, LinkField.FEEDS).differs(0)):
            # The first and the last band also write the padding above and below.
            top, below = last[LinkField.TOP], end.equals(last[LinkField.ROWS]).select(last[LinkField.BOTTOM], 0)
            last[Portion.FIRST_NEW], last[Portion.END_NEW] = (first > 0).select(first + top, 0), end + top + below
            last[Portion.WRITTEN_BAND] = address_of(in_arena(self.job, last[LinkField.BUFFER]))
        with function.loop(1, self.length, may_be_empty=True) as back:
            link, reader = self._link(self.length - 1 - back), self._link(self.length - back)
            first, end, stride = reader[Portion.FIRST_ROW], reader[Portion.END_ROW], link[LinkField.STRIDE]
            first, end = (
                (first < end).select(row, 0) for row in (first * stride, (end - 1) * stride + link[LinkField.SPAN])
            )
            new = first.maximum(link[Portion.MADE])
            link[Portion.FIRST_NEEDED], link[Portion.FIRST_NEW], link[Portion.END_NEW] = first, new, end
            link[Portion.MADE] = end.maximum(link[Portion.MADE])
            link[Portion.FIRST_ROW] = (new - link[LinkField.TOP]).maximum(0)
            link[Portion.END_ROW] = (end - link[LinkField.TOP]).minimum(link[LinkField.ROWS])
            link[Portion.FIRST_PANEL], link[Portion.END_PANEL] = 0, link[LinkField.PANELS]

    def _run_band(self) -> None:
        function = self.function
        with function.loop(0, self.length) as position:
            link = self._link(position)
            with (
                function.when(self.length > position + 1),
                function.when(link[Portion.FIRST_NEW] < link[Portion.END_NEW]),
            ):
                self._slide(link)
                self._link(position + 1)[Portion.READ_BAND] = link[Portion.WRITTEN_BAND]
            call(function, _PRODUCE, self.job, link.record, link.portion)

    def _slide(self, link: _Link) -> None:
        """Make a band's buffer begin with the rows that the last band made and this one still needs."""
        scratch = self._field(ChainField.SCRATCH) + self.thread * self._field(ChainField.SCRATCH_BYTES)
        start = in_arena(self.job, scratch + link[LinkField.BUFFER])
        first, pitch = link[Portion.FIRST_NEEDED], link[LinkField.PITCH]
        kept = link[Portion.FIRST_NEW] - first
        with self.function.when(kept > 0), self.function.when(first > link[Portion.FIRST_HELD]):
            source = start + (first - link[Portion.FIRST_HELD]) * pitch
            for at, width in _in_pieces(self.function, kept * pitch, 2 * self.recipes.vector_bytes):
                (start + at).store((source + at).load(width))
        link[Portion.FIRST_HELD] = first
        link[Portion.WRITTEN_BAND] = address_of(start) - link.image_start - first * pitch


def _produce(recipes: Recipes) -> Function:
    """produce(job, link, portion) calls the link's kernel, and pads what it wrote."""
    function = Function(3)
    job, record, portion = function.parameters
    link = _Link(job, record, portion)
    count = number(link.record, LinkField.OPERAND_COUNT)
    arguments = function.pointer(f"alloca i64, {count + 4}, align 8", INT64)
    traced, start = get(job, Job.TRACE).differs(0), Variable(function.index(0))
    with function.when(traced):
        start.value = now(job, system.MONOTONIC_CLOCK, recipes.index_type)
    with function.when(number(link.record, LinkField.FEEDS).differs(0) & link[Portion.FIRST_PANEL].equals(0)):
        call(function, _PAD, job, record, portion)

    with function.when((link[Portion.FIRST_ROW] < link[Portion.END_ROW]) & (link[LinkField.ELEMENTS] > 0)):
        arguments.store(portion.load(2))
        image = link[Portion.IMAGE]
        with function.loop(0, count, may_be_empty=True) as position:
            operand = link.record + (position * OPERAND_WORDS + LinkField.OPERANDS)
            base = number(operand, 0)
            holder = (base < 0).select(address_of(portion + (Portion.WRITTEN_BAND + 1)), address_of(job))
            offset = named(job, operand, 1) + named(job, operand, 2) + image * named(job, operand, 3)
            put(arguments, position + 4, get(pointer_to(holder, INT64), base) + offset)
        kernel = ((job + Job.KERNELS).load_pointer(INT64) + number(link.record, LinkField.KERNEL)).load_pointer(INT64)
        panel, end = Variable(link[Portion.FIRST_PANEL]), link[Portion.END_PANEL]
        with function.forever() as leave:
            leave(panel.value >= end)
            put(arguments, 2, panel.value)
            panel.value = (panel.value + link[LinkField.PANELS_AT_ONCE]).minimum(end)
            put(arguments, 3, panel.value)
            status = function.call(kernel, INT32, 1, arguments)
            with function.when(status.differs(0)):
                replace_word(job + Job.STATUS, 0, status.cast(INT64))
        with function.when(traced):
            _record(link, start.value, now(job, system.MONOTONIC_CLOCK, recipes.index_type))
    function.finish()
    return function


def _record(link: _Link, start: Value, end: Value) -> None:
    job = link.job
    position = update_word(job + Job.TRACE_LENGTH, "add", 1)
    with job.function.when(position < get(job, Job.TRACE_CAPACITY)):
        event = (job + Job.TRACE).load_pointer(INT64) + position * EVENT_WORDS
        words = number(link.record, LinkField.STEP), link[Portion.THREAD], get(job, Job.TURNS), start, end
        for word, value in enumerate(words):
            put(event, word, value)


def _pad(recipes: Recipes) -> Function:
    """pad(job, link, portion) fills all of the feed's new rows that the kernel will not write."""
    function = Function(3)
    link = _Link(*function.parameters)
    image = pointer_to(link[Portion.WRITTEN_BAND] + link.image_start, BYTE)
    pitch, width, fill = link[LinkField.PITCH], link[LinkField.WIDTH], link[LinkField.FILL].cast(BYTE)
    first_pixel = link[LinkField.TOP] * pitch + link[LinkField.LEFT]
    row, end_row = Variable(link[Portion.FIRST_ROW]), link[Portion.END_ROW]
    done, end = Variable(link[Portion.FIRST_NEW] * pitch), link[Portion.END_NEW] * pitch
    with function.forever() as leave:
        is_last = row.value >= end_row
        stop = is_last.select(end, first_pixel + row.value * pitch)
        for at, lanes in _in_pieces(function, stop - done.value, recipes.vector_bytes):
            (image + (done.value + at)).store(fill.splat(lanes))
        leave(is_last)
        rows = pitch.equals(width).select(end_row - row.value, 1)  # Rows with no padding between them are one.
        done.value = stop + width * rows
        row.value += rows
    function.finish()
    return function


def _in_pieces(function: Function, length: Value, widest: int) -> Iterator[tuple[Value, int]]:
    """Loops over exactly `length` bytes in rising order, with pieces as wide as will fit."""
    done = Variable(function.index(0))
    for width in (widest, 8, 1):
        with function.forever() as leave:
            leave(done.value + width > length)
            yield done.value, width
            done.value += width
