"""Arm NN's layers on networks that never were a file, in each real type and both layouts, against NumPy."""

import numpy as np
import pytest

import ulna
from ulna.formats.armnn import translate
from ulna.formats.armnn.network import ArmnnLayer, Network, TensorInfo, element

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-32, 32, (2, 4, 2, 4)) / 16  # NHWC, and exact in every type.
FLOAT = element("float32", [0], 0)
STATISTICS = {"Mean": [0, 1, -1, 0], "Variance": [1, 2, 3, 4], "Beta": [0, 0.5, 1, 0], "Gamma": [1, -1, 0.5, 2]}
MEAN, VARIANCE, BETA, GAMMA = map(np.array, STATISTICS.values())
LOCAL = {"NormMethodType": "LocalBrightness", "NormSize": 9, "Alpha": 0.5, "Beta": 0.75, "K": 2}
SAMPLING = {"AlignCorners": False, "HalfPixelCenters": True}
BLOCKS = X.reshape(2, 2, 2, 1, 2, 4)

SPATIAL = [
    ("BatchNormalization", {"Eps": 0.5}, (X - MEAN) / np.sqrt(VARIANCE + 0.5) * GAMMA + BETA),
    (
        "InstanceNormalization",
        {"Gamma": 0.5, "Beta": 1, "Eps": 0.1},
        (X - X.mean((1, 2), keepdims=True)) / np.sqrt(X.var((1, 2), keepdims=True) + 0.1) / 2 + 1,
    ),
    ("L2Normalization", {"Eps": 4}, X / np.sqrt(np.maximum((X * X).sum(3, keepdims=True), 4))),
    ("Normalization", LOCAL | {"NormChannelType": "Across"}, X / (2 + (X * X).sum(3, keepdims=True) / 2) ** 0.75),
    ("Normalization", LOCAL | {"NormChannelType": "Within"}, X / (2 + (X * X).sum((1, 2), keepdims=True) / 2) ** 0.75),
    ("Resize", SAMPLING | {"Method": "Bilinear", "TargetHeight": 2, "TargetWidth": 1}, BLOCKS.mean((2, 4))),
    ("Resize", SAMPLING | {"Method": "NearestNeighbor", "TargetHeight": 2, "TargetWidth": 2}, X[:, 1::2]),
    ("SpaceToDepth", {"BlockSize": 2}, BLOCKS.transpose(0, 1, 3, 2, 4, 5).reshape(2, 2, 1, 16)),
    ("SpaceToBatchNd", {"BlockShape": (2, 1), "PadList": ((0, 0), (0, 0))}, np.concatenate([X[:, ::2], X[:, 1::2]])),
    (
        "BatchToSpaceNd",
        {"BlockShape": (1, 2), "Crops": ((1, 0), (0, 0))},
        X.transpose(1, 2, 0, 3).reshape(1, 4, 4, 4)[:, 1:],
    ),
]
OTHERS = [
    ("Softmax", {"Beta": 2, "Axis": 1}, np.exp(2 * X) / np.exp(2 * X).sum(1, keepdims=True)),
    ("LogSoftmax", {"Beta": 0.5, "Axis": -2}, X / 2 - np.log(np.exp(X / 2).sum(2, keepdims=True))),
    ("Reduce", {"ReduceOperation": "Prod", "vAxis": (-2,), "KeepDims": False}, X.prod(2)),
    ("Reduce", {"ReduceOperation": "Min", "vAxis": (), "KeepDims": True}, X.min(keepdims=True)),
    ("Mean", {"Axis": (3, 0), "KeepDims": False}, X.mean((0, 3))),
    ("ChannelShuffle", {"NumGroups": 2, "Axis": 1}, X[:, [0, 2, 1, 3]]),
    ("Tile", {"Multiples": (1, 2, 1, 3)}, np.tile(X, (1, 2, 1, 3))),
    ("BroadcastTo", {"BroadcastToShape": (3, *X.shape)}, np.stack([X] * 3)),
    ("Stack", {"Axis": 2}, X[:, :, None]),
    ("FakeQuantization", {"Min": -1, "Max": 255 / 16 - 1}, np.maximum(X, -1)),
]
TYPES = {  # The input's type, the output's, and how far the result may be from the truth.
    "float32": (FLOAT, FLOAT, 1e-5),
    "float16": (element("float16", [0], 0), element("float16", [0], 0), 4e-3),
    "bfloat16": (element("bfloat16", [0], 0), element("bfloat16", [0], 0), 3e-2),
    "uint8": (element("uint8", [1 / 16], 100), element("uint8", [0.04], 128), 0.0201),
    "int8": (element("int8", [1 / 16], -9), element("int8", [0.04], 3), 0.0201),
    "int16": (element("int16", [1 / 256], 0), element("int16", [0.001], 0), 6e-4),
}


def check(type, descriptor, x, want, dtype):
    source, result, tolerance = TYPES[dtype]
    members = {name: (FLOAT, np.float32(values)) for name, values in STATISTICS.items()}
    layers = [
        ArmnnLayer("Input", "x", {"BindingId": 0}, {}, (), (), (TensorInfo(source, x.shape),)),
        ArmnnLayer(type, "layer", descriptor, members, ((0, 0),), (None,), (TensorInfo(result, None),)),
        ArmnnLayer("Output", "y", {"BindingId": 0}, {}, ((1, 0),), (None,), ()),
    ]
    model = ulna.load(translate(Network(dict(enumerate(layers)), [0], [2]), {}), backends=["reference"])
    got = model.run(model.inputs[0].quantize(x))["y"]
    assert (got.dtype.name, got.shape) == (dtype, want.shape)
    np.testing.assert_allclose(model.outputs[0].dequantize(got), want, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("layout", "order"), [("NHWC", (0, 1, 2, 3)), ("NCHW", (0, 3, 1, 2))])
@pytest.mark.parametrize(("type", "descriptor", "want"), SPATIAL, ids=[row[0] for row in SPATIAL])
def test_layers_with_a_layout(type, descriptor, want, layout, order, dtype):
    check(type, descriptor | {"DataLayout": layout}, X.transpose(order), want.transpose(order), dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("type", "descriptor", "want"), OTHERS, ids=[row[0] for row in OTHERS])
def test_other_layers(type, descriptor, want, dtype):
    check(type, descriptor, X, want, dtype)
