"""ONNX's weights of a few bits, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import ulna
from support.onnx_files import assert_matches, build, imported, noise, oracle
from ulna.passes import optimize


def layers(model):
    return [node.operator.name for node in optimize(imported(model)).nodes]


def scales(*shape):
    return noise(*shape) / 16


def octets(*shape):
    return noise(*shape, dtype=np.uint8)


def nibbles(*shape, signed):
    return (octets(*shape).astype(int) % 16 - 8 * signed).astype(ml_dtypes.int4 if signed else ml_dtypes.uint4)


def block_product(bits=4, attributes="", inputs="", **initializers):
    body = f"y = com.microsoft.MatMulNBits<K=80, N=7, bits={bits}, block_size=32{attributes}>(x, w, s{inputs})"
    return build("float[2, n, 80] x", body, **{"w": octets(7, 3, 4 * bits), "s": scales(21)} | initializers)


@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(4, None), (4, octets(14)), (4, 8 + noise(7, 3)), (8, None), (8, octets(7, 3)), (2, None), (2, octets(7, 1))],
)
def test_block_products(bits, zero_points):
    if zero_points is None:
        assert_matches(block_product(bits), {"n": 3})
    else:
        assert_matches(block_product(bits, inputs=', z, "", b', z=zero_points, b=noise(7)), {"n": 3})


def test_only_accuracy_level_4_rounds_the_input():
    for level in range(5):
        (node,) = imported(block_product(attributes=f", accuracy_level={level}")).nodes
        assert node.operator.rounds_input == (level == 4)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (block_product(attributes=", weight_prepacked=1"), "weight_prepacked"),
        (block_product(3), "bits 3"),
        (block_product(inputs=', "", g', g=np.arange(80, dtype=np.int32) % 3), "g_idx"),
        (block_product(s=scales(20)), "the scales"),
        (block_product(inputs=", z", z=octets(13)), "the zero points"),
        (build("float[4] x", "y = QuantizeLinear(x, s, z)", opset=21, s=1.0, z=nibbles(signed=True)), "int4"),
        (build("float[4] x", "y = Identity(w)", opset=21, w=nibbles(4, signed=False)), "output cannot be int4"),
    ],
)
def test_refusals_name_their_cause(model, message):
    with pytest.raises(ulna.Error, match=message):
        ulna.load(model.SerializeToString())


def bitsandbytes(depth, kind, transposed=1):
    attributes = f"K={depth}, N=5, block_size=32, quant_type={kind}, transB={transposed}"
    weights = {"w": octets(-(-depth * 5 // 2)), "s": noise(-(-depth * 5 // 32))}
    return build("float[n, m] x", f"y = com.microsoft.MatMulBnb4<{attributes}>(x, w, s)", **weights)


@pytest.mark.parametrize(("depth", "kind"), [(64, 0), (40, 1), (21, 1)])
def test_bitsandbytes_products(depth, kind):
    assert_matches(bitsandbytes(depth, kind), {"n": 3, "m": depth})
    assert layers(bitsandbytes(depth, kind)) == ["Dense" if depth % 8 else "BlockDense"]


def test_a_bitsandbytes_matrix_that_is_not_transposed():
    """ONNX Runtime's own kernel ignores the attribute, so it gives the matrix the other way round."""
    matrix = oracle(bitsandbytes(32, 1))({"x": np.eye(32, dtype=np.float32)})["y"].T
    model = ulna.load(bitsandbytes(32, 1, transposed=0).SerializeToString(), backends=["reference"])
    np.testing.assert_allclose(model.run(noise(3, 5))["y"], noise(3, 5) @ matrix, atol=1e-5)


@pytest.mark.parametrize(
    ("attributes", "table", "scale_shape", "zero_points"),
    [
        ("bits=4", octets(9, 24), (9, 3), octets(9, 2)),
        ("bits=8", octets(9, 40), (9, 3), None),
        ("bits=4", nibbles(9, 40, signed=False), (9, 3), None),
        ("gather_axis=1, quantize_axis=0", nibbles(32, 9, signed=True), (2, 9), nibbles(2, 9, signed=True)),
        ("quantize_axis=2", nibbles(9, 2, 32, signed=True), (9, 2, 2), None),
    ],
)
def test_gathers(attributes, table, scale_shape, zero_points):
    given = {} if zero_points is None else {"z": zero_points}
    body = f"y = com.microsoft.GatherBlockQuantized<block_size=16, {attributes}>({', '.join(['w, i, s', *given])})"
    model = build("int64[2, 3] i", body, opset=21, w=table, s=scales(*scale_shape), **given)
    assert_matches(model, {"i": [[0, 8, -1], [3, 9, -10]]})
    assert ("BlockGather" in layers(model)) == (table.ndim == 2)


@pytest.mark.parametrize(
    ("attributes", "reader", "codes", "scale_shape", "expected"),
    [
        ("axis=0, block_size=16", "MatMul(x, v)", nibbles(40, 6, signed=True), (3, 6), ["BlockDense"]),
        ("axis=0, block_size=16", "Gemm(x, v, b)", nibbles(40, 6, signed=False), (3, 6), ["BlockDense"]),
        ("axis=1, block_size=32", "Gemm<transB=1>(x, v)", octets(6, 40), (6, 2), ["BlockDense"]),
        ("axis=1", "MatMul(x, v)", nibbles(40, 6, signed=True), (6,), ["BlockDense"]),
        ("axis=1, block_size=8", "Gather(v, i)", nibbles(6, 40, signed=True), (6, 5), ["BlockGather"]),
        ("axis=0, block_size=5", "MatMul(x, v)", nibbles(40, 6, signed=True), (8, 6), ["Dense"]),
        ("axis=1, block_size=8", "Add(x, v)", nibbles(2, 40, signed=True), (2, 5), ["Binary"]),
    ],
)
def test_dequantized_weights_stay_packed(attributes, reader, codes, scale_shape, expected):
    weights = {"w": codes, "s": scales(*scale_shape), "z": np.resize(codes, scale_shape), "b": noise(6)}
    body = f"v = DequantizeLinear<{attributes}>(w, s, z) y = {reader}"
    model = build("float[2, 40] x, int64[2] i", body, opset=21, **weights)
    assert_matches(model, {"i": [5, -2]})
    assert layers(model) == expected


def test_an_embedding_of_bytes_is_not_expanded():
    weights = {"w": octets(1024, 70), "s": scales(1024) ** 2 + 0.01, "z": octets(1024)}
    model = build("int64[3] i", "v = DequantizeLinear<axis=0>(w, s, z) y = Gather(v, i)", **weights)
    assert_matches(model, {"i": [0, -1, 77]}, backends=["cpu"])
    assert layers(model) == ["BlockGather"]


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tied_embedding_shares_the_layout_of_its_product(is_tied):
    table = noise(1101, 72)
    head = table.T.copy()
    head[-1, -1] += not is_tied
    model = build("int64[n] i", "e = Gather(t, i) y = MatMul(e, h)", t=table / 4, h=head / 4)
    assert_matches(model, {"i": [1100]}, {"i": [2, 7]}, {"i": [3, -1, 0, 5, 5, 6, 7]}, backends=["cpu"])
    assert layers(model) == (["BlockGather", "BlockDense"] if is_tied else ["Gather", "Dense"])


@pytest.mark.parametrize("scale_shape", [(2,), (2, 20)])
def test_quantized_lstm(scale_shape):
    """ONNX Runtime rounds the inputs of both products to 8 bits."""
    weights = {"w": noise(2, 6, 20, dtype=np.int8) // 2, "r": noise(2, 5, 20, dtype=np.int8) // 2, "b": noise(2, 40)}
    weights |= {"s": np.abs(scales(*scale_shape)) / 8, "z": np.zeros(scale_shape, np.int8)}
    attributes = 'direction="bidirectional", hidden_size=5'
    body = f'y, h, c = com.microsoft.DynamicQuantizeLSTM<{attributes}>(x, w, r, b, "", "", "", "", s, z, s, z)'
    model, feed = build("float[4, 2, 6] x", body, "y, h, c", **weights), {"x": noise(4, 2, 6)}
    results = ulna.load(model.SerializeToString(), backends=["reference"]).run(feed)
    for name, expected in oracle(model)(feed).items():
        np.testing.assert_allclose(results[name], expected, atol=0.02)
