"""Each rewrite happens where it should and nowhere else, and ONNX Runtime agrees with the result."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ulna
from support.onnx_files import assert_matches, build, imported, noise, oracle
from ulna.graph import Element, Graph, Quantization, placeholder
from ulna.graph.evaluate import evaluate
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Clamp, Convert
from ulna.ops.layouts import reshape, transpose
from ulna.passes import optimize

IMAGE = "float[N, 4, 6, 5] x"
CONSTANTS = {
    "w": noise(4, 4, 3, 3) / 4,
    "grouped": noise(6, 2, 3, 3) / 4,
    "spread": noise(4, 3, 2, 2),
    "b": noise(4),
    "mean": noise(4, seed=1),
    "variance": abs(noise(4, seed=2)) + 0.1,
    "channels": noise(4, 1, 1),
    "columns": noise(5),
    "offsets": noise(5, seed=1),
    "matrix": noise(5, 5),
    "half": 0.5,
    "zero": 0.0,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "epsilon": 1e-3,
    "root2": math.sqrt(2),
    "cubic": 0.044715,
    "slope": math.sqrt(2 / math.pi),
    "last": [-1],
}


def names(graph):
    """Elementwise operators go by their function."""
    operators = [node.operator for node in optimize(graph).nodes]
    return " ".join(op.function.name if hasattr(op, "function") else op.name for op in operators)


def checked(body, inputs=IMAGE, outputs="y", **constants):
    """The optimized model's operators, once its results have proved right."""
    model = build(inputs, body, outputs, **(CONSTANTS | constants))
    assert_matches(model, {"N": 2})
    return names(imported(model))


def inside_transposes(operators):
    return f"Transpose {operators} Transpose"


@pytest.mark.parametrize(
    ("body", "constants", "middle"),
    [
        ("m = Tanh (a)", {}, "TANH"),
        ("m = PRelu (a, channels)", {}, "PRELU"),
        ("m = Mul (a, columns)", {}, "MULTIPLY"),
        ("g = Greater (a, columns) m = Where (g, a, channels)", {}, "Compare Select"),
        ("m = Softmax <axis=1> (a)", {}, "Softmax"),
        ("m = Concat <axis=2> (a, a, a)", {}, "Concatenate"),
        ('m = Pad <mode="reflect"> (a, pads)', {"pads": [0, 0, 1, 0, 0, 0, 2, 1]}, "Pad"),
        ("m = ReduceMax (a, axes)", {"axes": [2]}, "Reduce"),
        ("p, q = Split <axis=1, num_outputs=2> (a) m = Concat <axis=1> (q, p)", {}, "Slice Slice Concatenate"),
        ("m = Resize (a, , scales)", {"scales": [1.0, 1.0, 2.0, 3.0]}, "Resize"),
        ("g = GlobalAveragePool (a) m = Mul (g, a)", {}, "Reduce MULTIPLY"),
        ("m = LayerNormalization (a, columns)", {}, "Normalize"),
        (
            "p = Reshape (a, split) q = Transpose <perm=[0, 2, 1, 3, 4]> (p) r = Tanh (q) "
            "s = Transpose <perm=[0, 2, 1, 3, 4]> (r) m = Reshape (s, whole)",
            {"split": [0, 2, 2, 6, 5], "whole": [0, 4, 6, 5]},
            "Reshape TANH Reshape",
        ),
    ],
)
def test_transposes_between_convolutions_cancel(body, constants, middle):
    found = checked(f"a = Conv <pads=[1, 1, 1, 1]> (x, w) {body} y = Conv <pads=[2, 2, 2, 2]> (m, w)", **constants)
    assert found == inside_transposes(f"Convolution {middle} Convolution")


def test_patches_become_tokens_with_no_transpose():
    body = "a = Conv (x, w) r = Reshape (a, flat) y = Transpose <perm=[0, 2, 1]> (r)"
    assert checked(body, flat=[0, 4, 12]) == "Transpose Convolution Reshape"


def test_a_transpose_of_unit_axes_is_a_reshape():
    assert checked("y = Transpose <perm=[1, 0, 2]> (x)", "float[N, 1, 5] x") == "Reshape"
    assert checked("y = Transpose <perm=[2, 1, 0]> (x)", "float[N, 1, 5] x") == "Transpose"


@given(st.data())
def test_any_transposes_and_reshapes_keep_their_meaning(data):
    def shapes():
        factors = data.draw(st.permutations([1, 1, 2, 2, 3]))
        cuts = sorted(data.draw(st.sets(st.integers(1, 4))))
        return [math.prod(factors[a:b]) for a, b in itertools.pairwise([0, *cuts, 5])]

    array = expected = np.arange(12).reshape(shapes())
    x = y = placeholder(Element(array.dtype).of_shape(array.shape), "x")
    for _ in range(3):
        order, shape = data.draw(st.permutations(range(y.rank))), shapes()
        y, expected = reshape(transpose(y, order), shape), expected.transpose(order).reshape(shape)
    np.testing.assert_array_equal(evaluate(optimize(Graph([x], [y])), [array])[0], expected, strict=True)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Conv (x, w, b) n = BatchNormalization (a, b, mean, mean, variance) y = Relu (n)", "Convolution"),
        ("a = Conv (x, w) s = Sub (channels, a) d = Div (s, three) y = Max (d, half)", "Convolution"),
        ("a = ConvTranspose <strides=[2, 2]> (x, spread) s = Mul (a, two) y = Add (s, one)", "TransposedConvolution"),
        (
            "n = BatchNormalization (x, b, mean, mean, variance) y = Conv <group=2> (n, grouped)",
            "SUBTRACT MULTIPLY ADD Convolution",
        ),
        ("s = Mul (x, channels) y = Conv <group=2> (s, grouped, sixes)", "Convolution"),
        ("s = Mul (x, channels) y = Conv <pads=[1, 1, 1, 1]> (s, w)", "Convolution"),
        ("p = Pad (x, pads) y = Conv (p, w)", "Convolution"),
        ("s = Add (x, channels) y = Conv <pads=[1, 1, 1, 1]> (s, w)", "ADD Convolution"),
        ("s = Add (x, one) p = Pad (s, pads) y = Conv (p, w)", "ADD Convolution"),
        ("s = Add (x, one) y = ConvTranspose (s, spread)", "ADD TransposedConvolution"),
        ("a = Conv <pads=[1, 1, 1, 1]> (x, w) y = Mul (a, columns)", "Convolution MULTIPLY"),
        ("a = Conv (x, w) r = Relu (a) y = Mul (r, channels)", "Convolution MULTIPLY"),
        ("a = Conv (x, w) s = Mul (a, channels) y = Add (s, a)", "Convolution MULTIPLY ADD"),
        ("a = Conv (x, w) y = Div (channels, a)", "Convolution DIVIDE"),
    ],
)
def test_scales_and_offsets_fold_into_convolutions(body, expected):
    found = checked(body, pads=[0, 0, 1, 1, 0, 0, 1, 1], sixes=noise(6)).split()
    assert found.count("Transpose") == 2
    assert [name for name in found if name != "Transpose"] == expected.split()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = MatMul (x, matrix) y = Add (columns, p)", "Dense"),
        ("s = Sub (x, offsets) t = Mul (s, columns) y = MatMul (t, matrix)", "SUBTRACT Dense"),
        ("p = MatMul (x, matrix) r = Reshape (p, rows) s = Add (r, columns) y = Relu (s)", "Dense Reshape"),
        ("p = MatMul (x, matrix) r = Reshape (p, fours) y = Add (r, b)", "Dense Reshape ADD"),
        ("p = Mul (x, two) q = Add (p, one) r = Div (q, three) y = Sub (columns, r)", "MULTIPLY ADD DIVIDE SUBTRACT"),
        ("p = Mul (x, six) q = Tanh (p) r = Mul (q, two) y = Mul (half, r)", "MULTIPLY TANH"),
        ("p = Add (x, huge) y = Sub (p, huge)", "ADD SUBTRACT"),
        ("p = Mul (x, vast) q = Div (p, vast) y = Mul (q, two)", "MULTIPLY DIVIDE MULTIPLY"),
        ("p = Max (zero, x) y = Min (p, half)", "Clamp"),
        ("p = Clip (x, one, two) y = Min (p, half)", "Clamp"),
        ("y = Max (x, columns)", "MAXIMUM"),
        ("p = Tanh (x) q = Tanh (x) r = Mul (p, columns) s = Mul (q, same) y = Div (r, s)", "TANH MULTIPLY DIVIDE"),
        ("p = Mul (x, columns) q = Mul (x, offsets) y = Sub (p, q)", "MULTIPLY MULTIPLY SUBTRACT"),
        ("p = Concat <axis=1> (x) q = Cast <to=1> (p) r = Div (q, one) s = Add (r, zero) y = Exp (s)", "EXP"),
        ("y = Slice (x, last, lowest, last, last)", "Slice"),
    ],
)
def test_arithmetic_is_simplified(body, expected):
    constants = {"rows": [-1, 5], "fours": [-1, 4], "huge": 1.5 * 2**23, "vast": 1e36, "lowest": [-99]}
    assert checked(body, same=CONSTANTS["columns"], **constants) == expected


@pytest.mark.parametrize("mean", [50, 0.01])
@pytest.mark.parametrize(
    "body",
    [
        "c = Sub (x, center) y = MatMul (c, steep)",
        "c = Sub (x, center) s = Div (c, three) t = Mul (s, columns) y = Add (t, small)",
        "c = Sub (x, center) y = Add (c, small)",
        "y = BatchNormalization (x, columns, small, center, ones)",
    ],
)
def test_a_mean_is_subtracted_before_anything_rounds(body, mean):
    center, spread = np.float32(mean * (1 + noise(5) / 10)), mean * 1e-5
    constants = CONSTANTS | {"center": center, "steep": noise(5, 5) / spread, "small": noise(5) * spread}
    model = build("float[8, 5] x", body, ones=np.ones(5), **constants)
    x = center + noise(8, 5) * np.float32(spread)
    expected = evaluate(imported(model), [x])[0]
    if "Batch" in body:
        expected = (x.astype(float) - center) / math.sqrt(1 + 1e-5) * constants["columns"] + constants["small"]
    result = ulna.load(model.SerializeToString(), backends=["reference"]).run(x)["y"]
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())


def test_arithmetic_before_a_step_is_left_as_written():
    model = build("float[N] x", "p = Div (x, seven) q = Div (p, seven) y = Floor (q)", seven=7.0)
    assert_matches(model, {"x": np.arange(-500, 500) * 49})
    assert names(imported(model)) == "DIVIDE DIVIDE FLOOR"


CUBE = "c = Pow (x, three) d = Mul (cubic, c) e = Add (x, d) f = Mul (e, slope)"
FACTORED = "c = Mul (x, x) d = Mul (c, cubic) e = Add (d, one) s = Mul (x, slope) f = Mul (s, e)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("d = Div (x, root2) e = Erf (d) g = Add (e, one) p = Mul (x, g) y = Mul (p, half)", "GELU"),
        ("d = Div (x, root2) e = Erf (d) g = Add (one, e) p = Mul (half, x) y = Mul (p, g)", "GELU"),
        ("d = Div (x, root2) e = Erf (d) g = Add (e, one) p = Mul (g, half) y = Mul (p, x)", "GELU"),
        ("d = Div (x, root2) e = Erf (d) g = Add (e, one) y = Mul (x, g)", "GELU MULTIPLY"),
        (f"{CUBE} t = Tanh (f) g = Add (t, one) p = Mul (x, half) y = Mul (p, g)", "GELU_TANH"),
        (f"{FACTORED} t = Tanh (f) g = Add (t, one) p = Mul (x, half) y = Mul (p, g)", "GELU_TANH"),
        ("a = Add (x, three) c = Clip (a, zero, six) p = Mul (x, c) y = Div (p, six)", "HARD_SWISH"),
        ("a = Add (x, three) r = Relu (a) c = Min (r, six) p = Div (c, six) y = Mul (p, x)", "HARD_SWISH"),
        ("g = HardSigmoid <alpha=0.16666667> (x) y = Mul (x, g)", "HARD_SWISH"),
        ("g = Sigmoid (x) y = Mul (g, x)", "SWISH"),
        ("s = Mul (x, root2) g = Sigmoid (s) y = Mul (x, g)", "SWISH"),
        ("s = Softplus (x) g = Tanh (s) y = Mul (x, g)", "MISH"),
        ("g = HardSigmoid (x) y = Mul (x, g)", "HARD_SIGMOID MULTIPLY"),
        ("d = Div (x, two) e = Erf (d) g = Add (e, one) y = Mul (x, g)", "DIVIDE ERF ADD MULTIPLY"),
        ("s = Add (x, one) g = Sigmoid (s) y = Mul (x, g)", "ADD SIGMOID MULTIPLY"),
        ("s = Abs (x) g = Sigmoid (s) y = Mul (x, g)", "ABS SIGMOID MULTIPLY"),
    ],
)
def test_activations_are_recognized(body, expected):
    assert checked(body) == expected


CENTERED = "m = ReduceMean (x, last) c = Sub (x, m)"
DEVIATION = "v = ReduceMean (s, last) e = Add (v, epsilon) d = Sqrt (e)"


@pytest.mark.parametrize(
    "body",
    [
        f"{CENTERED} s = Pow (c, two) {DEVIATION} n = Div (c, d) p = Mul (n, columns) y = Add (p, offsets)",
        f"{CENTERED} s = Mul (c, c) {DEVIATION} again = Sub (x, m) y = Div (again, d)",
        f"s = Pow (x, two) {DEVIATION} r = Div (one, d) n = Mul (x, r) y = Mul (columns, n)",
        f"{CENTERED} s = Mul (c, c) {DEVIATION} r = Reciprocal (d) f = Mul (r, columns) p = Mul (x, f) "
        "q = Mul (m, f) o = Sub (offsets, q) y = Add (p, o)",
    ],
)
def test_normalizations_are_recognized(body):
    assert checked(body) == "Normalize"


@pytest.mark.parametrize(
    "body",
    [
        f"{CENTERED} s = Pow (c, two) {DEVIATION} y = Div (x, d)",
        f"m = ReduceMean (x, rows) c = Sub (x, m) s = Pow (c, two) {DEVIATION} y = Div (c, d)",
    ],
)
def test_near_normalizations_keep_their_meaning(body):
    assert "Reduce" in checked(body, rows=[2])


def test_attention_takes_in_its_scales():
    heads = " ".join(
        f"{n}0 = MatMul (x, w{n}) {n}1 = Add ({n}0, bias) {n}2 = Reshape ({n}1, split) "
        f"{n} = Transpose <perm={p}> ({n}2)"
        for n, p in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items()
    )
    body = f"{heads} qs = Mul (q, half) s = MatMul (qs, k) d = Div (s, root2) p = Softmax (d) y = MatMul (p, v)"
    weights = {f"w{n}": noise(6, 6, seed=seed) for seed, n in enumerate("qkv")}
    found = checked(body, "float[1, N, 6] x", split=[1, -1, 2, 3], bias=noise(6), **weights).split()
    assert [n for n in found if n not in ("Reshape", "Transpose")] == ["Dense", "Dense", "Dense", "Attention"]


@pytest.mark.parametrize(
    ("length", "attributes", "taps"),
    [
        (1, "pads=[2, 2]", 1),
        (2, "pads=[2, 2]", 3),
        (2, "pads=[2, 2], strides=[2]", 2),
        (3, "pads=[4, 4], dilations=[2]", 3),
        (2, "pads=[4, 0]", 2),
        (3, "pads=[2, 2]", 5),
    ],
)
def test_taps_that_meet_only_padding_are_cut(length, attributes, taps):
    model = build(f"float[1, 2, {length}] x", f"y = Conv <{attributes}> (x, w)", w=noise(3, 2, 5))
    assert_matches(model)
    assert [n.operator.window.size for n in optimize(imported(model)).nodes if n.operator.name == "Convolution"] == [
        (taps,)
    ]


def test_merged_layers_stay_in_the_placement():
    body = (
        "a = Conv (x, w) s = Mul (a, channels) g = Sigmoid (s) p = Mul (s, g) t = Tanh (p) u = Tanh (p) y = Add (t, u)"
    )
    model = ulna.load(build(IMAGE, body, **CONSTANTS).SerializeToString(), backends=["reference"])
    assert sorted(entry.operator for entry in model.placement) == [
        "Add",
        "Conv",
        "Mul",
        "Mul",
        "Sigmoid",
        "Tanh",
        "Tanh",
    ]


def test_a_long_chain_needs_no_deep_recursion():
    x = y = placeholder(Element(np.dtype(np.float32)).of_shape((2, 3, 4)), "x")
    for _ in range(1000):
        y = transpose(apply(Clamp((0, 1)), y), (1, 0, 2))
    codes = apply(Convert(Element(np.dtype(np.int8), Quantization(0.1)), ties_to_even=True), y)
    assert names(Graph([x], [codes])) == "Convert Clamp"


def test_large_weights_are_not_copied_to_take_a_scale():
    body = "s = Mul (x, three) p = MatMul (s, wide) q = Add (p, one) y = Mul (q, three)"
    assert checked(body, "float[N, 8] x", wide=noise(8, 2**15 + 1)) == "MULTIPLY Dense MULTIPLY"


HALVES = {name: np.float16(array) for name, array in CONSTANTS.items() if name != "last"} | {"last": [-1]}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = MatMul (x, matrix) s = Add (p, columns) y = Relu (s)", "Cast Dense Cast"),
        ("d = Div (x, root2) e = Erf (d) g = Add (e, one) p = Mul (x, g) y = Mul (p, half)", "Cast GELU Cast"),
        (f"{CENTERED} s = Pow (c, two) {DEVIATION} y = Div (c, d)", "Cast Normalize Cast"),
        ("t = Tanh (x) c = Concat <axis=0> (t, t) y = Exp (c)", "Cast TANH Concatenate EXP Cast"),
        ("t = Tanh (x) y = Concat <axis=0> (x, t)", "Cast TANH Cast Concatenate"),
        ("y = Concat <axis=0> (x, x)", "Concatenate"),
    ],
)
def test_float16_is_computed_in_float32(body, expected):
    model, x = build("float16[N, 5] x", body, **HALVES), noise(7, 5, dtype=np.float16)
    assert names(imported(model)) == expected
    exact = oracle(
        build("float[N, 5] x", body, **(HALVES | {k: np.float32(v) for k, v in HALVES.items() if k != "last"}))
    )
    result = ulna.load(model.SerializeToString(), backends=["cpu"]).run(x)["y"]
    np.testing.assert_allclose(result, exact({"x": np.float32(x)})["y"], rtol=2**-10, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("h = Cast <to=10> (x) y = Cast <to=1> (h)", 1),
        ("h = Cast <to=10> (x) t = Transpose (h) y = Cast <to=1> (t)", 1),
        ("h = Cast <to=10> (x) d = Div (h, three) m = Mul (d, three) y = Ceil (m)", 1),
    ],
)
def test_a_rounding_to_float16_stays_where_it_shows(body, expected):
    model = build("float[2, 2] x", body, **HALVES)
    assert (evaluate(optimize(imported(model)), [np.full((2, 2), 1.0001, np.float32)])[0] == expected).all()
