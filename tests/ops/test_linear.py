"""Sums of products that LiteRT cannot express, against their definitions written out in NumPy."""

import itertools
import struct
from dataclasses import replace

import numpy as np
import pytest

import ulna
from support.cases import random_array, seeded
from support.cases.linear import SAME, VALID, activation, transposed
from support.tflite_files import Layer, Tensor, litert, write
from ulna.errors import ModelError
from ulna.graph import Element, Graph, Quantization, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply, apply_many
from ulna.ops.dynamic_range import DynamicQuantize, DynamicRange
from ulna.ops.elementwise import Clamp
from ulna.ops.linear import Convolution, Dense, MatMul, TransposedConvolution, matmul, transpose_matrices
from ulna.ops.movement import Transpose
from ulna.ops.rounding import Rounding
from ulna.ops.windows import Window
from ulna.records import as_dtype

INT32 = Element("int32")


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    return request.param


@pytest.fixture
def sample(request):
    random = seeded(request.node.name)
    return lambda dtype, *shape: np.asarray(random_array(random, dtype, shape))


def fed(name, dtype, shape, quantization=None):
    return placeholder(Element(dtype, quantization).of_shape(shape), name)


def compiled(backend, inputs, *outputs):
    """A function from one array for each input to the output, or to a list if there are several."""
    names = [f"y{index}" for index in range(len(outputs))]
    model = ulna.load(Graph(inputs, outputs, names), backends=[backend], threads=1)

    def run(*arrays):
        results = list(model.run({value.name: array for value, array in zip(inputs, arrays, strict=True)}).values())
        return results if len(results) > 1 else results[0]

    return run


def computed(backend, operator, arrays, late=(0,), quantizations=(None,) * 5):
    """The operator's output, with the operands at the positions `late` given at run time and the rest constant."""
    values = [
        None if array is None else fed(f"x{i}", array.dtype, array.shape, q) if i in late else constant(array, q)
        for i, (array, q) in enumerate(zip(arrays, quantizations, strict=False))
    ]
    return compiled(backend, [values[i] for i in late], apply(operator, *values))(*(arrays[i] for i in late))


def convolved(x, weights, layer, space):
    """Product by product, in float64."""
    window, y = layer.window, np.zeros((len(x), *space, len(weights)))
    is_transposed, depth = isinstance(layer, TransposedConvolution), weights.shape[-1]
    near, far = (x.shape[1:-1], space) if is_transposed else (space, x.shape[1:-1])
    for position, tap in itertools.product(np.ndindex(*near), np.ndindex(*window.size)):
        other = np.multiply(position, window.strides) + np.multiply(tap, window.dilations)
        other -= [before for before, _ in window.padding]
        if (other >= 0).all() and (other < far).all():
            source, target = (position, other) if is_transposed else (other, position)
            for channel, kernel in enumerate(weights):
                first = channel // (len(weights) // layer.groups) * depth
                y[:, *target, channel] += x[:, *source, first : first + depth] @ kernel[tap].astype(np.float64)
    return y


LINE = Window((4,), (2,), (3,), ((2, 5),))
PLANE = Window((3, 2), (2, 4), (1, 2), ((1, 2), (0, 1)))
VOLUME = Window((2, 1, 3), (1, 2, 2), (2, 1, 1), ((1, 0), (0, 0), (1, 1)))
CROPPED = Window((5, 4), (3, 3), (1, 1), ((7, 1), (1, 0)))
GEOMETRIES = {
    "line": (Convolution(LINE), (2, 17, 6), 9, (8,)),
    "line_depthwise": (Convolution(LINE, 6), (1, 17, 6), 12, (8,)),
    "volume_grouped": (Convolution(VOLUME, 2), (1, 4, 3, 5, 6), 4, (3, 2, 3)),
    "line_transposed": (TransposedConvolution(LINE, output_padding=(1,)), (2, 5, 3), 7, (12,)),
    "transposed_grouped": (TransposedConvolution(PLANE, 2, (3, 0)), (1, 4, 3, 6), 4, (9, 10)),
    "transposed_depthwise": (TransposedConvolution(PLANE, 5), (2, 2, 1, 5), 5, (2, 2)),
    "volume_transposed": (TransposedConvolution(VOLUME), (1, 2, 2, 3, 2), 3, (3, 3, 5)),
    "volume": (Convolution(VOLUME), (2, 4, 3, 5, 3), 4, (3, 2, 3)),
    "volume_doubled": (TransposedConvolution(Window.valid((2, 3, 2), (2, 2, 1))), (2, 2, 2, 3, 2), 17, (4, 5, 4)),
    "transposed_to_one_channel": (TransposedConvolution(CROPPED, 1, (0, 2)), (2, 5, 4, 6), 1, (9, 14)),
    "mostly_padding": (Convolution(Window((3, 3), (1, 1), (3, 6), ((3, 2), (6, 6)))), (2, 5, 6, 64), 3, (4, 6)),
}


@pytest.mark.parametrize("late", [(0,), (0, 1, 2)], ids=["constant", "fed"])
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_convolution_geometry(backend, sample, geometry, late):
    layer, shape, channels, space = GEOMETRIES[geometry]
    x, bias = sample("float32", *shape), sample("float32", channels)
    weights = sample("float32", channels, *layer.window.size, shape[-1] // layer.groups)
    got = computed(backend, layer, [x, weights, bias], late)
    np.testing.assert_allclose(got, convolved(x, weights, layer, space) + bias, atol=2e-5, strict=False)


@pytest.mark.parametrize("geometry", ["volume", "transposed_to_one_channel", "mostly_padding"])
def test_restated_convolutions_keep_each_channel_s_scale_and_the_zero_point(sample, geometry):
    layer, shape, _, _ = GEOMETRIES[geometry]
    arrays = [sample("int8", *shape), sample("int8", 3, *layer.window.size, shape[-1]), sample("int32", 3)]
    quantizations = [Quantization(0.1, -7), Quantization((0.01, 0.02, 0.005), (0, 0, 0), 0), None]
    layer = replace(layer, result=Element("int8", Quantization(2.0, 5)))
    got, expected = (computed(backend, layer, arrays, (0,), quantizations) for backend in ("cpu", "reference"))
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("late", [(0,), (0, 1)], ids=["constant", "fed"])
@pytest.mark.parametrize("kind", [Convolution, TransposedConvolution])
def test_convolution_over_any_size(backend, sample, kind, late):
    layer, weights = kind(Window((3, 4), (2, 2), (1, 1), ((1, 1), (1, 1)))), sample("float32", 5, 3, 4, 3)
    inputs = [fed("x", "float32", (symbol(), symbol(), symbol(), 3)), fed("w", "float32", weights.shape)]
    run = compiled(backend, inputs[: len(late)], apply(layer, inputs[0], inputs[1] if 1 in late else constant(weights)))
    for batch, height, width in [(1, 1, 2), (2, 5, 8), (1, 6, 3)]:
        x = sample("float32", batch, height, width, 3)
        space = ((height + 1) // 2, width // 2) if kind is Convolution else (2 * height - 1, 2 * width)
        np.testing.assert_allclose(run(*(x, weights)[: len(late)]), convolved(x, weights, layer, space), atol=2e-5)


@pytest.mark.parametrize("late", [(0,), (0, 1), (0, 2), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32", "int64"])
def test_dense_in_other_types(backend, sample, dtype, late):
    # Small whole numbers, whose sums every type holds exactly.
    x, weights, bias = (sample("int8", *shape) // 32 for shape in [(2, 3, 11), (19, 11), (19,)])
    got = computed(backend, Dense(), [array.astype(as_dtype(dtype)) for array in (x, weights, bias)], late)
    assert got.dtype == as_dtype(dtype)
    np.testing.assert_array_equal(got.astype(np.int64), x.astype(np.int64) @ weights.T + bias)


def test_wide_integers_are_exact_and_wrap(backend):
    left, right = np.array([[2**53 + 1, 2**62]]), np.array([[3, 1], [0, 4]])
    assert computed(backend, MatMul(), [left, right], (0, 1)).tolist() == [[3 * 2**53 + 3, 2**53 + 1]]


@pytest.mark.parametrize("late", [(0,), (0, 1)], ids=["constant", "fed"])
def test_sixteen_bit_sums_beyond_int32(backend, late):
    x, weights = np.array([[-32768] * 1500, [32767] * 1500], np.int16), np.full((3, 1500), -127, np.int8)
    bias = np.array([0, 2**33, -(2**33)])
    layer = Dense(result=Element("int16", Quantization(2**20)), rounding=Rounding.FLOAT64)
    got = computed(backend, layer, [x, weights, bias], late, (Quantization(1), Quantization(1), None))
    np.testing.assert_array_equal(got, np.round((x.astype(np.int64) @ weights.T + bias) / 2**20))


@pytest.mark.parametrize("late", [(0,), (0, 1)], ids=["constant", "fed"])
def test_float_input_meets_the_real_values_of_quantized_weights(backend, sample, late):
    x, weights, scales = sample("float32", 3, 9), sample("uint8", 2, 9), np.array([[0.01], [0.02]])
    got = computed(backend, Dense(), [x, weights], late, (None, Quantization(scales, [100, 140], 0)))
    np.testing.assert_allclose(got, x @ ((weights - [[100], [140]]) * scales).T, atol=2e-5)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 3, 7), (7,)),
        ((4, 1, 13, 5), (3, 5, 41)),
        ((3, 0), (0, 2)),
        ((0, 3), (3, 2)),
    ],
)
@pytest.mark.parametrize("constant_side", [None, 0, 1])
def test_matmul_follows_numpy(backend, sample, left, right, constant_side):
    arrays = [sample("float32", *left), sample("float32", *right)]
    values = [constant(a) if i == constant_side else fed(f"x{i}", a.dtype, a.shape) for i, a in enumerate(arrays)]
    late = [i for i in (0, 1) if i != constant_side]
    got = compiled(backend, [values[i] for i in late], matmul(*values))(*(arrays[i] for i in late))
    np.testing.assert_allclose(got, np.asarray(arrays[0] @ arrays[1]), atol=2e-5, strict=True)


def test_attention_products_over_any_size(backend, sample):
    batch, rows, columns, depth = (symbol() for _ in range(4))
    shapes = [(batch, rows, 3, depth), (batch, columns, 3, depth), (batch, columns, 3, 20)]
    inputs = [fed(name, "float32", shape) for name, shape in zip("qkv", shapes, strict=True)]
    query, key, value = (apply(Transpose((0, 2, 1, 3)), x) for x in inputs)
    scores = apply(Clamp((0, 6)), matmul(query, transpose_matrices(key)))
    run = compiled(backend, inputs, matmul(scores, value))
    for b, m, n, d in [
        (1, 1, 1, 1),
        (2, 7, 3, 5),
        (1, 12, 15, 8),
        (2, 5, 16, 2),
        (1, 20, 37, 9),
        (1, 3, 0, 2),
        (1, 3, 5, 0),
    ]:
        q, k, v = sample("float32", b, m, 3, d), sample("float32", b, n, 3, d), sample("float32", b, n, 3, 20)
        want = np.einsum("bhmn,bnhc->bhmc", np.einsum("bmhd,bnhd->bhmn", q, k).clip(0, 6), v)
        np.testing.assert_allclose(run(q, k, v), want, atol=1e-4, strict=True)


def test_matrix_product_feeds_a_padded_convolution(backend, sample):
    left, right, weights = (sample("float32", *shape) for shape in [(2, 5, 7, 3), (5, 3, 9), (4, 3, 3, 9)])
    inputs = [fed("left", "float32", left.shape), fed("right", "float32", right.shape)]
    layer = Convolution(Window.valid((3, 3)).padded_to_same((5, 7)))
    got = compiled(backend, inputs, apply(layer, matmul(*inputs), constant(weights)))(left, right)
    np.testing.assert_allclose(got, convolved(left @ right, weights, layer, (5, 7)), atol=1e-4)


@pytest.mark.parametrize("late", [(0, 3), (0, 1, 3, 4)], ids=["constant_weights", "fed_weights"])
@pytest.mark.parametrize("per_row", [False, True])
def test_integer_matmul_with_zero_points_at_run_time(backend, sample, per_row, late):
    left, right = sample("uint8", 2, 5, 300), sample("int8", 300, 21)
    left_zero, right_zero = sample("uint8", *(5, 1) * per_row), sample("int8", 21)
    arrays, quantizations = [left, right, None, left_zero, right_zero], [None] * 5
    if 4 not in late:
        arrays[4], quantizations[1] = None, Quantization(np.ones(21), right_zero, 1)
    got = computed(backend, MatMul(result=INT32), arrays, late, quantizations)
    want = (left.astype(np.int32) - left_zero) @ (right.astype(np.int32) - right_zero)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("padding", "space"), [(0, (3, 4)), (1, (5, 6))])
def test_integer_convolution_pads_with_its_run_time_zero_point(backend, sample, padding, space):
    layer = Convolution(Window((3, 3), (1, 1), (1, 1), ((padding, padding),) * 2), result=INT32)
    x, weights, zero_point = sample("uint8", 2, 5, 6, 3), sample("uint8", 4, 3, 3, 3), sample("uint8")
    got = computed(backend, layer, [x, weights, None, zero_point], (0, 3))
    np.testing.assert_array_equal(got, convolved(x.astype(int) - zero_point, weights, layer, space))


def test_float32_rounding_takes_its_ratio_in_float32():
    scales = np.float32(seeded("scales").uniform(0.001, 0.1, 50))
    layer = Dense(result=Element("int8", Quantization(0.07)), rounding=Rounding.FLOAT32_EVEN)
    ratios = layer.ratios(Element("int8", Quantization(0.3)), Element("int8", Quantization(scales, 0, 0)))
    np.testing.assert_array_equal(ratios, np.float32(0.3) * scales / np.float32(0.07))


def test_dynamic_quantize(backend):
    x = fed("x", "float32", (symbol(),))
    run = compiled(backend, [x], *apply_many(DynamicQuantize(), x))
    for values, *want in [
        ([-5, 505, 1, 3, -1], [0, 254, 2, 4, 2], 2, 2),
        ([51, 127.5], [102, 255], 0.5, 0),
        ([-255, -3], [0, 252], 1, 255),
        ([0, 0], [0, 0], 1, 0),
    ]:
        assert [array.tolist() for array in run(np.array(values, np.float32))] == want


@pytest.mark.parametrize(
    ("padding", "size", "space", "declared"),
    [(SAME, (2, 2), (8, 15), True), (SAME, (4, 3), (8, 14), False), (VALID, (3, 4), (9, 16), False)],
)
def test_mediapipe_transposed_convolution_is_the_builtin_one(backend, sample, padding, size, space, declared):
    builtin = transposed("mediapipe", activation("float32", (1, 4, 5, 6)), (1, *space, 3), size, (2, 3), padding)
    _, weights, x, bias = builtin.inputs
    x.name, builtin.outputs[0].name = "x", "y"
    y = Tensor("float32", (1, *space, 3) if declared else (), name="y")
    custom = Layer("Convolution2DTransposeBias", [x, weights, bias], [y], None, struct.pack("<3i", padding + 1, 3, 2))
    inputs = {"x": sample("float32", *x.shape)}
    got = ulna.load(write(custom), backends=[backend]).run(inputs)["y"]
    np.testing.assert_allclose(got, litert(write(builtin))(inputs)["y"], atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("operator", "operands", "problem"),
    [
        (MatMul(), [("float32", (2, 3)), ("float32", (4, 2))], "cannot multiply the matrices"),
        (MatMul(), [("float32", (2, 2, 3)), ("float32", (3, 3, 2))], "do not broadcast"),
        (MatMul(), [("int32", (2, 3)), ("int64", (3, 2))], "cannot multiply int32 by int64"),
        (Dense(), [("float32", (2, 3)), ("float32", (4, 3)), ("float32", (3,))], "does not fit 4 channels"),
        (Dense(), [("int8", (2, 3)), ("int8", (4, 3))], "no quantization"),
        (Dense(dynamic_range=DynamicRange.SYMMETRIC), [("float32", (3,)), ("float32", (4, 3))], "8-bit weights"),
        (Dense(result=INT32), [("int8", (2, 3)), ("int8", (4, 3)), None, ("int8", (3,))], "zero point of int8"),
        (Dense(result=INT32), [("int8", (2, 3)), ("int8", (4, 3)), None, ("uint8", ())], "zero point of uint8"),
        (TransposedConvolution(LINE, 2), [("float32", (1, 5, 4)), ("float32", (3, 4, 2))], r"in 2 group\(s\)"),
        (TransposedConvolution(LINE, 1, (-1,)), [("float32", (1, 5, 2)), ("float32", (3, 4, 2))], "output padding"),
    ],
)
def test_operands_that_do_not_fit_are_refused(operator, operands, problem):
    with pytest.raises(ModelError, match=problem):
        apply(operator, *(operand and fed("x", *operand) for operand in operands))
