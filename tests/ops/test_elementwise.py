"""Elementwise operators in the types and with the attributes that LiteRT cannot express."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest

import ulna
from ulna.graph import Element, Graph, Quantization, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.lowering.linear_sums import linear_sum
from ulna.ops.cast import Cast
from ulna.ops.elementwise import Arithmetic, Binary, Clamp, Convert, QuantizedMethod
from ulna.ops.logic import Compare, Relation, Select
from ulna.ops.tables import LookUp
from ulna.ops.unary import Function, Unary
from ulna.passes import optimize

INF, NAN = math.inf, math.nan
FLOAT32 = Element("float32")


def quantized(dtype, scale, zero_point=0):
    return Element(dtype, Quantization(scale, zero_point))


def every_code(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


@pytest.fixture(params=["reference", "cpu"])
def run(request):
    """Applies each operator to the same arrays, in one model."""

    def run(operators, *arrays, elements=None):
        elements = elements or [Element(array.dtype) for array in arrays]
        pairs = enumerate(zip(elements, arrays, strict=True))
        inputs = [placeholder(element.of_shape(array.shape), f"x{i}") for i, (element, array) in pairs]
        outputs = [each(*inputs) if callable(each) else apply(each, *inputs) for each in operators]
        graph = Graph(inputs, outputs, [f"y{i}" for i in range(len(outputs))])
        model = ulna.load(graph, backends=[request.param], threads=1)
        return list(model.run({value.name: array for value, array in zip(inputs, arrays, strict=True)}).values())

    return run


def sigmoid(x):
    return (np.exp(np.minimum(x, 0))) / (1 + np.exp(-np.abs(x)))


erf = np.vectorize(math.erf)
MAGNITUDES = np.concatenate([np.geomspace(1e-44, 3e38, 1500), np.linspace(0, 12, 1201), np.linspace(80, 110, 100)])
NUMBERS = np.concatenate([MAGNITUDES, -MAGNITUDES, [INF, -INF, NAN]]).astype(np.float32)
MATHEMATICAL = {
    Function.EXP: np.exp,
    Function.LOG: np.log,
    Function.ERF: erf,
    Function.SIN: np.sin,
    Function.COS: np.cos,
    Function.TAN: np.tan,
    Function.ASIN: np.arcsin,
    Function.ACOS: np.arccos,
    Function.ATAN: np.arctan,
    Function.SINH: np.sinh,
    Function.COSH: np.cosh,
    Function.TANH: np.tanh,
    Function.ASINH: np.arcsinh,
    Function.ACOSH: np.arccosh,
    Function.ATANH: np.arctanh,
    Function.SIGMOID: sigmoid,
    Function.SOFTPLUS: lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    Function.SQRT: np.sqrt,
    Function.RSQRT: lambda x: 1 / x**0.5,
    Function.RECIPROCAL: lambda x: 1 / x,
    Function.SIGN: np.sign,
    Function.IS_NAN: np.isnan,
    Function.IS_INFINITE: np.isinf,
}
ACTIVATIONS = {
    (Function.SOFTSIGN, ()): lambda x: x / (1 + abs(x)),
    (Function.MISH, ()): lambda x: x * math.tanh(math.log1p(math.exp(x))),
    (Function.GELU, ()): lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    (Function.HARD_SWISH, ()): lambda x: 0 if x < -3 else x if x > 3 else x * (x + 3) / 6,
    (Function.CLIP, (-1, 2.5)): lambda x: sorted([-1, x, 2.5])[1],
    (Function.LINEAR, (0.7, -2)): lambda x: 0.7 * x - 2,
    (Function.SCALED_TANH, (2, 0.3)): lambda x: 2 * math.tanh(0.3 * x),
    (Function.HARD_SIGMOID, (0.2, 0.5)): lambda x: sorted([0, 0.2 * x + 0.5, 1])[1],
    (Function.SWISH, (1.7,)): lambda x: x / (1 + math.exp(-1.7 * x)),
    (Function.LEAKY_RELU, (0.2,)): lambda x: x if x > 0 else 0.2 * x,
    (Function.THRESHOLDED_RELU, (1.01,)): lambda x: x if x > 1.01 else 0,
    (Function.ELU, (0.6,)): lambda x: x if x > 0 else 0.6 * (math.exp(x) - 1),
    (Function.CELU, (2,)): lambda x: x if x > 0 else 2 * (math.exp(x / 2) - 1),
    (Function.SELU, (1.67, 1.05)): lambda x: 1.05 * (x if x > 0 else 1.67 * (math.exp(x) - 1)),
    (Function.ABS, ()): abs,
    (Function.NEGATE, ()): operator.neg,
    (Function.SIN, ()): math.sin,
    (Function.EXP, ()): math.exp,
}


def test_functions_are_accurate_over_all_of_float32(run):
    outputs = run(map(Unary, MATHEMATICAL), NUMBERS)
    for (function, exact), got in zip(MATHEMATICAL.items(), outputs, strict=True):
        with np.errstate(all="ignore"):
            want = exact(NUMBERS.astype(np.float64)).astype(got.dtype)
        np.testing.assert_allclose(got, want, rtol=5e-7, atol=1.2e-38, err_msg=function.name)


def test_powers_angles_and_remainders_are_as_in_c(run):
    special = [0, 1, 2, 3, 0.5, 0.1, 7.3, 31, 100.25, 1e-40, 1e-10, 1.0001, 1e10, 3e38, INF]
    values = np.array([*special, *np.negative(special, dtype=float), NAN], np.float32)
    exact = {
        Arithmetic.POWER: np.power,
        Arithmetic.ATAN2: np.arctan2,
        Arithmetic.REMAINDER: np.fmod,
        Arithmetic.MODULO: np.mod,
        Arithmetic.MINIMUM: np.minimum,
        Arithmetic.MAXIMUM: np.maximum,
    }
    for (function, meaning), got in zip(exact.items(), run(map(Binary, exact), values[:, None], values), strict=True):
        with np.errstate(all="ignore"):
            want = meaning(values[:, None].astype(np.float64), values.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(got, want, rtol=3e-7, atol=1e-44, err_msg=function.name)


def test_constant_exponents(run):
    x, exponents = np.array([-INF, -2, 0, 0.3, 5, INF, NAN], np.float32), (0, 0.5, 1, 2, 3, 7, -2, 2.5)
    powers = [lambda x, e=e: apply(Binary(Arithmetic.POWER), x, constant(np.float32(e))) for e in exponents]
    for exponent, got in zip(exponents, run(powers, x), strict=True):
        with np.errstate(all="ignore"):
            want = np.power(x.astype(np.float64), np.full(x.shape, exponent))
        np.testing.assert_allclose(got, want, rtol=3e-7, err_msg=str(exponent))


@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, 1e-6), (np.float16, 1e-3), (ml_dtypes.bfloat16, 8e-3)])
def test_activations_of_floats(run, dtype, precision):
    x = np.linspace(-7, 7, 225).astype(dtype)
    for (key, exact), got in zip(ACTIVATIONS.items(), run([Unary(*key) for key in ACTIVATIONS], x), strict=True):
        assert got.dtype == dtype
        want = [exact(float(value)) for value in x]
        np.testing.assert_allclose(got.astype(np.float64), want, rtol=precision, atol=5e-7, err_msg=str(key))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (quantized("uint8", 0.047, 101), quantized("uint8", 0.021, 160)),
        (quantized("int8", 0.031, -17), quantized("int8", 0.055, 40)),
        (quantized("int8", 0.043), quantized("int16", 0.0003)),
        (quantized("int16", 0.0002), quantized("int16", 0.00013)),
        (FLOAT32, quantized("int8", 0.02, -3)),
    ],
    ids=str,
)
def test_unary_operators_change_scale_and_offset(run, given, wanted):
    stored = every_code(given.dtype)[:: given.dtype.itemsize**6] if given.quantization else np.arange(-99, 99) / 16
    stored, limits = stored.astype(given.dtype), np.iinfo(wanted.dtype)
    operators = [Unary(*key, wanted, QuantizedMethod.REAL) for key in ACTIVATIONS]
    for (key, exact), got in zip(ACTIVATIONS.items(), run(operators, stored, elements=[given]), strict=True):
        real = np.array([exact((float(code) - given.zero_point) * given.scale) for code in stored])
        unrounded = np.clip(real / wanted.scale + wanted.zero_point, limits.min, limits.max)
        assert got.dtype == wanted.dtype
        assert np.abs(got - unrounded).max() < 0.51, key


def test_real_methods_differ_in_their_ties(run):
    given, wanted = quantized("int8", 1, 2), quantized("int8", 2, 10)
    methods = (QuantizedMethod.REAL, QuantizedMethod.REAL_EVEN)
    unary = [lambda x, _, m=m: apply(Unary(Function.LINEAR, (1, 0), wanted, m), x) for m in methods]
    binary = [Binary(function, wanted, m) for function in (Arithmetic.ADD, Arithmetic.MULTIPLY) for m in methods]
    x, ones = np.int8([-5, -3, -1, 1, 3, 5]) + 2, np.full(6, 3, np.int8)
    assert [y.tolist() for y in run(unary + binary, x, ones, elements=[given, given])] == [
        [7, 8, 9, 11, 12, 13],
        [8, 8, 10, 10, 12, 12],
        [8, 9, 10, 11, 12, 13],
        [8, 9, 10, 11, 12, 13],
        [7, 8, 9, 11, 12, 13],
        [8, 8, 10, 10, 12, 12],
    ]


def test_a_product_of_offset_int16_codes_does_not_overflow(run):
    element, x = quantized("int16", 2**-16, -32768), np.int16([32767, 0])
    (squares,) = run([Binary(Arithmetic.MULTIPLY)], x, x, elements=[element, element])
    assert squares.tolist() == [32766, -16384]


def test_sizes_may_be_symbolic():
    x = placeholder(quantized("int8", 0.5).of_shape([symbol(), 3]), "x")
    y = apply(Binary(Arithmetic.ADD), apply(Unary(Function.ABS), x), x)
    model = ulna.load(Graph([x], [y], ["y"]), backends=["cpu"])
    for rows in (0, 1, 19):
        codes = np.arange(-20, 3 * rows - 20, dtype=np.int8).reshape(rows, 3)
        np.testing.assert_array_equal(model.run(codes)["y"], 2 * np.maximum(codes, 0))


def test_comparing_real_values_resolves_what_fixed_point_does_not(run):
    fine = quantized("int8", 1e-4)
    operators = [Compare(Relation.LESS), Compare(Relation.LESS, QuantizedMethod.REAL)]
    coarse, exact = run(operators, np.int8([1, 2]), np.int8([2, 1]), elements=[fine, fine])
    assert (coarse.tolist(), exact.tolist()) == ([False, False], [True, False])


def truncated_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
def test_plain_integers_wrap(run, dtype):
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    values = [v for v in (low, -100, -7, -2, -1, 1, 2, 3, 7, 31, 64, 100, high) if v and v >= low]
    exact = {
        Arithmetic.MULTIPLY: operator.mul,
        Arithmetic.DIVIDE: truncated_quotient,
        Arithmetic.FLOOR_DIVIDE: operator.floordiv,
        Arithmetic.MODULO: operator.mod,
        Arithmetic.REMAINDER: lambda a, b: a - truncated_quotient(a, b) * b,
        Arithmetic.POWER: lambda a, b: pow(a, b, 2**bits) if b > 0 else a ** (b % 2) * (abs(a) == 1),
        Arithmetic.AND: operator.and_,
        Arithmetic.OR: operator.or_,
        Arithmetic.SHIFT_LEFT: lambda a, b: a << min(max(b, 0), bits),
        Arithmetic.SHIFT_RIGHT: lambda a, b: a >> min(max(b, 0), bits),
    }
    x = np.array(values, dtype)
    for (function, meaning), got in zip(exact.items(), run(map(Binary, exact), x[:, None], x), strict=True):
        assert got.tolist() == [[(meaning(a, b) - low) % 2**bits + low for b in values] for a in values], function


@pytest.mark.parametrize(
    ("function", "element"),
    [
        (Arithmetic.DIVIDE, Element("int32")),
        (Arithmetic.MODULO, Element("int64")),
        (Arithmetic.DIVIDE, quantized("int8", 0.1, 4)),
    ],
)
def test_division_by_zero_is_reported(run, function, element):
    divisors = np.array([1, element.zero_point, 2], element.dtype)
    with pytest.raises(ulna.InputError, match="divided by zero"):
        run([Binary(function)], np.ones(3, element.dtype), divisors, elements=[element, element])


def test_a_quantized_quotient_below_half_a_step_is_zero(run):
    element = quantized("int8", 1, -100)
    x, y = np.int8([-100, -99, -101, 100]), np.int8([100, 100, 120, 0])
    (quotients,) = run([Binary(Arithmetic.DIVIDE, quantized("int8", 1))], x, y, elements=[element, element])
    assert quotients.tolist() == [0, 0, 0, 2]


CAST_TYPES = [
    *map(Element, ("float64", "float32", "float16", "bfloat16", "int8", "uint16", "int32", "int64", "uint64", "bool")),
    quantized("uint8", 0.3, 7),
    quantized("int8", 2.5, -9),
    quantized("int16", 0.01),
]


def cast_by_hand(value, dtype, *, limited):
    if dtype.kind not in "iu":
        return bool(value) if dtype.kind == "b" else float(dtype.type(value if dtype.kind == "f" else float(value)))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if isinstance(value, float):
        return min(max(int(value + math.copysign(0.5, value) * limited), low), high)
    return min(max(value, low), high) if limited else (value - low) % (high - low + 1) + low


@pytest.mark.parametrize("given", CAST_TYPES, ids=str)
def test_cast_converts_stored_values(run, given):
    numbers = np.array([0, 1, -1, 0.5, -2.5, 2.75, 127, 128, -129, 256, 40960, -40960])
    stored = (numbers.astype(int) if given.dtype.kind in "iub" else numbers).astype(given.dtype)
    values = stored.tolist() if given.dtype.kind in "iub" else stored.astype(float).tolist()
    casts = [Cast(wanted) for wanted in CAST_TYPES]
    casts += [Cast(wanted, rounds=True, saturates=True) for wanted in CAST_TYPES if wanted.dtype.kind in "iu"]
    for cast, got in zip(casts, run(casts, stored, elements=[given]), strict=True):
        with np.errstate(over="ignore"):
            want = [cast_by_hand(value, cast.result.dtype, limited=cast.saturates) for value in values]
        assert got.dtype == cast.result.dtype
        assert (got if got.dtype.kind in "iub" else got.astype(float)).tolist() == want, cast


def test_a_chain_of_8_bit_operators_is_one_table(run):
    element = quantized("int8", 0.5, 3)

    def chain(x):
        real = apply(Convert(FLOAT32), x)
        halved = apply(Binary(Arithmetic.MULTIPLY), apply(Unary(Function.ABS), real), constant(np.float32([[0.5]])))
        return apply(Clamp((0, 20)), apply(Binary(Arithmetic.ADD), apply(Convert(element), halved), x))

    x = placeholder(element.of_shape((2, 128)), "x")
    assert [node.operator for node in optimize(Graph([x], [chain(x)])).nodes] == [LookUp()]
    codes = every_code("int8").reshape(2, 128)
    steps = codes.astype(int) - 3
    (got,) = run([chain], codes, elements=[element])
    np.testing.assert_array_equal(got, np.clip((abs(steps) + 1) // 2 + steps, 0, 40) + 3)


def test_a_chain_that_may_divide_by_zero_is_no_table():
    x = placeholder(Element("int8").of_shape([4]), "x")
    quotient = apply(Binary(Arithmetic.DIVIDE), constant(np.int8(9)), apply(Unary(Function.ABS), x))
    assert len(optimize(Graph([x], [quotient])).nodes) == 2


def test_ordinary_8_bit_sums_take_two_products():
    scales = np.random.default_rng(0).uniform(0.02, 0.1, (10, 3))
    elements = [[quantized("int8", scale, -40) for scale in row] for row in scales]
    assert all(linear_sum(Binary(Arithmetic.ADD, result), left, right) for left, right, result in elements)


@pytest.mark.parametrize(
    ("rejecting", "dtypes", "problem"),
    [
        (Unary(Function.ELU), ["float32"], "takes 1 parameter"),
        (Unary(Function.NOT), ["float32"], "not defined for float32"),
        (Unary(Function.EXP), ["bool"], "not defined for bool"),
        (Unary(Function.ABS, result=FLOAT32), ["int32"], "cannot turn int32 into float32"),
        (Binary(Arithmetic.ADD), ["float32", "int32"], "cannot combine"),
        (Binary(Arithmetic.SHIFT_LEFT), ["bool", "bool"], "not defined for bool"),
        (Compare(Relation.LESS), ["float32", "float16"], "cannot compare"),
        (Select(), ["int8", "int8", "int8"], "must be bool"),
        (LookUp(), ["int8", "int8"], "256 entries"),
    ],
)
def test_wrong_types_are_rejected(rejecting, dtypes, problem):
    with pytest.raises(ulna.Error, match=problem):
        apply(rejecting, *(placeholder(Element(dtype).of_shape([3])) for dtype in dtypes))
