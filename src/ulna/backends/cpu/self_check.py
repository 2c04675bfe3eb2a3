"""A small network that passes through every recipe, for checking a target's code on the processor at hand."""

from __future__ import annotations

import numpy as np

from ulna.backends.cpu.compiler import compile_plan
from ulna.backends.cpu.targets import Target
from ulna.graph import Element, Graph, Quantization, Value
from ulna.graph.evaluate import evaluate
from ulna.graph.nodes import constant, placeholder
from ulna.graph.rewrite import apply
from ulna.graph.types import DType, code_range
from ulna.ops.blocks import BlockDense, Blocks
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.layouts import subscript
from ulna.ops.linear import Convolution, Dense
from ulna.ops.rounding import Rounding
from ulna.ops.windows import Window
from ulna.records import Array
from ulna.runtime.artifact import ConstantPool
from ulna.runtime.pipeline import Host

_SHAPE = (1, 7, 15, 83)
"""No extent fills a whole number of tiles, and the channels fill several of the widest."""


def passes(target: Target) -> bool:
    """Whether every element equals that of the operators' definitions in NumPy."""
    random = np.random.default_rng(0)
    inputs = [placeholder(_element(np.dtype(name), 1.0).of_shape(_SHAPE)) for name in ("float32", "int8", "uint8")]
    graph = Graph(inputs, [output for x in inputs for output in _layers(x, random)])
    arrays = [_numbers(x.dtype, _SHAPE, random) for x in inputs]
    plan = compile_plan(graph, target, pool := ConstantPool())
    results = plan.start(Host(pool.constants(), 1))(arrays, {})
    return all(map(np.array_equal, results, evaluate(graph, arrays)))


def _layers(x: Value, random: np.random.Generator) -> list[Value]:
    channels = _SHAPE[-1]
    window = Window.valid((3, 3)).padded_to_same(_SHAPE[1:3])

    def operands(*shape: int, bits: int = 8) -> tuple[Value, Value, Value]:
        scales = Quantization(random.uniform(0.5, 1, shape[0]), axis=0) if x.dtype == np.int8 else None
        codes = _numbers(x.dtype, shape, random)
        weights = constant(codes >> (8 - bits) if x.dtype == np.int8 else codes, scales or x.element.quantization)
        bias = random.integers(-5000, 5000, shape[0]).astype(np.int32 if x.element.quantization else np.float32)
        return x, weights, constant(bias)

    return [
        *(_block_layer(x, rows, random) for rows in (1, 7) if x.dtype == np.float32),
        apply(Convolution(window, result=_element(x.dtype, 2500.0)), *operands(37, 3, 3, channels)),
        apply(Convolution(window, channels, result=_element(x.dtype, 250.0)), *operands(channels, 3, 3, 1)),
        apply(Dense(result=_element(x.dtype, 800.0), bounds=(0.0, np.inf)), *operands(70, channels)),
        apply(Dense(result=_element(x.dtype, 400.0), rounding=Rounding.FLOAT32_EVEN), *operands(70, channels, bits=7)),
    ]


def _block_layer(x: Value, count: int, random: np.random.Generator) -> Value:
    """One row is streamed, and seven are tiled. Every run is made to reach 127, so rounding leaves whole numbers."""
    peaks = constant(np.where(np.arange(_SHAPE[-1]) % 32, -127, 127).astype(np.float32))
    rows = apply(Binary(Arithmetic.MAXIMUM), subscript(x, [0, slice(count), 0]), peaks)
    blocks, scales = Blocks(_SHAPE[-1], 32), constant(_numbers(x.dtype, (32, 3), random))
    codes = constant(_numbers(np.dtype(np.uint8), (32, 3, 16), random))
    return apply(BlockDense(blocks, rounds_input=True), rows, codes, scales)


def _element(dtype: DType, scale: float) -> Element:
    return Element(dtype) if dtype.kind == "f" else Element(dtype, Quantization(scale, code_range(dtype)[0] + 117))


def _numbers(dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Floats are small whole numbers, whose sums are exact in any order."""
    low, high = (-9, 9) if dtype.kind == "f" else code_range(dtype)
    return random.integers(low, high, shape, endpoint=True).astype(dtype)
