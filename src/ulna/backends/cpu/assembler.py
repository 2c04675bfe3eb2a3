"""Writing a program's instructions. Arithmetic on registers reads like arithmetic on numbers, and folds like it.

A result is computed once, in the outermost block in which its operands exist. So all that follows from the inputs'
shapes is worked out before the first kernel, and a loop repeats only what changes.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from ulna.backends.cpu.machine.encoding import INSTRUCTION_WORDS, LARGEST_PRODUCT, Opcode
from ulna.runtime.abi import Job

Number: TypeAlias = "Register | int"
Interval: TypeAlias = tuple[float, float]
ANYTHING: Interval = (-math.inf, math.inf)


@dataclass(eq=False)
class Label:
    position: int = 0


Instruction: TypeAlias = tuple[Opcode, int | Label, int, int]


@dataclass(eq=False)
class Block:
    """Instructions that run together. A nested block is added when it is complete, after all that it moved out."""

    parent: Block | None = None
    is_certain: bool = False
    """Whether it runs whenever its parent does."""
    depth: int = 0
    items: list[Instruction | Label | Block] = field(default_factory=list)
    results: dict[tuple[Opcode, Number, Number], Number] = field(default_factory=dict)
    checked: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Register:
    """A value that is set once, in `block`, and then lies in `interval`."""

    assembler: Assembler
    number: int
    block: Block
    interval: Interval = ANYTHING

    def __add__(self, other: Number) -> Number:
        return self if other == 0 else self.assembler.compute(Opcode.ADD, self, other)

    def __sub__(self, other: Number) -> Number:
        if isinstance(other, int):
            return self + -other
        return 0 if other is self else self.assembler.compute(Opcode.SUBTRACT, self, other)

    def __rsub__(self, other: int) -> Number:
        return self.assembler.compute(Opcode.SUBTRACT, other, self)

    def __mul__(self, other: Number) -> Number:
        return self if other == 1 else self.assembler.compute(Opcode.MULTIPLY, self, other)

    def __floordiv__(self, other: Number) -> Number:
        return self if other == 1 else self.assembler.compute(Opcode.DIVIDE, self, other)

    def __rfloordiv__(self, other: int) -> Number:
        return self.assembler.compute(Opcode.DIVIDE, other, self)

    __radd__, __rmul__ = __add__, __mul__


def interval_of(number: Number) -> Interval:
    return number.interval if isinstance(number, Register) else (number, number)


def least(left: Number, right: Number) -> Number:
    return _extreme(Opcode.MINIMUM, left, right)


def most(left: Number, right: Number) -> Number:
    return _extreme(Opcode.MAXIMUM, left, right)


def at_least(left: Number, right: Number) -> Number:
    """1 or 0."""
    return least(most(left - right + 1, 0), 1)


def choose(flag: Number, chosen: Number, otherwise: Number) -> Number:
    """By a flag of 1 or 0."""
    return (chosen if flag else otherwise) if isinstance(flag, int) else otherwise + flag * (chosen - otherwise)


def ceiling(dividend: Number, divisor: Number) -> Number:
    return (dividend + (divisor - 1)) // divisor


def _extreme(opcode: Opcode, left: Number, right: Number) -> Number:
    for small, large in ((left, right), (right, left)):
        if small is large or interval_of(small)[1] <= interval_of(large)[0]:
            return small if opcode is Opcode.MINIMUM else large
    register = left if isinstance(left, Register) else right
    assert isinstance(register, Register)
    return register.assembler.compute(opcode, left, right)


def _result_interval(opcode: Opcode, left: Interval, right: Interval) -> Interval:
    if opcode is Opcode.DIVIDE and (right[0] < 1 or math.inf in map(abs, (*left, *right))):
        reach = max(map(abs, left))
        return 0 if left[0] >= 0 and right[0] >= 0 else -reach, reach
    ends = [0 if opcode is Opcode.MULTIPLY and not (a and b) else _FUNCTIONS[opcode](a, b) for a in left for b in right]
    return min(ends), max(ends)


_FUNCTIONS: dict[Opcode, Callable[[float, float], float]] = {
    Opcode.ADD: operator.add,
    Opcode.SUBTRACT: operator.sub,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: operator.floordiv,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
}


class Assembler:
    def __init__(self) -> None:
        self.values = [0] * Job.WORDS
        """What each register holds before the first run."""
        self.root = self.block = Block()
        self._constants = {0: Job.ZERO}
        self._records: list[tuple[Label, list[int]]] = []

    def new(self, interval: Interval = ANYTHING) -> Register:
        """For an instruction of the present block to set."""
        self.values.append(0)
        return Register(self, len(self.values) - 1, self.block, interval)

    def of_job(self, number: int, interval: Interval = ANYTHING) -> Register:
        return Register(self, number, self.root, interval)

    def number(self, value: Number) -> int:
        """The register that holds a value."""
        if isinstance(value, Register):
            return value.number
        if value not in self._constants:
            self._constants[value] = len(self.values)
            # Formulas hold such numbers only as bounds that no size reaches.
            self.values.append(min(max(value, -LARGEST_PRODUCT), LARGEST_PRODUCT))
        return self._constants[value]

    def emit(self, opcode: Opcode, x: int | Label = 0, a: Number = 0, b: Number = 0) -> None:
        self.block.items.append((opcode, x, self.number(a), self.number(b)))

    def compute(self, opcode: Opcode, left: Number, right: Number) -> Number:
        block, other = (n.block if isinstance(n, Register) else self.root for n in (left, right))
        block = other if other.depth > block.depth else block
        if (key := (opcode, left, right)) not in block.results:
            low, high = _result_interval(opcode, interval_of(left), interval_of(right))
            if low == high:
                block.results[key] = int(low)
            else:
                block.results[key] = result = self.new((low, high))
                result.block = block
                block.items.append((opcode, result.number, self.number(left), self.number(right)))
        return block.results[key]

    def move(self, variable: Register, value: Number) -> None:
        """Set a register again. Arithmetic must use a `copy` of such a one."""
        self.emit(Opcode.ADD, variable.number, value)

    def copy(self, variable: Register) -> Register:
        self.move(result := self.new(variable.interval), variable)
        return result

    def check(self, margin: Number, status: Callable[[], int]) -> None:
        """Fail if it is negative, as early as that is certain to matter."""
        if interval_of(margin)[0] >= 0:
            return
        block, number = self.block, self.number(margin)
        while block.is_certain and block.parent and not (isinstance(margin, Register) and margin.block is block):
            block = block.parent
        enclosing: Block | None = block
        while enclosing and number not in enclosing.checked:
            enclosing = enclosing.parent
        if not enclosing:
            block.checked.add(number)
            block.items.append((Opcode.CHECK, status(), number, Job.ZERO))

    @contextlib.contextmanager
    def nested(self, *, is_certain: bool = False) -> Iterator[None]:
        outer = self.block
        self.block = Block(outer, is_certain, outer.depth + 1)
        yield
        outer.items.append(self.block)
        self.block = outer

    @contextlib.contextmanager
    def when(self, condition: Number) -> Iterator[None]:
        """If it is positive."""
        after = Label()
        with self.nested():
            self.emit(Opcode.SKIP, after, condition)
            yield
            self.mark(after)

    def mark(self, label: Label) -> None:
        self.block.items.append(label)

    def record(self, words: list[int]) -> Label:
        """Data, which follows the instructions."""
        self._records.append((label := Label(), words))
        return label

    def code(self) -> list[int]:
        """Also gives each label its position."""
        instructions: list[Instruction] = []

        def flatten(block: Block) -> None:
            for item in block.items:
                if isinstance(item, Block):
                    flatten(item)
                elif isinstance(item, Label):
                    item.position = len(instructions) * INSTRUCTION_WORDS
                else:
                    instructions.append(item)

        flatten(self.root)
        data: list[int] = []
        for label, words in self._records:
            label.position = len(instructions) * INSTRUCTION_WORDS + len(data)
            data += words
        return [w.position if isinstance(w, Label) else int(w) for words in instructions for w in words] + data
