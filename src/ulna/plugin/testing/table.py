"""The test kit's cases. Extents are odd, so that no vector or tile divides them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ulna import builder as nn
from ulna.builder import Tensor
from ulna.builder.tensor import value_of
from ulna.graph import Element, Graph, Operator, Quantization
from ulna.graph.rewrite import apply_many
from ulna.graph.types import code_range, is_float
from ulna.ops import indexing, ordering, recurrent, reduction
from ulna.ops.bits import BitCast
from ulna.ops.elementwise import Arithmetic, Binary
from ulna.ops.logic import Compare, Relation
from ulna.ops.regions import RegionAlign
from ulna.ops.scaled_product import IntegerRounding, ScaledProduct
from ulna.ops.unary import Function, Unary
from ulna.records import Array, as_dtype
from ulna.registry import Registry

_ELEMENTS = {
    "float32": Element(as_dtype("float32")),
    "float16": Element(as_dtype("float16")),
    "uint8": Element(as_dtype("uint8"), Quantization(0.0171, 121)),
    "int8": Element(as_dtype("int8"), Quantization(0.0171, -7)),
    "int16": Element(as_dtype("int16"), Quantization(0.000067)),
    "int32": Element(as_dtype("int32")),
    "bool": Element(as_dtype("bool")),
}
FLOATS, QUANTIZED, INT32 = ("float32", "float16"), ("uint8", "int8", "int16"), ("int32",)
REALS = FLOATS + QUANTIZED
NUMBERS = REALS + INT32
ALL = (*NUMBERS, "bool")
IMAGE = (2, 9, 7, 5)


class Maker:
    """The operands of one case in one type."""

    def __init__(self, element: Element, random: np.random.Generator) -> None:
        self.element, self.random = element, random
        self._inputs: list[tuple[Tensor, float, float]] = []

    def input(self, *shape: int, low: float = -2, high: float = 2, dtype: str | None = None) -> Tensor:
        """Of real values between the bounds, or of integers from 10 * low to 10 * high."""
        element = Element(as_dtype(dtype)) if dtype else self.element
        x = nn.input(f"x{len(self._inputs)}", shape or IMAGE, element.dtype, element.quantization)
        self._inputs.append((x, low, high))
        return x

    def weights(self, *shape: int) -> Tensor:
        """For int8 and int16 layers, int8 with a scale for each output channel."""
        values = self.random.uniform(-0.5, 0.5, shape)
        if not self.element.quantization:
            return nn.constant(values, self.element.dtype)
        if self.element.dtype == np.uint8:
            return nn.constant(values, "uint8", Quantization(0.0043, 131))
        return nn.constant(values, "int8", Quantization(self.random.uniform(0.004, 0.008, shape[0]), axis=0))

    def bias(self, count: int) -> Array:
        return self.random.uniform(-1, 1, count)

    def wider(self, times: float = 2.3) -> Quantization | None:
        """For a result with a larger range than the inputs'."""
        own = self.element.quantization
        return own and Quantization(own.scale * times, own.zero_point and own.zero_point + 3)

    @property
    def result(self) -> Element:
        return replace(self.element, quantization=self.wider())

    def graph(self, built: Tensor | Sequence[Tensor]) -> Graph:
        outputs = [built] if isinstance(built, Tensor) else built
        return nn.graph({f"y{i}": y for i, y in enumerate(outputs)}, [x for x, _, _ in self._inputs])

    def arrays(self) -> list[Array]:
        """New values for the inputs."""
        return [self._values(*entry) for entry in self._inputs]

    def _values(self, x: Tensor, low: float, high: float) -> Array:
        type = value_of(x).type
        values = self.random.uniform(low, high, type.static_shape)
        if type.dtype == bool:
            return values > 0
        if type.quantization or is_float(type.dtype):
            return type.element.encode(values)
        return np.clip(np.rint(10 * values), *code_range(type.dtype)).astype(type.dtype)


Build: TypeAlias = Callable[[Maker], Tensor | Sequence[Tensor]]
TABLE: Registry[str, tuple[Element, Build]] = Registry()


def case(name: str, types: Sequence[str], build: Build) -> None:
    for type in types:
        TABLE.add((_ELEMENTS[type], build), f"{name}/{type}")


def _apply(operator: Operator, *operands: Any) -> list[Tensor]:
    return [Tensor(y) for y in apply_many(operator, *(None if x is None else value_of(x) for x in operands))]


def _binary(function: Arithmetic, types: Sequence[str], low: float = -2, high: float = 2) -> None:
    def build(m: Maker) -> list[Tensor]:
        left = m.input(low=0.1) if function is Arithmetic.POWER else m.input()
        return _apply(Binary(function, m.result), left, m.input(7, 1, low=low, high=high))

    case(f"Binary/{function!r}", types, build)


def _unary(function: Function, *parameters: float, low: float = -2, high: float = 2) -> None:
    def build(m: Maker) -> list[Tensor]:
        return _apply(Unary(function, parameters, m.result), m.input(low=low, high=high))

    case(f"Unary/{function!r}", REALS, build)


def _comparison(relation: Relation) -> None:
    case(f"Compare/{relation!r}", NUMBERS, lambda m: _apply(Compare(relation), m.input(), m.input(7, 5)))


def _reduction(name: str, types: Sequence[str]) -> None:
    for variant, axes in (("space", (1, 2)), ("channels", (3,))):

        def build(m: Maker, axes: tuple[int, ...] = axes) -> Tensor:
            wider = m.wider(9) if name == "sum" else None
            return getattr(m.input(), name)(axes, keepdims=True, quantization=wider)

        case(f"Reduce/{name} of {variant}", types, build)


def _convolution(variant: str, weights: tuple[int, ...], image: tuple[int, ...] = IMAGE, **options: Any) -> None:
    def build(m: Maker) -> Tensor:
        return nn.conv(m.input(*image), m.weights(*weights), m.bias(weights[0]), quantization=m.wider(), **options)

    case(f"Convolution/{variant}", REALS, build)


def _recurrent(m: Maker, cell: Operator, gates: int) -> list[Tensor]:
    x, hidden, state = m.input(4, 2, 5), m.input(2, 3), m.input(2, 3) if gates == 4 else None
    parameters = m.weights(3 * gates, 5), m.weights(3 * gates, 3), m.weights(3 * gates)
    return _apply(cell, *recurrent.Operands(x, *parameters, hidden, cell=state))


def _detection(m: Maker) -> Sequence[Tensor]:
    anchors = m.random.uniform(0.2, 0.8, (21, 4))
    encodings, scores = m.input(1, 21, 4), m.input(1, 21, 3, low=0, high=1)
    return nn.detection_post_process(
        encodings, scores, anchors, classes=3, max_detections=5, iou_threshold=0.5, score_threshold=0.3
    )


def _indices(m: Maker, *shape: int) -> Tensor:
    """From 0 to 4."""
    return m.input(*shape, low=0, high=0.4, dtype="int32")


for _name in ("ADD", "SUBTRACT", "MULTIPLY", "MINIMUM", "MAXIMUM", "SQUARED_DIFFERENCE", "PRELU"):
    _binary(Arithmetic[_name], NUMBERS)
_binary(Arithmetic.DIVIDE, NUMBERS, low=0.5)
for _name in ("FLOOR_DIVIDE", "MODULO", "REMAINDER"):
    _binary(Arithmetic[_name], ("float32", "int32"), low=0.5)
for _name in ("POWER", "ATAN2"):
    _binary(Arithmetic[_name], FLOATS)
for _name in ("AND", "OR", "XOR"):
    _binary(Arithmetic[_name], ("int32", "bool"))
for _name in ("SHIFT_LEFT", "SHIFT_RIGHT"):
    _binary(Arithmetic[_name], INT32, low=0)
for _name in ("ABS", "NEGATE", "SIGN", "SQUARE", "EXP", "ERF", "FLOOR", "CEIL", "ROUND", "SIN", "COS"):
    _unary(Function[_name])
for _name in ("TANH", "SIGMOID", "SOFTPLUS", "HARD_SWISH", "GELU", "GELU_TANH"):
    _unary(Function[_name])
for _name in ("SQRT", "RSQRT", "RECIPROCAL", "LOG"):
    _unary(Function[_name], low=0.3)
_unary(Function.LEAKY_RELU, 0.2)
_unary(Function.ELU, 0.7)
for _relation in Relation:
    _comparison(_relation)
for _name in ("sum", "mean", "min", "max"):
    _reduction(_name, NUMBERS)

_convolution("pointwise", (19, 1, 1, 5))
_convolution("padded", (19, 3, 3, 5), padding="same")
_convolution("strided", (7, 3, 2, 5), strides=(2, 3), padding=((0, 1), (2, 0)))
_convolution("dilated", (7, 3, 3, 5), dilations=2)
_convolution("depthwise", (19, 3, 3, 1), (1, 9, 7, 19), groups=19, padding="same")
_convolution("depth multiplier", (10, 3, 3, 1), groups=5, strides=2)
_convolution("grouped", (9, 2, 2, 2), (1, 5, 7, 6), groups=3)
_convolution("1-D", (7, 3, 5), (2, 11, 5))
_convolution("3-D", (7, 2, 2, 2, 3), (1, 3, 5, 4, 3))
case(
    "Convolution/bounded",
    REALS,
    lambda m: nn.clip(nn.conv(m.input(), m.weights(7, 3, 3, 5), quantization=m.wider()), 0, 1.5),
)
case(
    "TransposedConvolution/strided",
    REALS,
    lambda m: nn.conv_transpose(m.input(), m.weights(3, 3, 3, 5), m.bias(3), strides=2, quantization=m.wider()),
)
case("Dense/biased", REALS, lambda m: nn.dense(m.input(3, 37), m.weights(19, 37), m.bias(19), quantization=m.wider()))
case("Dense/unbiased", REALS, lambda m: nn.dense(m.input(), m.weights(3, 5), quantization=m.wider()))
case("MatMul/batched", NUMBERS, lambda m: nn.matmul(m.input(), m.input(9, 5, 11), quantization=m.wider(5)))
case("Pool/maximum", REALS, lambda m: nn.max_pool(m.input(), 3, strides=2, padding="same"))
case("Pool/average", REALS, lambda m: nn.average_pool(m.input(), 3, strides=2, padding="same"))
case("Pool/root mean square", FLOATS, lambda m: nn.l2_pool(m.input(), 2))
case("Resize/linear", REALS, lambda m: nn.resize(m.input(), (13, 5), half_pixel_centers=True))
case("Resize/nearest", REALS, lambda m: nn.resize(m.input(), (13, 5), "nearest"))
case("Softmax/last axis", REALS, lambda m: nn.softmax(m.input(3, 37)))
case("Softmax/inner axis", FLOATS, lambda m: nn.softmax(m.input(), 1, beta=0.5))
case("LogSoftmax/last axis", FLOATS, lambda m: nn.log_softmax(m.input(3, 37)))
case("Normalize/instance", FLOATS, lambda m: nn.instance_norm(m.input(), m.bias(5), m.bias(5)))
case("L2Normalize/channels", FLOATS, lambda m: nn.l2_normalize(m.input()))
case("LocalResponseNormalize/channels", FLOATS, lambda m: nn.local_response_norm(m.input(), 1))
case("Clamp/bounded", NUMBERS, lambda m: nn.clip(m.input(), 0, 1))
case("Cast/to int32", ALL[:-2], lambda m: m.input().astype("int32"))
case("Convert/quantize", REALS, lambda m: m.input().quantize("int8", Quantization(0.023, 5)))
case("Convert/dequantize", REALS[1:], lambda m: m.input().dequantize())
case("BitCast/to uint32", ("float32", "int32"), lambda m: _apply(BitCast(as_dtype("uint32")), m.input()))
case("Select/broadcast", ALL, lambda m: nn.where(m.input(7, 1, dtype="bool"), m.input(), m.input(5)))
case(
    "ScaledProduct/one in 255",
    ("float32", "int32"),
    lambda m: _apply(ScaledProduct(m.element, 1 / 255, IntegerRounding.TO_NEAREST_UP), m.input(), m.input(7, 5)),
)
case("Reshape/flatten", ALL, lambda m: m.input().reshape(2, -1))
case("Transpose/channels first", ALL, lambda m: m.input().transpose(0, 3, 1, 2))
case("Slice/strided", ALL, lambda m: m.input()[:, 1::2, ::-1, 1:4])
case("Broadcast/rows", ALL, lambda m: nn.broadcast_to(m.input(7, 1), IMAGE))
case("Concatenate/channels", ALL, lambda m: nn.concatenate([m.input(), m.input(2, 9, 7, 3)], -1))
case("Pad/constant", NUMBERS, lambda m: nn.pad(m.input(), ((0, 0), (1, 2), (2, 0), (0, 1))))
case("Pad/reflect", NUMBERS, lambda m: nn.pad(m.input(), ((0, 0), (1, 2), (2, 0), (0, 1)), "reflect"))
case("Gather/inner axis", ALL, lambda m: nn.take(m.input(), _indices(m, 2, 3), 2))
case("GatherND/rows", ALL, lambda m: nn.gather_nd(m.input(5, 7, 3), _indices(m, 4, 2)))
case(
    "GatherElements/last axis", ALL, lambda m: _apply(indexing.GatherElements(axis=1), m.input(3, 5), _indices(m, 3, 7))
)
case("ScatterND/update", NUMBERS, lambda m: nn.scatter_nd(m.input(5, 7), [[3], [0]], m.input(2, 7)))
case(
    "ScatterND/add",
    ("float32", "int32"),
    lambda m: nn.scatter_nd(m.input(5, 7), _indices(m, 9, 1), m.input(9, 7), "add"),
)
case("ArgExtreme/largest", NUMBERS, lambda m: m.input().argmax(-1, keepdims=True))
case("ArgExtreme/smallest", NUMBERS, lambda m: m.input().argmin(1, keepdims=True))
case("TopK/three", NUMBERS, lambda m: _apply(ordering.TopK(1, 3), m.input(3, 37)))
case("CumulativeSum/rows", ("float32", "int32"), lambda m: _apply(reduction.CumulativeSum(1), m.input()))
case("RNN/sequence", ("float32",), lambda m: _recurrent(m, recurrent.RNN(), 1))
case("GRU/sequence", ("float32",), lambda m: _recurrent(m, recurrent.GRU(), 3))
case("LSTM/sequence", ("float32",), lambda m: _recurrent(m, recurrent.LSTM(), 4))
case("DetectionPostProcess/fast", ("float32",), _detection)
case(
    "RegionAlign/two regions",
    ("float32",),
    lambda m: _apply(RegionAlign((2, 3)), m.input(), [[0.5, 1, 5, 7], [2, 0.3, 6, 4]], [1, 0]),
)
