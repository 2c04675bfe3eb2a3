"""What real exporters and optimizers write beside the standard, and inputs on which a naive translation fails."""

import itertools

import numpy as np
import pytest

import ulna
from support.onnx_files import BACKENDS, assert_matches, build, noise, oracle


def run(model, backends=("reference",), **inputs):
    return ulna.load(model.SerializeToString(), backends=backends).run(inputs)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_nodes_may_be_in_any_order(order):
    def shuffled(*nodes):
        return " ".join(nodes[index] for index in order)

    inner = shuffled("p = Neg (a)", "q = Mul (p, p)", "r = Add (q, p)")
    branches = f"then_branch = g1 () => (r) {{ {inner} }}, else_branch = g2 () => (s) {{ s = Abs (x) }}"
    body = shuffled("a = Tanh (x)", f"b = If (flag) <{branches}>", "y = local.F (b)")
    function = f'<domain: "local", opset_import: ["": 18]> F (a) => (r) {{ {inner} }}'
    model, x = build("float[4] x, bool flag", body, functions=function), noise(4)
    b = np.tanh(x) ** 2 - np.tanh(x)
    np.testing.assert_allclose(run(model, x=x, flag=True)["y"], b * b - b, atol=1e-6)


@pytest.mark.parametrize("body", ["a = Add (x, y) y = Relu (a)", "y = Add (x, y)"])
def test_a_cycle_is_refused(body):
    with pytest.raises(ulna.ModelError, match="cycle"):
        run(build("float[4] x", body))


@pytest.mark.parametrize(
    "node",
    [
        "Affine (x)",
        "Affine <alpha=0.5, beta=-2.0> (x)",
        "Scale <scale=3.0> (x)",
        "ImageScaler <scale=0.25, bias=[1.0, 2.0, 3.0]> (x)",
        "ScaledTanh <alpha=1.7, beta=0.6> (x)",
        "ParametricSoftplus <alpha=1.7, beta=0.6> (x)",
        "ThresholdedRelu (x)",
        "ThresholdedRelu <alpha=0.2> (x)",
        "Crop <border=[1, 2, 3, 0]> (x)",
        "Crop <border=[1, 2, 0, 0], scale=[2, 3]> (x)",
        "DynamicSlice (x, starts, ends)",
        "DynamicSlice (x, starts, ends, axes)",
        "MeanVarianceNormalization (x)",
        "MeanVarianceNormalization <across_channels=1> (x)",
        "MeanVarianceNormalization <normalize_variance=0> (x)",
    ],
)
def test_experimental_operators(node):
    model = build("float[2, 3, H, 6] x", f"y = {node}", opset=8, starts=[1, 0], ends=[9, -1], axes=[3, 2])
    assert_matches(model, {"H": 5})


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("Crop <border=[4, 0, 4, 0]> (x)", "does not lie within"),
        ("ImageScaler <bias=[1.0]> (x)", "3 channels"),
        ('com.microsoft.FusedConv <activation="Clip"> (x, x)', "2 parameter"),
        ('com.microsoft.FusedConv <activation="Cube"> (x, x)', "'Cube' is not supported"),
    ],
)
def test_bad_attributes_are_refused(node, problem):
    with pytest.raises(ulna.Error, match=problem):
        run(build("float[2, 3, 5, 6] x", f"y = {node}", opset=8))


@pytest.mark.parametrize("operands", ["x, w", "x, w, b, z"])
@pytest.mark.parametrize(
    "activation",
    [
        "",
        *(f', activation="{name}"' for name in ("Relu", "Tanh", "Sigmoid")),
        ', activation="LeakyRelu", activation_params=[0.3]',
        *(f', activation="{name}", activation_params=[0.3, 0.6]' for name in ("Clip", "HardSigmoid")),
    ],
)
def test_fused_convolution(activation, operands):
    body = f"y = com.microsoft.FusedConv <pads=[1, 1, 1, 1]{activation}> ({operands})"
    assert_matches(build("float[2, 3, 5, 4] x, float[2, 2, 5, 4] z", body, w=noise(2, 3, 3, 3), b=noise(2)))


@pytest.mark.parametrize(
    "activation",
    [
        *(f'"{name}"' for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *(f'"{name}", activation_alpha=0.3' for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        *(
            f'"{name}", activation_alpha=0.3, activation_beta=0.6'
            for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
        ),
        '"Selu", activation_alpha=0.3, activation_gamma=0.6',
    ],
)
def test_fused_gemm(activation):
    body = f"y = com.microsoft.FusedGemm <transB=1, beta=0.5, activation={activation}> (x, w, b)"
    assert_matches(build("float[3, 5] x", body, w=noise(4, 5), b=noise(4)))


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=4)))
def test_fused_matrix_product(flags):
    attributes = "transA={}, transB={}, transBatchA={}, transBatchB={}".format(*flags)
    body = f"y = com.microsoft.FusedMatMul <alpha=0.3, {attributes}> (a, b)"
    assert_matches(build("float[3, 3, 3, 3] a, float[3, 3, 3, 3] b", body))


def test_a_signal_needs_no_last_axis():
    assert_matches(build("float[2, N] x", "y = STFT (x, step, window)", step=3, window=noise(8)), {"N": 20})


@pytest.mark.parametrize("backends", BACKENDS)
@pytest.mark.parametrize(("dtype", "mean", "spread"), [("float", 1e5, 20), ("float16", 2000, 400)])
def test_variances_neither_cancel_nor_overflow(dtype, mean, spread, backends):
    x = (mean + spread * noise(2, 3, 16)).astype(np.float16 if dtype == "float16" else np.float32)
    body = "y = MeanVarianceNormalization <axes=[2]> (x) z, m, r = LayerNormalization (x, gain)"
    results = run(build(f"{dtype}[2, 3, 16] x", body, "y, z, m, r", gain=np.ones(16, x.dtype)), backends, x=x)
    center, deviation = (statistic(x.astype(float), 2, keepdims=True) for statistic in (np.mean, np.std))
    assert [array.dtype for array in results.values()] == [x.dtype, x.dtype, np.float32, np.float32]
    np.testing.assert_allclose([results["y"], results["z"]], [(x - center) / deviation] * 2, atol=3e-3)
    np.testing.assert_allclose([results["m"], results["r"]], [center, 1 / deviation], rtol=1e-4)


@pytest.mark.parametrize(
    "node",
    [
        "Gemm <alpha=0.00000001> (x, x)",
        "Gemm <alpha=0.000001, beta=-0.1, transB=1> (x, x, x)",
        "com.microsoft.FusedMatMul <alpha=0.000001> (x, x)",
        "Mean (x, x, x)",
        "Sum (x, x, negative)",
        'Einsum <equation="ij,jk,kl->il"> (x, x, tiny)',
        "NegativeLogLikelihoodLoss (x, labels)",
        "SoftmaxCrossEntropyLoss (x, labels)",
    ],
)
def test_only_the_result_must_fit_float16(node):
    x = (np.eye(8) * 20_000 + 40_000).astype(np.float16)
    arrays = {"x": x, "negative": -x, "tiny": np.eye(8, dtype=np.float16) * np.float16(1e-6)}

    def model(dtype):
        return build(", ".join(f"{dtype}[8, 8] {name}" for name in arrays), f"y = {node}", labels=[0] * 8)

    expected = oracle(model("float"))({name: array.astype(np.float32) for name, array in arrays.items()})["y"]
    result = run(model("float16"), **arrays)["y"]
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, expected, rtol=1e-3)
