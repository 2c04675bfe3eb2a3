"""Pixel-wise multiplication, sums and GEMMs against their definitions, in Python's own numbers."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import ulna
from ulna import Quantization, compute
from ulna import builder as nn
from ulna.compute import QuantizeDown, QuantizeDownFixedPoint, QuantizeDownFloat, TensorInfo
from ulna.graph import Element, placeholder
from ulna.graph.rewrite import apply
from ulna.lowering.expression import walk
from ulna.lowering.lower import lower_alone
from ulna.ops.scaled_product import IntegerRounding, ScaledProduct

HALF = Fraction(1, 2)
ROUNDINGS = {"to_zero": math.trunc, "to_nearest_up": lambda v: math.floor(v + HALF), "to_nearest_even": round}
POLICIES = list(itertools.product(["saturate", "wrap"], ROUNDINGS))
random = np.random.default_rng(0)


def sample(dtype, shape=(400,)):
    """Every magnitude, and both ends of the range."""
    if np.dtype(dtype).kind == "f":
        return (random.normal(size=shape) * 2.0 ** random.integers(-6, 7, shape)).astype(dtype)
    limits = np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, shape, endpoint=True) >> random.integers(0, limits.bits, shape)
    values.flat[:2], values.flat[random.integers(2, values.size)] = (limits.min, limits.max), limits.max
    return values.astype(dtype)


def fitted(number, dtype, policy="saturate"):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return min(max(number, low), high) if policy == "saturate" else (number - low) % (high - low + 1) + low


def defined_product(a, b, scale, dtype, policy, rounding):
    exact = isinstance(a, int) and isinstance(b, int) and math.frexp(scale)[0] == 0.5
    value = a * b * Fraction(scale) if exact else Fraction(float(a) * float(b) * scale)
    return fitted(ROUNDINGS[rounding](value), dtype, policy)


def check_products(a, b, dtype, choices, backend):
    """All the choices of (scale, policy, rounding) are one function, since each compilation takes a while."""

    def products(x, y):
        build = compute.multiply._build
        return [build(x, y, dtype=dtype, scale=s, policy=p, rounding=r) for s, p, r in choices]

    for choice, got in zip(choices, compute.Function(products)(a, b, **backend), strict=True):
        scale, policy, rounding = choice
        pairs = zip(a.tolist(), b.tolist(), strict=True)
        assert got.tolist() == [defined_product(x, y, scale, dtype, policy, rounding) for x, y in pairs], choice


SCALES = [0, 1, 2, 1 / 255, float(np.float32(1 / 255)), 1 / 32768, 0.1, 0.7, 1 / 6, math.pi, 1e-9, 1e-30, 3e12, 2.0**70]
MIXES = [
    ("uint8", "uint8", "uint8"),
    ("uint8", "uint8", "int16"),
    ("uint8", "int16", "int16"),
    ("int16", "int16", "int16"),
    ("int16", "uint8", "int32"),
    ("int32", "int32", "int32"),
    ("float32", "int32", "int32"),
    ("float16", "float32", "int16"),
]


@pytest.mark.parametrize("mix", MIXES, ids="-".join)
def test_integer_products(mix, backend, request):
    choices = [(scale, *policies) for scale in SCALES for policies in POLICIES]
    share = 1 if request.config.getoption("--whole-table") else 11
    share = {"reference": 1, "cpu": share, "opencl": 11}[backend["backends"][0]]
    a, b = (sample(dtype, (150,)) for dtype in mix[:2])
    check_products(a, b, mix[2], choices[MIXES.index(mix) % share :: share], backend)


def test_both_kinds_of_scale_on_a_device_without_float64():
    pytest.importorskip("pyopencl")
    choices = [(1 / 255, "saturate", "to_nearest_up"), (0.7, "wrap", "to_nearest_even")]
    check_products(sample("int16"), sample("int16"), "int16", choices, {"backends": ["opencl"]})


def test_a_float64_product_that_lands_on_a_tie_is_one(backend):
    """5 * 0.3 is just under 1.5 and 10 * 0.7 just under 7, but not once float64 has rounded them."""
    a, b = np.arange(-200, 200, dtype=np.int32), np.full(400, 5, np.int32)
    check_products(a, b, "int32", [(0.3, "wrap", "to_nearest_up"), (0.7, "wrap", "to_zero")], backend)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_every_pair_of_bytes_at_one_in_255(rounding, backend):
    a, b = np.arange(256, dtype=np.uint8)[:, None], np.arange(256, dtype=np.uint8)
    expected = np.floor(a.astype(float) * b * (1 / 255) + 0.5 * (rounding != "to_zero"))
    np.testing.assert_array_equal(compute.multiply(a, b, scale=1 / 255, rounding=rounding, **backend), expected)


def test_bytes_at_one_in_255_stay_in_16_bit_lanes():
    x = placeholder(Element("uint8").of_shape([64]))
    (task,) = lower_alone(apply(ScaledProduct(x.element, 1 / 255, IntegerRounding.TO_NEAREST_UP), x, x).producer)
    assert max(node.dtype.itemsize for node in walk(task.primitive.expression)) == 2


def test_floats_that_are_no_numbers_become_integers(backend):
    a, b = np.float32([np.nan, np.inf, -np.inf, np.inf, 2.0**-149]), np.float32([1, 1e-40, 2, 0, 2.0**127])
    got = compute.multiply(a, b, scale=2.0**23, dtype="int16", **backend)
    assert got.tolist() == [0, 32767, -32768, 0, 2]


@pytest.mark.parametrize(("dtype", "policy"), [("float16", "wrap"), ("float32", "saturate")])
def test_float_products_broadcast(dtype, policy, backend):
    a, b = sample(dtype, (2, 13, 27)), sample(dtype, (13, 1))
    got = compute.multiply(a, b, scale=1 / 255, policy=policy, rounding="to_nearest_up", **backend)
    assert got.dtype == dtype
    np.testing.assert_allclose(got, a.astype(float) * b / 255, 2 * np.finfo(dtype).eps, np.finfo(dtype).tiny)


def test_a_float_product_overflows_only_if_its_result_does(backend):
    a, b = np.float32([1e25, 1e30, 1e-5]), np.float32([1e25, 1e-30, 1e30])
    np.testing.assert_allclose(compute.multiply(a, b, scale=1e-20, **backend), [1e30, 1e-20, 1e5], 1e-6)


def test_a_mixed_product_with_an_activation():
    got = compute.multiply(np.uint8([3, 200, 9]), np.float32([0.5, 1, -1]), activation=("bounded_relu", 6))
    assert (got.dtype, got.tolist()) == (np.float32, [1.5, 6, 0])


@pytest.mark.parametrize(
    ("dtype", "scales", "zero_points", "scale"),
    [
        ("uint8", (5 / 255, 2 / 255, 1 / 255), (20, 10, 5), 1),
        ("uint8", (5 / 255, 2 / 255, 1 / 255), (20, 10, 5), 2),
        ("int8", (0.5, 0.25, 1), (-3, 9, 7), 1),
        ("int16", (1 / 32768, 2 / 32768, 5 / 32768), (0, 0, 0), 1),
        ("int16", (1 / 32768, 2 / 32768, 5 / 32768), (0, 0, 0), 2),
    ],
)
def test_quantized_products_go_to_even_and_saturate(dtype, scales, zero_points, scale, backend):
    first, second, output = (TensorInfo([400], dtype, q) for q in map(Quantization, scales, zero_points))
    multiply = compute.multiply.configure(first, second, output=output, scale=scale, policy="wrap", **backend)
    a, b = sample(dtype), sample(dtype)
    real = [
        info.quantization.scale * (x - float(info.quantization.zero_point)) for x, info in [(a, first), (b, second)]
    ]
    steps = np.rint(real[0] * real[1] * scale / output.quantization.scale)
    assert multiply(a, b).tolist() == [fitted(step + zero_points[2], dtype) for step in steps]


def test_symmetric_codes_multiply_into_32_bits():
    info = TensorInfo([2], "int16", Quantization(1 / 32768))
    assert compute.multiply.configure(info, info, dtype="int32")([-32768, 3], [-32768, -5]).tolist() == [2**30, -15]


@pytest.mark.parametrize(
    ("types", "shapes", "scale", "reason"),
    [
        (("uint8", "uint8", "int16"), [(2, 13, 32)] * 3, 2, None),
        (("uint8", "uint8", "uint8"), [(2, 13, 32)] * 3, 2, None),
        (("uint8", "uint8", "uint8"), [(2, 13, 27)] * 3, 2, None),
        (("uint8", "uint8", "uint8"), [(2, 13, 32)] * 3, -1, "scale"),
        (("uint8", "int16", "uint8"), [(2, 13, 32)] * 3, 1, "a U8 output needs two U8 inputs"),
        (("float32",) * 3, [(2, 13, 32), (2, 11, 48), (2, 11, 48)], 1, "broadcast"),
        (("int32", "int16", "int16"), [(3,)] * 3, 1, "an S32 input needs an S32 output"),
        (("float32",) * 3, [(3,), (3,), (2, 3)], 1, "the result is float32[3], but the output is float32[2, 3]"),
        (("float32",) * 3, [(3,)] * 3, math.nan, "scale"),
        (("int8",) * 3, [(3,)] * 3, 1, "int8 is none of"),
    ],
)
def test_validating_a_multiplication(types, shapes, scale, reason, backend):
    a, b, output = map(TensorInfo, shapes, types)
    arguments = {"output": output, "scale": scale, "policy": "wrap", "rounding": "to_zero", **backend}
    status = compute.multiply.validate(a, b, **arguments)
    assert bool(status) == (reason is None)
    if reason:
        assert reason in status.reason
        with pytest.raises(ulna.Error) as raised:
            compute.multiply.configure(a, b, **arguments)
        assert str(raised.value) == status.reason


@pytest.mark.parametrize("mix", [*MIXES[:4], MIXES[5]], ids="-".join)
def test_integer_sums_and_differences(mix, backend):
    choices = list(itertools.product([(compute.add, 1), (compute.subtract, -1)], ["saturate", "wrap"]))
    a, b = sample(mix[0], (40, 1)), sample(mix[1], (37,))

    def sums(x, y):
        return nn.stack([function._build(x, y, policy=policy, dtype=mix[2]) for (function, _), policy in choices])

    assert compute.Function(sums)(a, b, **backend).tolist() == [
        [[fitted(x + sign * y, mix[2], policy) for y in b.tolist()] for (x,) in a.tolist()]
        for (_, sign), policy in choices
    ]


def test_a_quantized_difference_rounds_and_saturates(backend):
    a, b = TensorInfo([4], "uint8", Quantization(0.5, 10)), TensorInfo([4], "uint8", Quantization(0.25))
    subtract = compute.subtract.configure(a, b, quantization=Quantization(1, 5), policy="wrap", **backend)
    assert subtract([20, 20, 0, 255], [1, 3, 255, 1]).tolist() == [10, 9, 0, 127]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3), ("bfloat16", 2e-2)])
def test_gemm(dtype, tolerance, backend):
    a, b, c = (random.normal(size=shape).astype(Element(dtype).dtype) for shape in [(2, 7, 5), (9, 7), (9,)])
    got = compute.gemm(a, b, c, alpha=0.5, beta=-2, transpose_a=True, transpose_b=True, activation="relu", **backend)
    expected = np.maximum(0.5 * a.astype(float).mT @ b.astype(float).T - 2 * c.astype(float), 0)
    assert got.dtype == a.dtype
    np.testing.assert_allclose(got.astype(float), expected, tolerance, tolerance)


def test_gemm_with_no_beta_reads_no_c():
    assert compute.gemm(np.float32([[2]]), np.float32([[3]]), np.float32([[np.nan]]), beta=0).tolist() == [[6]]


@pytest.mark.parametrize(("types", "offsets"), [(("uint8", "uint8"), (-3, -250)), (("uint8", "int8"), (13, 300))])
@pytest.mark.parametrize("is_constant", [False, True])
def test_gemm_lowp_adds_its_offsets(types, offsets, is_constant, backend):
    a, b = sample(types[0], (5, 37)), sample(types[1], (37, 19))
    second = nn.constant(b) if is_constant else b
    got = compute.gemm_lowp(a, second, a_offset=offsets[0], b_offset=offsets[1], **backend)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, (a.astype(int) + offsets[0]) @ (b.astype(int) + offsets[1]))


def test_gemm_lowp_takes_offsets_and_scales_from_the_types():
    a = TensorInfo([1, 2], "int8", Quantization(0.5, 1))
    b = nn.constant([[1, 2], [3, 4]], "int8", Quantization([1, 0.25], axis=1))
    assert compute.gemm_lowp.configure(a, b, [1, 0], dtype="float32")([[2, 4]]).tolist() == [[5.5, 1.75]]


def away(value):
    return int(math.copysign(math.floor(abs(value) + HALF), value))


def fixed_point(sum, multiplier, shift):
    high = min(math.floor(Fraction(fitted(sum << max(-shift, 0), "int32") * multiplier, 2**31) + HALF), 2**31 - 1)
    return away(Fraction(high, 2 ** max(shift, 0)))


MULTIPLIERS, SHIFTS = [2**30, 1518500250, 2**31 - 1, 2**30, -(2**31)], [1, 7, 0, -2, 31]
STAGES = {
    "down": (QuantizeDown(3, 4, offset=-9, bounds=(1, 200)), "uint8", lambda x, _: min(max((x - 9) * 3 >> 4, 1), 200)),
    "fixed": (
        QuantizeDownFixedPoint(MULTIPLIERS, SHIFTS, offset=5),
        "int16",
        lambda x, column: fixed_point(x, MULTIPLIERS[column], SHIFTS[column]) + 5,
    ),
    "float": (QuantizeDownFloat(0.25, offset=-3), "int8", lambda x, _: away(Fraction(x, 4) - 3)),
}


@pytest.mark.parametrize("name", STAGES)
def test_output_stages(name, backend):
    stage, dtype, definition = STAGES[name]

    def expected(sums):
        return [[fitted(definition(x, column), dtype) for column, x in enumerate(row)] for row in sums.tolist()]

    sums = sample("int32", (200, 5))
    sums[0] = -(2**31)
    assert compute.gemm_lowp_output_stage(sums, stage=stage, dtype=dtype, **backend).tolist() == expected(sums)
    a, b, bias = sample("int8", (9, 3)), sample("int8", (3, 5)), np.int32([5, -60, 0, 1, 900])
    fused = compute.gemm_lowp(a, b, bias, stage=stage, dtype=dtype, **backend)
    assert fused.tolist() == expected(a.astype(int) @ b + bias)
