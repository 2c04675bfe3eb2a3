"""The builder, against NumPy. Every network also goes through a save and a load."""

import inspect
import math
import re
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest

import ulna
from support import ROOT
from ulna import Quantization
from ulna import builder as nn

RANDOM = np.random.default_rng(0)
MANUAL = (ROOT / "docs/builder.md").read_text()


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


@pytest.fixture
def run(tmp_path):
    def run(build, x, quantization=None, backends=("reference",)):
        y = build(nn.input("x", x.shape, x.dtype, quantization))
        ulna.save(nn.graph(y), tmp_path / "model.ulna")
        output = ulna.load(tmp_path / "model.ulna", backends=backends, threads=1).run(x)["output"]
        assert (output.shape, output.dtype) == (y.shape, y.dtype)
        return output

    return run


X, MATRIX, CHANNELS = normal(2, 4, 6, 4), normal(4, 3), normal(4)
COUNTS = RANDOM.integers(-9, 9, (3, 4), np.int32)
PLACES = np.array([[0, 1], [1, -1]])

LIKE_NUMPY = {
    "arithmetic": lambda m, x: (2 - x) * CHANNELS / (abs(x) + 1) + -(x**2),
    "arrays on the left": lambda m, x: CHANNELS - x @ MATRIX @ MATRIX.T,
    "functions": lambda m, x: m.exp(m.sin(x)) + m.log(m.sqrt(m.absolute(x) + 1)) * m.tanh(m.negative(x)),
    "rounding": lambda m, x: m.floor(x) + 10 * m.ceil(x) + x // 0.5 + x % 0.5,
    "named operators": lambda m, x: m.divide(m.add(x, 1), m.power(2, m.subtract(m.multiply(x, x), 1) / 4)),
    "extremes": lambda m, x: m.maximum(x, 0.5) + m.minimum(CHANNELS, x) + m.clip(x, None, 0.25),
    "logic": lambda m, x: m.where(((x > 0) & ~(x >= 1)) | ((x < -1) ^ (x != x)), x, 7),
    "equality": lambda m, x: (x == x.max()) | (x <= -1),
    "slices": lambda m, x: x[1, ::-1, None, ..., 1:-1],
    "negative index": lambda m, x: x[..., -1][:, 5:0:-2],
    "iteration": lambda m, x: m.stack(list(x)[::-1], axis=-1),
    "shapes": lambda m, x: x.transpose(0, 2, 3, 1).reshape(2, 1, 3, -1, 4).squeeze().T,
    "reductions": lambda m, x: x.sum((0, -1)) + x.mean(-1).max(0) + x.prod(0).min(axis=-1),
    "kept axes": lambda m, x: x - x.mean(axis=(1, 2), keepdims=True),
    "search": lambda m, x: x.argmax(1).astype("int32") * 10 + x.argmin().astype("int32"),
    "concatenate": lambda m, x: m.concatenate([*m.split(x, 3, 2)[::-1], *m.split(x, [1, -2], axis=2)[1:]], -2),
    "tile": lambda m, x: m.tile(x[0, 0], (2, 1, 3)) + m.tile(x[0, 0], 3),
    "broadcast": lambda m, x: m.broadcast_to(x[:, :1], (3, 2, 5, 6, 4)),
    "take": lambda m, x: m.take(x, PLACES, axis=2),
    "reflect": lambda m, x: m.pad(x, [(0, 0), (1, 2), (3, 0), (0, 1)], "reflect"),
    "symmetric": lambda m, x: m.pad(x, (1, 2), "symmetric"),
    "matmul": lambda m, x: m.matmul(x, x.transpose(0, 1, 3, 2)) @ np.ones(6, np.float32),
}


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_reads_like_numpy(name, run):
    got, want = run(lambda x: LIKE_NUMPY[name](nn, x), X), LIKE_NUMPY[name](np, X)
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def windows(x, size, strides=(1, 1)):
    """[batch, rows, columns, channels, *size]."""
    return np.lib.stride_tricks.sliding_window_view(x, size, (1, 2))[:, :: strides[0], :: strides[1]]


def spread(x, kernel):
    """A transposed convolution with a stride of 2 and no padding."""
    y = np.zeros((2, 2 * x.shape[1] + 1, 2 * x.shape[2] + 1, len(kernel)))
    for row, column in np.ndindex(x.shape[1:3]):
        y[:, 2 * row : 2 * row + 3, 2 * column : 2 * column + 3] += np.einsum(
            "nc,ohwc->nhwo", x[:, row, column], kernel
        )
    return y


def scattered(x):
    y = x.copy()
    y[0, 1] += 1
    y[1, -1] += 1
    return y


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


KERNEL = normal(4, 3, 3, 4)
SAME = [(0, 0), (1, 1), (1, 1), (0, 0)]
BLOCKS = X.reshape(2, 2, 2, 3, 2, 4)
LAYERS = {
    "activations": (
        lambda x: nn.relu(x) + nn.sigmoid(x) + nn.softplus(x) + nn.rsqrt(x * x + 1) + nn.squared_difference(x, 1),
        np.maximum(X, 0) + sigmoid(X) + np.log1p(np.exp(X)) + (X * X + 1) ** -0.5 + (X - 1) ** 2,
    ),
    "slopes": (
        lambda x: nn.leaky_relu(x, 0.1) + nn.leaky_relu(x, CHANNELS) + nn.elu(x, 2),
        np.where(X < 0, 0.1 * X + CHANNELS * X + 2 * np.expm1(X), 3 * X),
    ),
    "gates": (
        lambda x: nn.gelu(x) + nn.hard_swish(x),
        X * (1 + np.vectorize(math.erf)(X / 2**0.5)) / 2 + X * np.clip(X + 3, 0, 6) / 6,
    ),
    "dense": (lambda x: nn.dense(x, MATRIX.T, [1, 2, 3]), X @ MATRIX + [1, 2, 3]),
    "conv": (
        lambda x: nn.conv(x, KERNEL, CHANNELS, padding="same"),
        np.einsum("nrcihw,ohwi->nrco", windows(np.pad(X, SAME), (3, 3)), KERNEL) + CHANNELS,
    ),
    "depthwise": (
        lambda x: nn.conv(x, KERNEL[..., :1], strides=(1, 2), padding=1, groups=4),
        np.einsum("nrcohw,ohw->nrco", windows(np.pad(X, SAME), (3, 3), (1, 2)), KERNEL[..., 0]),
    ),
    "conv in 3-D": (
        lambda x: nn.conv(x[None], KERNEL.reshape(1, 2, 3, 6, 4)),
        np.array([(X[:, row : row + 3] * KERNEL.reshape(2, 3, 6, 4)).sum() for row in (0, 1)]).reshape(1, 1, 2, 1, 1),
    ),
    "conv_transpose": (lambda x: nn.conv_transpose(x, KERNEL, strides=2), spread(X, KERNEL)),
    "conv_transpose, same": (
        lambda x: nn.conv_transpose(x, KERNEL, strides=2, padding="same"),
        spread(X, KERNEL)[:, :-1, :-1],
    ),
    "pools": (
        lambda x: nn.max_pool(x, 2) + nn.l2_pool(x, 2),
        BLOCKS.max((2, 4)) + np.sqrt((BLOCKS**2).mean((2, 4))),
    ),
    "average_pool": (
        lambda x: nn.average_pool(x, 3, strides=1, padding="same", count_padding=True),
        windows(np.pad(X, SAME), (3, 3)).mean((-1, -2)),
    ),
    "ceil_mode": (
        lambda x: nn.max_pool(x, 4, ceil_mode=True),
        np.stack([X[:, :, :4].max((1, 2)), X[:, :, 4:].max((1, 2))], 1)[:, None],
    ),
    "nearest": (lambda x: nn.resize(x, (8, 6), "nearest"), X.repeat(2, 1)),
    "bilinear": (lambda x: nn.resize(x, (2, 3), half_pixel_centers=True), BLOCKS.mean((2, 4))),
    "softmax": (lambda x: nn.softmax(x, 1, beta=2), np.exp(2 * X) / np.exp(2 * X).sum(1, keepdims=True)),
    "log_softmax": (nn.log_softmax, X - np.log(np.exp(X).sum(-1, keepdims=True))),
    "batch_norm": (
        lambda x: nn.batch_norm(x, CHANNELS, CHANNELS**2, 2, CHANNELS, epsilon=0.5),
        (X - CHANNELS) / np.sqrt(CHANNELS**2 + 0.5) * 2 + CHANNELS,
    ),
    "instance_norm": (
        lambda x: nn.instance_norm(x, CHANNELS, 1),
        (X - X.mean((1, 2), keepdims=True)) / np.sqrt(X.var((1, 2), keepdims=True) + 1e-5) * CHANNELS + 1,
    ),
    "l2_normalize": (nn.l2_normalize, X / np.linalg.norm(X, axis=-1, keepdims=True)),
    "local_response_norm": (
        lambda x: nn.local_response_norm(x, 3, alpha=2),
        X / np.sqrt(1 + 2 * (X * X).sum(-1, keepdims=True)),
    ),
    "space_to_depth": (lambda x: nn.space_to_depth(x, 2), BLOCKS.transpose(0, 1, 3, 2, 4, 5).reshape(2, 2, 3, 16)),
    "depth_to_space": (lambda x: nn.depth_to_space(nn.space_to_depth(x, 2), 2), X),
    "space_to_batch": (lambda x: nn.space_to_batch(x, [2, 1]), np.concatenate([X[:, ::2], X[:, 1::2]])),
    "batch_to_space": (lambda x: nn.batch_to_space(nn.space_to_batch(x, [3, 2], 1), [3, 2], 1), X),
    "channel_shuffle": (lambda x: nn.channel_shuffle(x, 2), X[..., [0, 2, 1, 3]]),
    "gather_nd": (lambda x: nn.gather_nd(x, PLACES), X[[0, 1], [1, -1]]),
    "scatter_nd": (lambda x: nn.scatter_nd(x, PLACES, np.ones((2, 6, 4)), "add"), scattered(X)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, run):
    build, want = LAYERS[name]
    np.testing.assert_allclose(run(build, X), want, rtol=1e-4, atol=1e-4)


def test_lstm(run):
    x, weights, recurrent, bias = normal(2, 3, 5), normal(8, 5), normal(8, 2), normal(8)
    hidden = cell = np.zeros((2, 2))
    for step in range(3):
        i, f, c, o = np.split(x[:, step] @ weights.T + hidden @ recurrent.T + bias, 4, axis=1)
        cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(c)
        hidden = sigmoid(o) * np.tanh(cell)

    def build(x):
        sequence, *states = nn.lstm(x, weights, recurrent, bias)
        return nn.stack([sequence[:, -1], *states])

    np.testing.assert_allclose(run(build, x), [hidden, hidden, cell], atol=1e-5)


def test_detection(run):
    anchors = [[0.5, 0.5, 1, 1], [0.5, 0.5, 1, 0.9], [3, 3, 2, 2]]

    def build(scores):
        options = {"classes": 1, "max_detections": 3, "iou_threshold": 0.5, "score_threshold": 0.1}
        return nn.detection_post_process(np.zeros((1, 3, 4)), scores, anchors, **options)[0]

    boxes = run(build, np.array([[[0.8], [0.7], [0.9]]], np.float32))
    assert boxes.tolist() == [[[2, 2, 4, 4], [0, 0, 1, 1], [0, 0, 0, 0]]]


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [("float32", None), (ml_dtypes.bfloat16, None), ("uint8", Quantization(0.5, 10)), ("int16", Quantization(0.25))],
)
@pytest.mark.parametrize(
    ("shape", "widths"),
    [
        ((3, 3), [(2, 2), (2, 2)]),
        ((2, 2, 2), [(0, 1), (2, 1), (2, 2)]),
        ((2, 2, 3, 2), [(1, 1), (2, 1), (3, 1), (1, 1)]),
    ],
)
def test_the_pad_value_is_a_real_number(shape, widths, dtype, quantization, value, run):
    x = np.arange(20, 20 + math.prod(shape)).reshape(shape).astype(dtype)
    code = value / quantization.scale + quantization.zero_point if quantization else value
    got = run(lambda x: nn.pad(x, widths, value=value), x, quantization)
    np.testing.assert_array_equal(got.astype(np.float32), np.pad(x.astype(np.float32), widths, constant_values=code))


CODES, WEIGHTS = Quantization(0.5, 3), nn.constant([[1, 2], [3, -4]], "int8", Quantization([0.25, 0.5], axis=0))


def quantized_dense(bias):
    return lambda x: nn.dense(x, WEIGHTS, bias, quantization=Quantization(0.125, -1))


@pytest.mark.parametrize(
    "bias", [[1.0, -2.0], [8, -8], nn.constant([8, -8], quantization=Quantization([0.125, 0.25], axis=0))]
)
def test_a_quantized_bias_may_be_real_numbers_or_codes(bias, run):
    with warnings.catch_warnings(action="error"):
        got = run(quantized_dense(bias), np.array([[5, 7]], np.int8), CODES)
    assert got.tolist() == [[(1.25 + 1) * 8 - 1, (-2.5 - 2) * 8 - 1]]


def test_a_bias_of_another_scale_gets_a_warning_and_keeps_its_meaning(run):
    with pytest.warns(UserWarning, match="input scale x weight scale") as caught:
        got = run(quantized_dense(nn.constant([1, -2], quantization=Quantization(1))), np.int8([[5, 7]]), CODES)
    assert caught[0].filename == __file__
    assert got.tolist() == [[17, -37]]


def test_numbers_meet_quantized_tensors_as_real_values(run):
    def build(x):
        shifted = nn.add(nn.where(x > 1.2, x, -1), -20, quantization=Quantization(0.25, 100))
        return shifted.dequantize()

    assert run(build, np.array([3, 5, 6, 9], np.uint8), CODES).tolist() == [-21, -21, -18.5, -17]


def test_a_threshold_is_exact_however_small_the_scale(run):
    assert run(lambda x: x > 0, np.int8([-1, 0, 1]), Quantization(1e-4)).tolist() == [False, False, True]


def test_one_model_takes_every_value_of_a_named_size():
    x = nn.input("x", ["batch", "length", 2])
    y = nn.concatenate([x, x[:, ::2]], 1).reshape(x.shape[0] * 2, -1)
    assert x.shape == ("batch", "length", 2)
    model = ulna.load(nn.graph({"y": y}), threads=1)
    for array in (normal(1, 3, 2), normal(3, 4, 2)):
        want = np.concatenate([array, array[:, ::2]], 1).reshape(len(array) * 2, -1)
        np.testing.assert_array_equal(model.run(array)["y"], want)


def test_inputs_keep_their_order_and_constants_are_copies():
    first, unused, second = (nn.input(name, [2]) for name in ("first", "unused", "second"))
    offsets = np.zeros(2, np.float32)
    y = second - first + offsets
    offsets += 1
    model = ulna.load(nn.graph(y), backends=["reference"])
    assert [spec.name for spec in model.inputs] == ["first", "second"]
    assert model.run({"first": [1, 2], "second": [5, 5]})["output"].tolist() == [4, 3]
    listed = ulna.load(nn.graph(y, [unused, second, first]), backends=["reference"])
    assert [spec.name for spec in listed.inputs] == ["unused", "second", "first"]


MISTAKES = {
    "do not broadcast": lambda x: x + np.ones(5),
    "cannot combine": lambda x: x + x.astype("int32"),
    "cannot hold": lambda x: x.astype("int32") * 0.5,
    "expected numbers": lambda x: x + "one",
    "cannot reshape": lambda x: x.reshape(5, -1),
    "cannot be interpreted as an integer": lambda x: x.reshape(1.5, -1),
    "do not lie within": lambda x: x[2],
    "too many indices": lambda x: x[0, 0, 0, 0, 0],
    "use `take`": lambda x: x[[0, 1]],
    "no axis 4": lambda x: x.sum(4),
    "more than 8 axes": lambda x: x[None, None, None, None, None],
    "no truth value": lambda x: x if x > 0 else -x,
    "NumPy cannot take it": lambda x: np.asarray(x),
    "do not fit an input": lambda x: nn.conv(x, normal(4, 3, 3, 5)),
    "must be positive": lambda x: nn.max_pool(x, 2, strides=0),
    "none of 'valid', 'same'": lambda x: nn.conv(x, KERNEL, padding="full"),
    "4 pairs": lambda x: nn.pad(x, [(1, 1), (1, 1), (1, 1)]),
    "needs `quantization=`": lambda x: x.quantize("int8", CODES) * 2,
    "needs a quantized input": lambda x: nn.exp(x, quantization=CODES),
    "cannot be of type": lambda x: x.astype(object),
    "not a ulna.Quantization": lambda x: x.quantize("int8", 0.5),
    "the size 'typo'": lambda x: nn.graph(nn.broadcast_to(x, ["typo", 2, 4, 6, 4])),
    "distinct names": lambda x: nn.graph(x + nn.input("x", [4])),
    "neither an input nor computed": lambda x: nn.graph(x, []),
    "dict of tensors": lambda x: nn.graph([x]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_reported_at_its_line(message):
    with pytest.raises(ulna.ModelError, match=re.escape(message)) as caught:
        MISTAKES[message](nn.input("x", X.shape))
    assert caught.traceback[1].frame.code.raw is MISTAKES[message].__code__


def test_a_layer_is_named_after_its_line():
    line = inspect.currentframe().f_lineno + 1
    y = nn.take(X, nn.input("index", [], "int32"), axis=0)
    model = ulna.load(nn.graph(y), backends=["reference"])
    assert [(entry.layer, entry.operator) for entry in model.placement] == [(f"test_builder.py:{line}", "take")]
    with pytest.raises(ulna.InputError, match=f"test_builder.py:{line}"):
        model.run(np.int32(2))


def test_importing_ulna_leaves_the_builder_for_later():
    program = "import sys, ulna; assert 'ulna.ops' not in sys.modules; assert ulna.builder.input"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_manual_lists_every_name():
    assert [name for name in nn.__all__ if not re.search(rf"`{name}[`(]", MANUAL)] == []


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)), names)
    np.testing.assert_allclose(names["probabilities"].sum(1), [1, 1, 1], rtol=1e-5)
