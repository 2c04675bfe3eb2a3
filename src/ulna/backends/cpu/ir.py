"""A small builder of LLVM IR text, in which a kernel reads like the loop nest that it emits.

Values have NumPy types and Python's operators. Loop counters and offsets may be plain integers, and
arithmetic on them folds, so the same code serves extents that are known and extents that are arguments.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ulna.graph.types import DType

Index: TypeAlias = "Value | int"
Number: TypeAlias = "Value | int | float"
BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)


def is_real(dtype: DType) -> bool:
    """Whether LLVM computes with the type as a float. 16-bit floats are held as their bits."""
    return dtype.kind == "f" and dtype.itemsize > 2


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    scalar = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
    if is_real(dtype):
        scalar = "float" if dtype.itemsize == 4 else "double"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


class Value:
    """A scalar, or a vector of `lanes`. An operation on one of each repeats the scalar."""

    __slots__ = ("dtype", "function", "lanes", "name", "type")

    def __init__(self, function: Function, name: str, dtype: DType, lanes: int = 1) -> None:
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes
        self.type = type_name(dtype, lanes)

    def __format__(self, _: str = "") -> str:
        return f"{self.type} {self.name}"

    __str__ = __format__

    def _emit(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Value:
        return self.function.value(instruction, self.dtype if dtype is None else dtype, lanes or self.lanes)

    def _pick(self, real: str, signed: str, unsigned: str = "") -> str:
        return real if is_real(self.dtype) else signed if self.dtype.kind == "i" else unsigned or signed

    def matched(self, *others: Number) -> list[Value]:
        """This and the others, as values with the same number of lanes."""
        values, lanes, are_alike = [self], self.lanes, True
        for other in others:
            values.append(value := other if isinstance(other, Value) else self.function.constant(other, self.dtype))
            if value.lanes != lanes:
                lanes, are_alike = max(lanes, value.lanes), False
        return values if are_alike else [value.splat(lanes) for value in values]

    def _binary(self, opcode: str, other: Number, dtype: DType | None = None) -> Value:
        left, right = self.matched(other)
        instruction = f"{opcode} {left.type} {left.name}, {right.name}"
        return self.function.value(instruction, self.dtype if dtype is None else dtype, left.lanes)

    def __add__(self, other: Number) -> Value:
        return self if isinstance(other, int) and other == 0 else self._binary(self._pick("fadd", "add"), other)

    def __sub__(self, other: Number) -> Value:
        return self._binary(self._pick("fsub", "sub"), other)

    def __rsub__(self, other: Number) -> Value:
        return self.matched(other)[1] - self

    def __mul__(self, other: Number) -> Any:
        if isinstance(other, int) and other in (0, 1):
            return self if other else 0
        return self._binary(self._pick("fmul", "mul"), other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Number) -> Value:
        return self._binary(self._pick("fdiv", "sdiv", "udiv"), other)

    def __mod__(self, other: Number) -> Value:
        return self._binary(self._pick("frem", "srem", "urem"), other)

    def __floordiv__(self, other: Index) -> Value:
        """For indices, which are never negative and fit 32 bits."""
        if isinstance(other, int) and other == 1:
            return self
        left, right = (value.cast(np.uint32) for value in self.matched(other))
        return (left / (other if isinstance(other, int) else right)).cast(self.dtype)

    def __rfloordiv__(self, other: int) -> Value:
        return self.matched(other)[1] // self

    def __and__(self, other: Number) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Number) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Number) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, other: Number) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: Number) -> Value:
        return self._binary(self._pick("", "ashr", "lshr"), other)

    def __lt__(self, other: Number) -> Value:
        return self._binary(self._pick("fcmp olt", "icmp slt", "icmp ult"), other, BOOL)

    def __le__(self, other: Number) -> Value:
        return self._binary(self._pick("fcmp ole", "icmp sle", "icmp ule"), other, BOOL)

    def __gt__(self, other: Number) -> Value:
        return self.matched(other)[1] < self

    def __ge__(self, other: Number) -> Value:
        return self.matched(other)[1] <= self

    def equals(self, other: Number) -> Value:
        return self._binary(self._pick("fcmp oeq", "icmp eq"), other, BOOL)

    def differs(self, other: Number) -> Value:
        return self._binary(self._pick("fcmp une", "icmp ne"), other, BOOL)

    def select(self, chosen: Value, otherwise: Number) -> Value:
        chosen, otherwise, condition = chosen.matched(otherwise, self)
        return chosen._emit(f"select {condition}, {chosen}, {otherwise}")

    def minimum(self, other: Number) -> Value:
        left, right = self.matched(other)
        return (left < right).select(left, right)

    def maximum(self, other: Number) -> Value:
        left, right = self.matched(other)
        return (right < left).select(left, right)

    def intrinsic(self, name: str, *others: Value | str) -> Value:
        """An `llvm.` function that is overloaded on the type of its operands and result."""
        values = self.matched(*(other for other in others if isinstance(other, Value)))
        scalar = f"f{8 * self.dtype.itemsize}" if is_real(self.dtype) else type_name(self.dtype)
        suffix = scalar if values[0].lanes == 1 else f"v{values[0].lanes}{scalar}"
        flags = [other for other in others if isinstance(other, str)]
        return self.function.call(f"llvm.{name}.{suffix}", self.dtype, values[0].lanes, *values, *flags)

    def fenced(self) -> Value:
        """The same 32-bit lanes, at no cost. LLVM will not regroup a chain of additions across this."""
        return self.bitcast(np.float32).intrinsic("arithmetic.fence").bitcast(self.dtype)

    def cast(self, to: DTypeLike) -> Value:
        dtype = np.dtype(to)
        if dtype == BOOL and self.dtype != BOOL:
            return self.differs(0)
        if type_name(dtype, self.lanes) == self.type:
            return Value(self.function, self.name, dtype, self.lanes)
        widens = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if is_real(dtype):
            opcode = self._pick("fpext" if widens else "fptrunc", "sitofp", "uitofp")
        elif is_real(self.dtype):
            opcode = "fptosi" if dtype.kind == "i" else "fptoui"
        else:
            opcode = self._pick("", "sext", "zext") if widens else "trunc"
        converted = self._emit(f"{opcode} {self} to {type_name(dtype, self.lanes)}", dtype)
        # Out of range, the result is poison, which would let LLVM drop a later bounds check.
        return converted._emit(f"freeze {converted}") if opcode.startswith("fpto") else converted

    def bitcast(self, to: DTypeLike) -> Value:
        """The same bits, in as many lanes as they fill."""
        dtype = np.dtype(to)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self if dtype == self.dtype else self._emit(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"{self} does not fit {lanes} lanes"
        if not self.name.startswith("%"):
            return Value(self.function, f"splat ({self})", self.dtype, lanes)
        return self.function.gather([self], lanes).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        return self if self.lanes == 1 else self._emit(f"extractelement {self}, i32 {index}", lanes=1)

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """Lanes by number, counting on into `other`."""
        order = list(map(int, order))
        if order == list(range(self.lanes)):
            return self
        if self.lanes == 1:
            return self.function.gather([other if index and other else self for index in order])
        if len(order) == 1 and order[0] < self.lanes:
            return self.lane(order[0])
        mask = _mask(tuple(order))
        return self._emit(f"shufflevector {self}, {other or f'{self.type} poison'}, {mask}", lanes=len(order))

    def resize(self, lanes: int) -> Value:
        """The first lanes, followed by copies of the last if more are wanted."""
        return self.shuffle([*range(min(lanes, self.lanes)), *[self.lanes - 1] * (lanes - self.lanes)])


@functools.lru_cache(maxsize=256)
def _mask(order: tuple[int, ...]) -> str:
    return f"<{len(order)} x i32> <{', '.join(f'i32 {index}' for index in order)}>"


def concatenate(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    split = (len(values) + 1) // 2
    left, right = concatenate(values[:split]), concatenate(values[split:])
    width = max(left.lanes, right.lanes)
    return left.resize(width).shuffle([*range(left.lanes), *range(width, width + right.lanes)], right.resize(width))


def smaller(left: Index, right: Index) -> Index:
    if isinstance(left, Value):
        return left.minimum(right)
    return right.minimum(left) if isinstance(right, Value) else min(left, right)


@dataclass(eq=False, slots=True)
class Pointer:
    """The address of elements of `dtype`, which need no alignment. Offsets count elements."""

    function: Function
    name: str
    dtype: DType

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset if isinstance(offset, Value) else f"i64 {offset}"
        return self.function.pointer(f"getelementptr i{8 * self.dtype.itemsize}, ptr {self.name}, {index}", self.dtype)

    def to(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.function, self.name, np.dtype(dtype))

    def load(self, lanes: int = 1, *, once: bool = False) -> Value:
        """With `once`, LLVM may neither merge this load with an equal one nor reorder it.

        That is how a kernel says that a value should be an operand in memory, and not take up a register.
        """
        if self.dtype == BOOL:
            return self.to(np.uint8).load(lanes).cast(bool)
        instruction = f"load {'volatile ' * once}{type_name(self.dtype, lanes)}, {self}, align 1"
        return self.function.value(instruction, self.dtype, lanes)

    def store(self, value: Number) -> None:
        value = value if isinstance(value, Value) else self.function.constant(value, self.dtype)
        self.function.emit(f"store {value.cast(np.uint8) if value.dtype == BOOL else value}, {self}, align 1")

    def prefetch(self) -> None:
        """Start bringing the address into the level 2 cache. It need not be valid."""
        self.function.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.function.emit(f"call void @llvm.prefetch.p0({self}, i32 0, i32 2, i32 1)")

    def load_pointer(self, dtype: DTypeLike) -> Pointer:
        return self.function.pointer(f"load ptr, {self}", np.dtype(dtype))

    def store_pointer(self, pointer: Pointer) -> None:
        self.function.emit(f"store {pointer}, {self}")


class Variable:
    """A value that changes in a loop. It becomes a register."""

    def __init__(self, initial: Value) -> None:
        self._like, self.lanes, function = initial, initial.lanes, initial.function
        with function.at_entry():
            self._slot = function.pointer(f"alloca {initial.type}", initial.dtype)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._like.function.value(f"load {self._like.type}, {self._slot}", self._like.dtype, self._like.lanes)

    @value.setter
    def value(self, new: Value) -> None:
        new.function.emit(f"store {new}, {self._slot}")


class Function:
    """A function of pointers."""

    def __init__(self, parameter_count: int, index_type: DType = INT64, result_type: str = "i32") -> None:
        self.index_type, self._result_type = index_type, result_type
        self.parameters = [Pointer(self, f"%parameter{number}", INT64) for number in range(parameter_count)]
        self.declarations: set[str] = set()
        self._entry: list[str] = []
        self._body: list[str] = []
        self._lines = self._body
        self._count = 0

    @property
    def length(self) -> int:
        return len(self._entry) + len(self._body)

    def text(self, name: str, linkage: str = "") -> str:
        header = f"define {linkage} {self._result_type} @{name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([header, *self._entry, *self._body, "}"])

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        self._count += 1
        name = f"%v{self._count}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, name, dtype, lanes)

    def pointer(self, instruction: str, dtype: DType) -> Pointer:
        self._count += 1
        self._lines.append(f"%v{self._count} = {instruction}")
        return Pointer(self, f"%v{self._count}", dtype)

    def constant(self, number: Any, to: DTypeLike, lanes: int = 1) -> Value:
        dtype = np.dtype(to)
        if is_real(dtype):
            text = f"0x{struct.pack('>d', float(dtype.type(number))).hex()}"
        elif dtype.kind in "iub":
            text = str(int(number))
        else:
            text = str(np.array(number, dtype).view(np.int16))
        return Value(self, text, dtype).splat(lanes)

    def lane_numbers(self, lanes: int, to: DTypeLike) -> Value:
        dtype = np.dtype(to)
        numbers = ", ".join(f"{type_name(dtype)} {lane}" for lane in range(lanes))
        return Value(self, "0" if lanes == 1 else f"<{numbers}>", dtype, lanes)

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, self.index_type)

    def gather(self, scalars: Sequence[Value], lanes: int = 0) -> Value:
        """A vector whose first lanes are these."""
        vector = Value(self, "poison", scalars[0].dtype, lanes or len(scalars))
        for lane, scalar in enumerate(scalars):
            if vector.lanes == 1:
                return scalar
            vector = self.value(f"insertelement {vector}, {scalar}, i32 {lane}", vector.dtype, vector.lanes)
        return vector

    def call(self, callee: str | Pointer, to: DTypeLike, lanes: int, *arguments: Value | Pointer | str) -> Value:
        """Intrinsics are declared as they are used. An argument that is a string has its type in it."""
        dtype, texts = np.dtype(to), list(map(str, arguments))
        returned = type_name(dtype, lanes)
        if isinstance(callee, str) and callee.startswith("llvm."):
            types = [a.type if isinstance(a, Value) else str(a).split()[0] for a in arguments]
            self.declarations.add(f"declare {returned} @{callee}({', '.join(types)})")
        name = callee.name if isinstance(callee, Pointer) else f"@{callee}"
        return self.value(f"call {returned} {name}({', '.join(texts)})", dtype, lanes)

    def keep_order(self) -> None:
        """Move no instruction across this point, where LLVM would otherwise run out of registers or stall.

        The intrinsic emits only a label, and LLVM's schedulers work on the stretches between labels.
        """
        self.declarations.add("declare void @llvm.codeview.annotation(metadata)")
        self.emit("call void @llvm.codeview.annotation(metadata !{})")

    def finish(self, result: Index | Pointer = 0) -> None:
        self.emit(f"ret {result if isinstance(result, Pointer) else self.index(result).cast(INT32)}")

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit the block's instructions at the function's start, where all later code can use them."""
        outer, self._lines = self._lines, self._entry
        yield
        self._lines = outer

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._fresh(), self._fresh()
        self.emit(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    def switch(self, selector: Value, cases: Sequence[int]) -> Iterator[int]:
        """A block for each case: `for case in switch(...)`. Any other value does nothing."""
        labels, after = [self._fresh() for _ in cases], self._fresh()
        table = " ".join(f"{selector.type} {case:d}, label %{label}" for case, label in zip(cases, labels, strict=True))
        self.emit(f"switch {selector}, label %{after} [{table}]")
        for case, label in zip(cases, labels, strict=True):
            self.emit(f"{label}:")
            yield case
            self.emit(f"br label %{after}")
        self.emit(f"{after}:")

    @contextlib.contextmanager
    def forever(self) -> Iterator[Exit]:
        """A loop that ends only by calling what it yields."""
        top, after = self._fresh(), self._fresh()
        self.emit(f"br label %{top}\n{top}:")
        yield Exit(self, after)
        self.emit(f"br label %{top}\n{after}:")

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: int = 1, *, may_be_empty: bool = False) -> Iterator[Index]:
        """Like `range`. The body runs at least once, unless `may_be_empty` pays for a test."""
        if isinstance(start, int) and isinstance(stop, int) and 0 < stop - start <= step:
            yield start
            return
        with self.when(self.index(start) < stop) if may_be_empty else contextlib.nullcontext():
            counter, top, after = Variable(self.index(start)), self._fresh(), self._fresh()
            self.emit(f"br label %{top}\n{top}:")
            current = counter.value
            yield current
            counter.value = following = self.value(f"add nsw {current}, {step}", current.dtype)
            exact = isinstance(start, int) and isinstance(stop, int) and stop > start and (stop - start) % step == 0
            self.emit(f"br {following.differs(stop) if exact else following < stop}, label %{top}, label %{after}")
            self.emit(f"{after}:")


@dataclass(frozen=True)
class Exit:
    function: Function
    label: str

    def __call__(self, condition: Value) -> None:
        """Leave the loop if the condition holds."""
        onward = self.function._fresh()
        self.function.emit(f"br {condition}, label %{self.label}, label %{onward}\n{onward}:")


def module(functions: Mapping[str, Function], *, linkage: str = "") -> str:
    declarations = sorted(set().union(*(function.declarations for function in functions.values())))
    return "\n".join([*declarations, *(function.text(name, linkage) for name, function in functions.items())])
