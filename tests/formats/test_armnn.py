"""The .armnn importer, on files of the tests' own making, against NumPy and hand-computed values."""

import numpy as np
import pytest

import ulna
from support import REFUSALS
from support.armnn_files import Connection, Network, byte, info, real, tensor, uint, uints
from ulna.formats.armnn import schema
from ulna.formats.armnn.layers import MAPPINGS

NHWC, NCHW = byte(0), byte(1)
NO, YES = byte(0), byte(1)
RANDOM = np.random.default_rng(0)
both_backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def run(data, inputs, backend="reference", **options):
    return ulna.load(data, backends=[backend], threads=1, **options).run(inputs)


def single(type, source, result, *fields, old=False):
    network = Network(old=old)
    return network.pack(network.add(type, [network.input(source)], [result], *fields))


def test_every_layer_that_arm_nn_runs_has_a_mapping():
    retired = {"Abs", "Rsqrt", "Equal", "Greater", "Merger", "ResizeBilinear"}
    assert set(schema.LAYER_TYPES.values()) - retired - set(MAPPINGS) == {
        "Input",
        "Output",
        "Merge",
        "Switch",
        "StandIn",
    }


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "int8", "int16", "int32", "int64", "bool"])
@pytest.mark.parametrize(("type", "axes"), [("Permute", (0, 3, 1, 2)), ("Transpose", (0, 2, 3, 1))])
def test_permute_says_where_axes_go_and_transpose_where_they_come_from(type, axes, dtype):
    x = RANDOM.integers(0, 2 if dtype == "bool" else 99, (2, 3, 4, 5)).astype(dtype)
    want = x.transpose(axes)
    data = single(type, info(x.shape, dtype), info(want.shape, dtype), [uints(0, 2, 3, 1)])
    np.testing.assert_array_equal(run(data, x)["y"], want, strict=True)


@both_backends
@pytest.mark.parametrize(("dtype", "offset"), [("uint8", 10), ("int8", -10), ("int16", 0), ("float32", 0)])
def test_the_pad_value_is_a_stored_code(dtype, offset, backend):
    x = np.array([[1, 2], [3, 4]], dtype)
    data = single(
        "Pad", info((2, 2), dtype, 0.5, offset), info((3, 4), dtype, 0.5, offset), [uints(1, 0, 0, 2), real(7)]
    )
    assert run(data, x, backend)["y"].tolist() == [[7, 7, 7, 7], [1, 2, 7, 7], [3, 4, 7, 7]]


@pytest.mark.parametrize(("mode", "want"), [(1, [3, 2, 1, 2, 3, 2]), (2, [2, 1, 1, 2, 3, 3])])
def test_mirrored_padding(mode, want):
    data = single("Pad", info([3]), info([6]), [uints(2, 1), real(0), byte(mode)])
    assert run(data, [1, 2, 3])["y"].tolist() == want


@both_backends
@pytest.mark.parametrize(("operation", "want"), [(1, [-2, -6, -8]), (2, [-2, 6, 22]), (4, [-18, -42, -128])])
def test_a_unary_layer_changes_scale_and_offset(operation, want, backend):
    """The file numbers Rsqrt 1, Sqrt 2 and Neg 4. The inputs stand for 1, 4 and 16."""
    data = single("ElementwiseUnary", info([3], "uint8", 0.5, 100), info([3], "int8", 1 / 8, -10), [byte(operation)])
    assert run(data, np.uint8([102, 108, 132]), backend)["y"].tolist() == want


@pytest.mark.parametrize(
    ("function", "a", "b", "meaning"),
    [
        (1, 2, 0.5, lambda x: 2 * np.tanh(x / 2)),
        (2, 2, 3, lambda x: 2 * x + 3),
        (4, 1, -0.5, lambda x: x.clip(-0.5, 1)),
        (5, 0, 0, lambda x: np.log1p(np.exp(x))),
    ],
)
def test_the_parameters_of_activations(function, a, b, meaning):
    x = np.float32([-2, -0.25, 0.5, 3])
    data = single("Activation", info([4]), info([4]), [byte(function), real(a), real(b)])
    np.testing.assert_allclose(run(data, x)["y"], meaning(x), rtol=1e-6)


def test_floor_division_of_newer_files():
    network = Network()
    inputs = [network.input(info([2], "int32")), network.constant([2], "int32")]
    data = network.pack(network.add("ElementwiseBinary", inputs, [info([2], "int32")], [byte(8)]))
    assert run(data, [7, -7])["y"].tolist() == [3, -4]


@pytest.mark.parametrize(
    ("result", "want"), [(info([4], "uint8", 0.5, 9), [0, 1, 3, 255]), (info([4], "int32"), [-2, 0, 2, 300])]
)
def test_a_cast_ignores_scales_and_rounds_only_to_a_quantized_type(result, want):
    assert run(single("Cast", info([4]), result), [-2.5, 0.5, 2.5, 300])["y"].tolist() == want


@both_backends
@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("layout", [NHWC, NCHW])
def test_depthwise_weights_in_both_conventions(old, layout, backend):
    x, weights = normal(1, 3, 2, 2), normal(2, 3, 2, 2)  # NCHW, and [multiplier, channels, height, width].
    want = np.einsum("ncij,mcij->ncm", x, weights).reshape(1, 6, 1, 1)
    if layout == NHWC:
        x, want = x.transpose(0, 2, 3, 1), want.transpose(0, 2, 3, 1)
    network = Network(old=old)
    inputs, fields = [network.input(info(x.shape))], [[*[None] * 4, uint(1), uint(1), None, None, NO, layout]]
    if old:
        fields.append(tensor(weights))
    else:
        inputs.append(network.constant(weights.transpose(2, 3, 1, 0).reshape(1, 2, 2, 6)))
    data = network.pack(network.add("DepthwiseConvolution2d", inputs, [info(want.shape)], *fields))
    np.testing.assert_allclose(run(data, x, backend)["y"], want, atol=1e-5)


def test_an_old_file_keeps_its_other_constants_as_they_are():
    network, values = Network(old=True), normal(2, 3, 4, 5)
    magnitudes = network.add("Abs", [network.input(info([5]))], [info([5])])
    data = network.pack(network.add("Addition", [magnitudes, network.constant(values)], [info(values.shape)]))
    np.testing.assert_array_equal(run(data, [-1] * 5)["y"], values + 1)


def dense(bias_scale):
    network = Network()
    weights = network.constant([[1, 2], [3, -4]], "int8", scale=[0.25, 0.5], axis=1)
    inputs = [
        network.input(info([1, 2], "int8", 0.5, 3)),
        weights,
        network.constant([8, -8], "int32", scale=bias_scale),
    ]
    return network.pack(network.add("FullyConnected", inputs, [info([1, 2], "int8", 0.125, -1)], [YES, NO]))


@both_backends
@pytest.mark.parametrize(("scale", "bias"), [([0.125, 0.25], [1, -2]), (0.5, [4, -4])])
def test_a_bias_means_what_its_scale_says(scale, bias, backend):
    got = run(dense(scale), np.int8([[5, 7]]), backend)["y"]
    assert got.tolist() == [[(1.75 + bias[0]) * 8 - 1, (-3 + bias[1]) * 8 - 1]]


def test_a_transposed_convolution_takes_its_size_from_its_output():
    descriptor = [*[None] * 4, uint(2), uint(1), NO, NHWC]
    data = single("TransposeConvolution2d", info([1, 1, 2, 1]), info([1, 1, 4, 1]), descriptor, tensor([[[[3]]]]))
    assert run(data, [[[[1], [2]]]])["y"].ravel().tolist() == [3, 0, 6, 0]


@pytest.mark.parametrize(("method", "want"), [(0, [1, 3, 4.5]), (1, [1.5, 3, 4.5])])
def test_an_average_counts_declared_padding_but_no_overhang(method, want):
    descriptor = [byte(1), uint(1), None, None, None, uint(3), uint(1), uint(2), uint(1), byte(1), byte(method), NCHW]
    x = np.float32([1, 2, 3, 4, 5]).reshape(1, 1, 1, 5)
    data = single("Pooling2d", info(x.shape), info([1, 1, 1, 3]), descriptor)
    assert run(data, x)["y"].ravel().tolist() == want


@pytest.mark.parametrize(("width", "want"), [(0, 3), (2, 1.5), (99, 3)])
def test_strides_of_zero_pool_once(width, want):
    descriptor = [byte(1), *[None] * 4, uint(width), uint(1), uint(0), uint(0), None, None, NCHW]
    data = single("Pooling2d", info([1, 1, 1, 5]), info([1, 1, 1, 1]), descriptor)
    assert run(data, [[[[1, 2, 3, 4, 5]]]])["y"].item() == want


def test_strided_slice_honours_ellipsis_and_new_axis():
    x = normal(2, 3, 4)
    lists = [np.int32(numbers) for numbers in ([0, 0, 3], [0, 0, 0], [1, 1, -2])]
    data = single(
        "StridedSlice", info(x.shape), info([2, 3, 1, 2]), [*lists, None, None, None, np.int32(1), np.int32(2)]
    )
    np.testing.assert_array_equal(run(data, x)["y"], x[..., None, 3:0:-2])


def origins(*rows):
    return [None, uint(len(rows)), uint(len(rows[0])), tuple([uints(*row)] for row in rows)]


def test_views_go_by_their_origins():
    network, x = Network(), normal(4, 6)
    corners = [(2, 3), (0, 0), (0, 3), (2, 0)]
    views = [origins(*corners), ([uints(2, 3)],) * 4]
    parts = network.add("Splitter", [network.input(info(x.shape))], [info([2, 3])] * 4, views)
    moved = origins((0, 0), (2, 3), (2, 0), (0, 3))
    data = network.pack(network.add("Concat", parts, [info(x.shape)], moved))
    np.testing.assert_array_equal(run(data, x)["y"], np.roll(x, (2, 3), (0, 1)))


def test_the_adjoint_is_the_adjugate_even_of_a_singular_matrix():
    network = Network()
    inputs = [network.input(info([2, 2, 2])), network.constant([np.eye(2)])]
    data = network.pack(network.add("BatchMatMul", inputs, [info([2, 2, 2])], [NO, NO, YES]))
    got = run(data, [[[1, 2], [3, 4]], [[1, 2], [2, 4]]])["y"]
    np.testing.assert_allclose(got, [[[4, -2], [-3, 1]], [[4, -2], [-2, 1]]], atol=1e-5)


@pytest.mark.parametrize(("function", "from_data", "want"), [(2, YES, [1, -18, -7]), (0, NO, [0, 20, 10])])
def test_scatter(function, from_data, want):
    network = Network()
    start = network.constant([1, 2, 3]) if from_data else network.constant([3], "int32")
    inputs = [start, network.constant([[2], [1]], "int32"), network.input(info([2]))]
    data = network.pack(network.add("ScatterNd", inputs, [info([3])], [byte(function), from_data]))
    assert run(data, [10, 20])["y"].tolist() == want


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_step(x, hidden, cell, weights, recurrent, biases):
    i, f, c, o = (x @ w.T + hidden @ r.T + b for w, r, b in zip(weights, recurrent, biases, strict=True))
    cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(c)
    return sigmoid(o) * np.tanh(cell), cell


def test_the_quantized_lstm_has_its_cell_state_first():
    weights, recurrent = RANDOM.integers(0, 256, (4, 2, 3)), RANDOM.integers(0, 256, (4, 2, 2))
    biases = RANDOM.integers(-9000, 9000, (4, 2))
    members = [tensor(w, "uint8", scale=0.01, offset=100) for w in (*weights, *recurrent)]
    members += [tensor(b, "int32", scale=0.01 / 128) for b in biases]
    network, cell_type, hidden_type = Network(), info([1, 2], "int16", 2**-11), info([1, 2], "uint8", 2**-7, 128)
    types = {"x": info([1, 3], "uint8", 2**-7, 128), "cell": cell_type, "hidden": hidden_type}
    inputs = [network.input(type, name) for name, type in types.items()]
    data = network.pack(*network.add("QuantizedLstm", inputs, [cell_type, hidden_type], members))
    got = run(data, {"x": [[0, 192, 160]], "cell": [[1024, -2048]], "hidden": [[64, 192]]})
    states = np.array([[-1, 0.5, 0.25]]), np.array([[-0.5, 0.5]]), np.array([[0.5, -1]])
    hidden, cell = lstm_step(*states, (weights - 100) * 0.01, (recurrent - 100) * 0.01, biases * 0.01 / 128)
    np.testing.assert_allclose(got["y"], cell * 2**11, atol=0.51)
    np.testing.assert_allclose(got["y1"], hidden * 128 + 128, atol=0.51)


def test_the_sequence_lstm_writes_its_states():
    weights, recurrent, biases, x = normal(4, 2, 3), normal(4, 2, 2), normal(4, 2), normal(1, 4, 3)
    members = [*weights[1:], *recurrent[1:], *biases[1:], weights[0], recurrent[0]]
    network, state = Network(), info([1, 2])
    inputs = [network.input(info(x.shape)), network.constant([[0.5, 0]]), network.constant([[0, -1]])]
    fields = [uint(4), None, None, NO], [*map(tensor, members), None, tensor(biases[0])]
    data = network.pack(*network.add("UnidirectionalSequenceLstm", inputs, [state, state, info([1, 4, 2])], *fields))
    hidden, cell = np.array([[0.5, 0]]), np.array([[0, -1]])
    for step in range(4):
        hidden, cell = lstm_step(x[:, step], hidden, cell, weights, recurrent, biases)
    got = run(data, x)
    np.testing.assert_allclose([got["y"], got["y1"], got["y2"][:, -1]], [hidden, cell, hidden], atol=1e-5)


def reversal():
    network = Network()
    inputs = [network.input(info([2, 2])), network.input(info([1], "int32"), "axes")]
    reversed = network.add("ReverseV2", inputs, [info([2, 2])])
    return network.pack(network.add("Addition", [reversed, network.constant([10])], [info([2, 2])]))


def test_axes_may_arrive_at_run_time(tmp_path):
    ulna.save(reversal(), tmp_path / "once.ulna")
    ulna.save(tmp_path / "once.ulna", tmp_path / "twice.ulna")
    for source in (reversal(), reversal(), tmp_path / "twice.ulna"):  # The second comes from the cache.
        model = ulna.load(source, backends=["reference"])
        assert model.run({"x": [[1, 2], [3, 4]], "axes": [0]})["y"].tolist() == [[13, 14], [11, 12]]
        assert model.run({"x": [[1, 2], [3, 4]], "axes": [-1]})["y"].tolist() == [[12, 11], [14, 13]]


def test_a_scalar_has_the_declared_shape():
    scalar = [*info([1]), uint(2)]
    assert run(single("Mean", info([4]), info([1]), [uints()]), [1, 2, 3, 6])["y"].tolist() == [3]
    assert run(single("Mean", info([4]), scalar, [uints()]), [1, 2, 3, 6])["y"].tolist() == 3


def test_an_input_slot_may_override_the_shape():
    network = Network()
    y = network.add("Abs", [network.input(info([4]))], [info([2, 2])])
    network.layers[-1][1][0][3][0].extend([YES, info([2, 2])])
    assert run(network.pack(y), [1, -2, 3, -4])["y"].tolist() == [[1, 2], [3, 4]]


def test_another_batch():
    assert run(dense(0.5), np.int8([[5, 7]] * 3), shapes={"x": [3, 2]})["y"].tolist() == [[45, -57]] * 3


@pytest.mark.parametrize("old", [False, True])
def test_inputs_are_in_the_listed_order_and_told_apart_by_binding_id(old):
    network = Network(old=old)
    inputs = [network.input(info([1]), name) for name in ("", "a", "a")]
    network.ids["Input"].reverse()
    model = ulna.load(network.pack(*inputs), backends=["reference"])
    assert [spec.name for spec in model.inputs] == ["a_9", "a_8", "input_7"]


def test_every_unsupported_layer_is_reported():
    network = Network()
    first = network.add("StandIn", [network.input(info([1]))], [info([1])], name="first")
    with pytest.raises(ulna.UnsupportedError, match=r"(?s)first.*second"):
        ulna.load(network.pack(network.add("StandIn", [first], [info([1])], name="second")))


@pytest.mark.parametrize(
    ("source", "result", "message"),
    [
        (Connection(5), info([2]), "does not exist"),
        (Connection(0, 1), info([2]), "does not exist"),
        (Connection(1), info([2]), "cycle"),
        (Connection(0), info([3]), "the network says"),
        (Connection(0), info([2], "int32"), "cannot turn"),
    ],
)
def test_an_inconsistent_network_is_refused(source, result, message):
    network = Network()
    network.input(info([2]))
    with pytest.raises(ulna.ModelError, match=message):
        ulna.load(network.pack(network.add("Abs", [source], [result])))


def test_damage_gives_no_stray_exception():
    data, refused = dense(0.5), 0
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 0x81
        try:
            run(damaged, np.int8([[5, 7]]))
        except REFUSALS:
            refused += 1
    assert len(data) / 4 < refused < len(data)
