"""ONNX Runtime's QLinear operators, other than its products. Each means: dequantize, compute, quantize."""

from __future__ import annotations

from collections.abc import Callable

from ulna.formats import terms
from ulna.formats.onnx.rows.call import Call, row
from ulna.formats.onnx.rows.normalization import softmax_layout
from ulna.formats.onnx.rows.pooling import over_space, pool_over
from ulna.formats.onnx.rows.quantization import Scaling, plain
from ulna.graph import Element, Value, require
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Binary, QuantizedMethod
from ulna.ops.layouts import concatenate, reshape
from ulna.ops.pooling import Pooling
from ulna.ops.reduction import Reduction
from ulna.ops.softmax import Softmax
from ulna.ops.unary import Function, Unary


def _scaling(call: Call, position: int) -> Scaling:
    require(call[position].type.size == 1, f"input {position} must be one scale")
    return Scaling.at(call, position)


def _real(call: Call, position: int) -> Value:
    return _scaling(call, position + 1).dequantize(call[position])


def _elementwise(call: Call, count: int, operator: Callable[[Element | None], Unary | Binary]) -> Value:
    """One operator on the codes, if the scales are constant. `operator` takes its result's type."""
    positions, of_result, dtype = range(0, 3 * count, 3), _scaling(call, 3 * count), call[0].dtype
    typed = [_scaling(call, position + 1).typed(call[position]) for position in positions]
    if all(typed) and (quantization := of_result.quantization(0)):
        return plain(apply(operator(Element(dtype, quantization)), *typed))
    return of_result.quantize(apply(operator(None), *(_real(call, position) for position in positions)), dtype)


@row("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def arithmetic(call: Call) -> Value:
    function = Arithmetic.ADD if call.name == "QLinearAdd" else Arithmetic.MULTIPLY
    return _elementwise(call, 2, lambda result: Binary(function, result, QuantizedMethod.REAL_EVEN))


@row("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
def activation(call: Call) -> Value:
    leaky = call.name == "QLinearLeakyRelu"
    function, parameters = (Function.LEAKY_RELU, (call.attribute("alpha", 0.01),)) if leaky else (Function.SIGMOID, ())
    return _elementwise(call, 1, lambda result: Unary(function, parameters, result, QuantizedMethod.REAL_EVEN))


@row("com.microsoft.QLinearSoftmax")
def softmax(call: Call) -> Value:
    x, axis = softmax_layout(_real(call, 0), call.attribute("axis", -1), call.attribute("opset"))
    return reshape(_scaling(call, 3).quantize(apply(Softmax(axis), x), call[0].dtype), call[0].shape)


@row("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def average_pool(call: Call) -> Value:
    last = call.flag("channels_last")
    x = _scaling(call, 1).dequantize(call[0] if last else terms.channels_last(call[0]))
    mean = over_space(Reduction.MEAN, x) if "Global" in call.name else apply(pool_over(call, Pooling.AVERAGE, x), x)
    result = _scaling(call, 3).quantize(mean, call[0].dtype)
    return result if last else terms.channels_first(result)


@row("com.microsoft.QLinearConcat")
def concatenation(call: Call) -> Value:
    parts = [_real(call, position) for position in range(2, len(call.inputs), 3)]
    return _scaling(call, 0).quantize(concatenate(parts, call.attribute("axis")), call[2].dtype)


@row("com.microsoft.QLinearWhere")
def where(call: Call) -> Value:
    return _scaling(call, 7).quantize(terms.select(call[0], _real(call, 1), _real(call, 4)), call[1].dtype)
