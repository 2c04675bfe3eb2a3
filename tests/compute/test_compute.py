"""The mechanism of `ulna.compute`, and each of its functions."""

import re
import runpy

import numpy as np
import pytest

import ulna
from support import ROOT
from support.mock_backends import install_picky
from ulna import Quantization, compute
from ulna import builder as nn
from ulna.compute import TensorInfo

PAGE = (ROOT / "docs/compute.md").read_text()
FUNCTIONS = {name: value for name, value in vars(compute).items() if isinstance(value, compute.Function)}
random = np.random.default_rng(0)
X, Y = random.normal(size=(2, 2, 3, 4)).astype(np.float32)
I, J = random.integers(-300, 300, (2, 5)).astype(np.int16)  # noqa: E741
ROW = TensorInfo([3])


def test_a_configured_function_runs_many_times_and_writes_where_it_is_told():
    add = compute.add.configure(ROW, ROW)
    assert (add.inputs, add.outputs, add.placement[0].backend) == ((ROW, ROW), (ROW,), "cpu")
    a, canvas = np.float32([1, 2, 3]), np.zeros((3, 2), np.float32)
    assert add(a, a).tolist() == [2, 4, 6]
    add(a, 10 * a, out=canvas[:, 1])
    assert canvas.tolist() == [[0, 11], [0, 22], [0, 33]]
    assert add(a, a[::-1], out=a) is a
    assert a.tolist() == [4, 4, 4]


def test_an_array_at_configuration_is_a_copied_constant():
    weights = np.eye(3, dtype=np.float32)
    dense = compute.dense.configure(ROW, weights)
    weights[:] = 0
    assert dense([1, 2, 3]).tolist() == [1, 2, 3]


def test_arrays_are_passed_in_the_order_of_the_signature():
    assert compute.subtract.configure(b=ROW, a=ROW)([5, 5, 5], [1, 2, 3]).tolist() == [4, 3, 2]


def test_lists_of_inputs_and_of_outputs():
    assert compute.concatenate.configure([ROW, [9], ROW])([1, 2, 3], [4, 5, 6]).tolist() == [1, 2, 3, 9, 4, 5, 6]
    parts = np.zeros(1, np.float32), np.zeros(2, np.float32)
    compute.split.configure(ROW, [1], output=[TensorInfo([1]), TensorInfo([2])])([1, 2, 3], out=parts)
    assert [part.tolist() for part in parts] == [[1], [2, 3]]


def test_validation_asks_the_backends_and_compiles_nothing(monkeypatch):
    compiled = install_picky(monkeypatch, "Binary")
    assert "no Binary" in compute.add.validate(ROW, ROW, backends=["picky"]).reason
    assert compute.exp.validate(ROW, backends=["picky"])
    assert compiled == []


BYTES = TensorInfo([2, 2], "uint8")


@pytest.mark.parametrize(
    ("name", "arguments", "parameters", "reason"),
    [
        ("add", [ROW], {}, "missing"),
        ("add", [ROW, ROW], {"polcy": "wrap"}, "polcy"),
        ("add", [ROW, ROW], {"policy": "clamp"}, "'saturate', 'wrap'"),
        ("add", [ROW, ROW], {"backends": ["gpu"]}, "no backend 'gpu'"),
        ("add", [ROW, ROW], {"output": "float32"}, "must be a TensorInfo"),
        ("add", [ROW, TensorInfo([3], "int16")], {}, "F32 and S16 cannot give F32"),
        ("multiply", [ROW, ROW], {"scale": "big"}, "big"),
        ("multiply", [BYTES, BYTES], {"activation": "relu"}, "float output"),
        ("multiply", [TensorInfo([3], "int8", Quantization(1))] * 2, {}, "quantization="),
        ("activation", [ROW, "bounded_relu"], {}, "takes the parameters"),
        ("gemm", [BYTES, BYTES], {}, "one float type"),
        ("gemm", [TensorInfo([2, 3])] * 2, {}, "cannot multiply"),
        ("gemm", [TensorInfo([2, 2]), TensorInfo([2, 2]), TensorInfo([3, 2, 2])], {}, "does not fit"),
        ("gemm_lowp", [BYTES, BYTES], {"output": BYTES}, "needs an output stage"),
        ("gemm_lowp", [BYTES, BYTES], {"stage": compute.QuantizeDown(1, 32)}, "from 0 to 31"),
        ("gemm_lowp", [BYTES, BYTES], {"stage": compute.QuantizeDownFloat([1, 2, 3])}, "each column"),
        ("arange", [0, 300], {"dtype": "uint8"}, "cannot hold"),
    ],
)
def test_invalid_arguments_have_a_reason(name, arguments, parameters, reason):
    status = FUNCTIONS[name].validate(*arguments, **parameters)
    assert not status
    assert reason in status.reason


@pytest.mark.parametrize("arguments", [([-1],), ([1.5],), (3,), ([3], "text"), ([3], "float32", Quantization(1))])
def test_a_bad_tensor_info(arguments):
    with pytest.raises(ulna.Error):
        TensorInfo(*arguments)


def test_bad_arrays():
    exp = compute.exp.configure(ROW, backends=["reference"])
    good = np.zeros(3, np.float32)
    for arrays, out in [((), None), ((np.zeros(3),), None), ((good,), np.zeros(3)), ((good,), [good, good])]:
        with pytest.raises(ulna.InputError):
            exp(*arrays, out=out)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    ("identity",): X,
    ("linear", 2, 3): 2 * X + 3,
    ("relu",): np.maximum(X, 0),
    ("bounded_relu", 1): np.clip(X, 0, 1),
    ("lu_bounded_relu", 1, -0.5): np.clip(X, -0.5, 1),
    ("leaky_relu", 0.1): np.maximum(X, X / 10),
    ("soft_relu",): np.log1p(np.exp(X)),
    ("elu", 2): np.where(X < 0, 2 * np.expm1(X), X),
    ("logistic",): sigmoid(X),
    ("tanh", 2, 3): 2 * np.tanh(3 * X),
    ("abs",): abs(X),
    ("square",): X * X,
    ("hard_swish",): X * np.clip(X + 3, 0, 6) / 6,
    ("swish", 2): X * sigmoid(2 * X),
}
COMPLEX = X[..., :2].copy().view(np.complex64) * Y[..., :2].copy().view(np.complex64)
RAMP = np.arange(16, dtype=np.float32).reshape(1, 4, 4, 1)
CASES = [
    *(("activation", (X, *choice), expected) for choice, expected in ACTIVATIONS.items()),
    ("add", (X, Y), X + Y),
    ("arange", (1, 2, 0.3), np.float32([1, 1.3, 1.6, 1.9])),
    ("arange", (9, 0, -4, "int16"), np.int16([9, 5, 1])),
    ("argmax", (X, 1), X.argmax(1).astype(np.int32)),
    ("argmin", (X, -1), X.argmin(-1).astype(np.int32)),
    ("bitwise_and", (I, J), I & J),
    ("bitwise_or", (I, J), I | J),
    ("bitwise_xor", (I, J), I ^ J),
    ("bitwise_not", (I > 0,), I <= 0),
    ("cast", (I, "uint8"), I.clip(0, 255).astype(np.uint8)),
    ("compare", (X, 0.5, "less"), X < 0.5),
    ("complex_multiply", (X[..., :2], Y[..., :2]), COMPLEX.view(np.float32)),
    ("copy", (X,), X),
    ("dequantize", (nn.constant([3, 9], "int8", Quantization(0.5, 1)), "float16"), np.float16([1, 4])),
    ("fill", ((2, 3), 7, "int16"), np.full((2, 3), 7, np.int16)),
    ("flatten", (X,), X.reshape(2, 12)),
    ("mean_std_norm", (X,), (X - X.mean(-1, keepdims=True)) / X.std(-1, keepdims=True)),
    ("quantize", (np.float32([0.75, -900]), "int8", Quantization(0.5, 1)), np.int8([3, -128])),
    ("reduce", (X, "prod", 1), X.prod(1)),
    ("reshape", (X, (4, -1)), X.reshape(4, 6)),
    ("reverse", (X, (0, -1)), X[::-1, :, ::-1]),
    ("rnn", (X[0], Y[0], Y[1, :, :3], Y[1, 0, :3], X[1, :, :3]), None),
    ("roi_align", (RAMP, np.float32([[0, 0, 0, 2, 2]]), (1, 2)), np.float32([4.5, 5.5]).reshape(1, 1, 2, 1)),
    ("round", (np.float32([0.5, 1.5, -2.6]),), np.float32([0, 2, -3])),
    ("slice", (X, np.s_[1, ::-2, 1:]), X[1, ::-2, 1:]),
    ("transpose", (X,), X.mT),
    ("unstack", (X, -2), X.swapaxes(0, 1)),
    ("conv", (RAMP, np.ones((1, 4, 4, 1), np.float32)), np.float32([[[[120]]]])),
    ("max_pool", (RAMP, 2), RAMP[:, 1::2, 1::2]),
]


@pytest.mark.parametrize(("name", "arguments", "expected"), CASES, ids=[case[0] for case in CASES])
def test_function(name, arguments, expected):
    if name == "rnn":
        x, weights, recurrent, bias, hidden = arguments
        expected = np.tanh(x @ weights.T + hidden @ recurrent.T + bias)
    got = np.asarray(FUNCTIONS[name](*arguments, backends=["reference"]))
    np.testing.assert_allclose(got, expected, 1e-5, 1e-6, strict=True)


def test_a_quantized_activation_takes_its_range_from_the_output():
    x, output = TensorInfo([3], "uint8", Quantization(0.5, 8)), TensorInfo([3], "uint8", Quantization(0.25))
    assert compute.activation.configure(x, "square", output=output)([5, 8, 255]).tolist() == [9, 0, 255]


def test_the_benchmarks_contenders_agree():
    calls = runpy.run_path(str(ROOT / "benchmarks/multiply.py"))["contenders"]("cpu", 2)
    first, *others = (call() for call in calls.values())
    assert [np.array_equal(first, other) for other in others] == [True] * 3


def test_the_page_names_every_function_and_its_examples_run():
    assert FUNCTIONS.keys() <= set(compute.__all__)
    assert [name for name in FUNCTIONS if not re.search(rf"`{name}\b", PAGE)] == []
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {})
