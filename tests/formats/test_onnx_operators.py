"""Each family of ONNX operators against ONNX Runtime, with the attributes and old opsets that change a meaning."""

import numpy as np
import pytest

from support.onnx_files import BACKENDS, assert_matches, build, imported, noise, operators

IMAGE = "float[2,4,5,7] x"
CODES = "uint8[1,4,6,6] x"
SCALES = {"xs": 0.05, "xz": np.uint8(120), "ys": 0.31, "yz": np.uint8(100)}


def case(inputs, body, outputs="y", opset=18, **initializers):
    name = f"{opset} {' '.join(body.split())[:70]}"
    return pytest.param(lambda: build(inputs, body, outputs, opset, **initializers), id=name)


def recurrent(name, gates, attributes, directions=1):
    states = {"h": noise(directions, 2, 3)} | ({"c": noise(directions, 2, 3, seed=1)} if name == "LSTM" else {})
    weights = {"w": noise(directions, gates * 3, 4), "r": noise(directions, gates * 3, 3)}
    body = f"y, last = {name} <hidden_size=3, {attributes}> (x, w, r, b, n, {', '.join(states)})"
    return case(
        "float[5,2,4] x", body, "y, last", b=noise(directions, gates * 6), n=np.int32([5, 3]), **weights | states
    )


CASES = [
    case(IMAGE, "y = Conv <group=2, strides=[2,1], pads=[1,0,2,1]> (x, w, b)", w=noise(6, 2, 3, 2), b=noise(6)),
    case(IMAGE, 'y = Conv <auto_pad="SAME_LOWER", strides=[2,2]> (x, w)', w=noise(3, 4, 2, 4)),
    case(IMAGE, "y = ConvTranspose <group=2, strides=[2,3], output_padding=[1,2]> (x, w)", w=noise(4, 3, 3, 2)),
    case(IMAGE, 'y = ConvTranspose <auto_pad="SAME_LOWER", strides=[2,2]> (x, w)', w=noise(4, 3, 3, 3)),
    case(IMAGE, "y = ConvTranspose <output_shape=[10,14], strides=[2,2]> (x, w)", w=noise(4, 3, 3, 3)),
    case("float[4,3] x", "y = Gemm <transA=1, alpha=0.5, beta=2.0> (x, w, c)", w=noise(4, 5), c=noise(3, 1)),
    case("float[3,4] x", "y = Gemm <transB=1> (x, w, c)", opset=7, w=noise(5, 4), c=noise(1, 5)),
    case("float[2,3,4] x", 'y = Einsum <equation="...ij,kj,k->...ki"> (x, w, v)', w=noise(5, 4), v=noise(5)),
    case("float[3,3,4] x", 'y = Einsum <equation="iij,ja"> (x, w)', w=noise(4, 2)),
    case("float[2,3,3] x", "y = Det (x)"),
    case(IMAGE, "y, i = MaxPool <kernel_shape=[2,3], pads=[1,1,0,1], strides=[2,2], ceil_mode=1> (x)", "y, i"),
    case(IMAGE, "y, i = MaxPool <kernel_shape=[2,2], storage_order=1> (x)", "y, i"),
    case(
        IMAGE,
        "p, i = MaxPool <kernel_shape=[1,3], strides=[1,2]> (x)"
        "y = MaxUnpool <kernel_shape=[1,3], strides=[1,2]> (p, i)",
    ),
    case(IMAGE, "y = AveragePool <kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1> (x)", opset=19),
    case(IMAGE, "y = LpPool <kernel_shape=[2,2], p=3> (x)"),
    case("float[1,8,9] x", "y = Col2Im <strides=[2,1], pads=[1,0,0,0]> (x, s, k)", s=[5, 4], k=[2, 2]),
    case(IMAGE, "y = BatchNormalization (x, a, b, a, v)", a=noise(4), b=noise(4, seed=1), v=noise(4) ** 2),
    case(IMAGE, "y = InstanceNormalization (x, a, a)", a=noise(4)),
    case(IMAGE, "y = GroupNormalization <num_groups=2> (x, a, a)", opset=21, a=noise(4)),
    case(IMAGE, "y, m, d = LayerNormalization <axis=2> (x, a)", "y, m, d", a=noise(5, 7)),
    case(IMAGE, "y = LRN <size=3, alpha=0.5> (x)"),
    case(IMAGE, "y = Softmax (x) z = LogSoftmax <axis=2> (x) h = Hardmax (x)", "y, z, h", opset=11),
    case(IMAGE, "y = ReduceLogSumExp <axes=[-1,1], keepdims=0> (x) z = ReduceL2 (x)", "y, z", opset=13),
    case(IMAGE, "y, i = TopK <k=2, axis=1> (x) z = ArgMin <axis=-2, keepdims=0> (x)", "y, i, z", opset=9),
    case(IMAGE, "y = Slice (x, s, e, a, t)", s=[-100, 5], e=[-200, -100], a=[1, -1], t=[-1, -2]),
    case(IMAGE, "y = Slice <starts=[1], ends=[1000], axes=[2]> (x)", opset=9),
    case(IMAGE, 'y = Pad <mode="reflect", pads=[0,0,2,1,0,0,1,0]> (x)', opset=10),
    case(f"{IMAGE}, float v", "y = Pad (x, p, v, a)", p=[2, -1, -2, 3], a=[-1, 1]),
    case(IMAGE, "y, z = Split <axis=-1, num_outputs=2> (x)", "y, z"),
    case(IMAGE, 'd = DepthToSpace <blocksize=2, mode="CRD"> (x) y = SpaceToDepth <blocksize=2> (d)'),
    case(IMAGE, "y = Clip <min=-0.5> (x)", opset=10),
    case(IMAGE, "y = Clip (x, a, b)", a=1.0, b=-1.0),
    case("int64[9] x", "y = Clip (x, a, b)", a=2**60 + 1, b=2**62),
    case(IMAGE, "y = Pow (x, e) z = Shrink <bias=0.3> (x) t = Trilu <upper=0> (x, e)", "y, z, t", e=3),
    case(IMAGE, "y = Gather <axis=2> (x, i) z = Gather <axis=-1> (x, j)", "y, z", i=[[-1, 2]], j=-2),
    case(IMAGE, 'y = ScatterND <reduction="add"> (x, i, u)', i=[[1, -1, 0], [1, 3, 0]], u=noise(2, 7)),
    case("int8[90] x", "y, i, j, n = Unique <sorted=0> (x)", "y, i, j, n"),
    case(IMAGE, 'y = Upsample <mode="linear", scales=[1.0,1.0,2.0,1.5]> (x)', opset=7),
    case(IMAGE, "y = Resize (x, s)", opset=10, s=[1, 1, 0.6, 0.6]),
    case(
        IMAGE, 'y = Resize <mode="linear", coordinate_transformation_mode="align_corners"> (x, , s)', s=[1, 1, 0.7, 1.7]
    ),
    case(IMAGE, 'y = Resize <mode="cubic", axes=[3,2]> (x, , , s)', s=[9, 4]),
    case(f"{IMAGE}, float[2,3,3,2] g", 'y = GridSample <padding_mode="reflection"> (x, g)'),
    case(f"{IMAGE}, float[2,3,3,2] g", 'y = GridSample <mode="bicubic", align_corners=1> (x, g)'),
    case(
        IMAGE, "y = RoiAlign <output_height=2, output_width=3> (x, r, i)", r=[[0.5, 1, 6, 4.5], [2, 0, 9, 3]], i=[1, 0]
    ),
    case(
        f"{IMAGE}, float[2,24,3,5] o, float[2,12,3,5] m",
        "y = DeformConv <group=2, offset_group=2, strides=[2,1], pads=[1,1,1,1], dilations=[1,2]> (x, w, o, b, m)",
        opset=19,
        w=noise(6, 2, 2, 3),
        b=noise(6),
    ),
    case("float[2,12,1] x", "f = DFT <onesided=1> (x) y = DFT <inverse=1> (f, n)", n=9),
    case("float[2,40,1] x", "w = HannWindow (n) y = STFT (x, s, w)", n=16, s=5),
    recurrent("RNN", 1, 'direction="reverse", activations=["Relu"]'),
    recurrent("GRU", 3, 'direction="bidirectional", linear_before_reset=1', 2),
    recurrent(
        "LSTM", 4, 'activations=["HardSigmoid","Tanh","Softsign"], activation_alpha=[0.3], activation_beta=[0.4]'
    ),
    recurrent("LSTM", 4, "input_forget=1, clip=0.7"),
    case(
        IMAGE,
        "q = QuantizeLinear (x, s, z) y = DequantizeLinear (q, s, z)",
        "q, y",
        s=noise(4) ** 2,
        z=np.int8([0, 5, -9, 1]),
    ),
    case("", "y = QuantizeLinear (x, s)", x=[0.5, 1.5, 2.5, -1, 300], s=1.0),
    case(f"{CODES}, float s, uint8 z", "y = DequantizeLinear (x, s, z)"),
    case(
        CODES,
        "y = QLinearConv <pads=[1,1,1,1]> (x, xs, xz, w, ws, wz, ys, yz, b)",
        w=noise(5, 4, 3, 3, dtype=np.uint8),
        ws=np.linspace(0.001, 0.004, 5),
        wz=np.uint8([128] * 5),
        b=noise(5, dtype=np.int32),
        **SCALES,
    ),
    case(
        f"{CODES}, uint8 z",
        "y = ConvInteger <pads=[1,0,1,1]> (x, w, z, xz)",
        w=noise(3, 4, 2, 2, dtype=np.uint8),
        **SCALES,
    ),
    case(CODES, "y = QLinearMatMul (x, xs, xz, w, ws, yz, ys, yz)", w=noise(6, 3, dtype=np.uint8), ws=0.004, **SCALES),
    case(
        IMAGE,
        "q, s, z = DynamicQuantizeLinear (x) y = MatMulInteger (q, w, z, wz)",
        w=noise(7, 3, dtype=np.uint8),
        wz=np.uint8([3, 128, 200]),
    ),
    case(
        IMAGE,
        "y = com.microsoft.DynamicQuantizeMatMul (x, w, s, z, b)",
        w=noise(7, 3, dtype=np.uint8),
        s=[0.01, 0.02, 0.03],
        z=np.uint8([3, 128, 200]),
        b=noise(3),
    ),
    case(
        "uint8[3,6] x",
        "y = com.microsoft.QGemm <transB=1, alpha=0.5> (x, xs, xz, w, ws, yz, b, ys, yz)",
        w=noise(4, 6, dtype=np.uint8),
        ws=0.004,
        b=noise(4, dtype=np.int32),
        **SCALES,
    ),
    case(IMAGE, "y = com.microsoft.FastGelu (x, b) z = com.microsoft.QuickGelu (x)", "y, z", b=noise(7)),
]


@pytest.mark.parametrize("model", CASES)
def test_operator_equals_onnx_runtime(model):
    assert_matches(model())


@pytest.mark.parametrize(
    "call",
    [
        "QLinearAdd (x, xs, xz, x, ys, yz, ys, yz)",
        "QLinearMul (x, xs, xz, x, xs, yz, ys, yz)",
        "QLinearSigmoid (x, xs, xz, unit, zero)",
        "QLinearLeakyRelu <alpha=0.2> (x, xs, xz, xs, yz)",
        "QLinearSoftmax <axis=1, opset=13> (x, xs, xz, unit, zero)",
        "QLinearGlobalAveragePool <channels_last=1> (x, xs, xz, xs, yz)",
        "QLinearAveragePool <kernel_shape=[3,3]> (x, xs, xz, xs, yz)",
        "QLinearConcat <axis=1> (ys, yz, x, xs, xz, x, ys, yz)",
    ],
)
def test_qlinear_operator_is_within_a_step_of_onnx_runtime(call):
    """ONNX Runtime folds the scales in another order for each processor, so a tie may fall either way."""
    assert_matches(build(CODES, f"y = com.microsoft.{call}", unit=1 / 256, zero=np.uint8(0), **SCALES), steps=1)


@pytest.mark.parametrize("backends", BACKENDS)
def test_scales_that_arrive_at_run_time_are_operands(backends):
    inputs = f"{CODES}, float xs, uint8 xz, float ys, uint8 yz"
    weights = {"w": noise(6, 3, dtype=np.uint8), "ws": 0.004, "wz": np.uint8(128)}
    model = build(inputs, "y = QLinearMatMul (x, xs, xz, w, ws, wz, ys, yz)", **weights)
    assert "Deferred" not in operators(model)
    assert_matches(model, SCALES, SCALES | {"xs": 0.02, "xz": 7}, backends=backends)


def test_dequantized_weights_keep_their_codes():
    body = "d = DequantizeLinear <axis=0> (w, s) y = Conv (x, d)"
    graph = imported(build(IMAGE, body, w=noise(2, 4, 3, 3, dtype=np.int8), s=[0.1, 0.2]))
    (convolution,) = (node for node in graph.nodes if node.operator.name == "Convolution")
    (codes,) = convolution.inputs[1].producer.inputs
    assert (codes.data.dtype, codes.shape, codes.element.quantization.axis) == (np.int8, (2, 3, 3, 4), 0)
