"""One network for each way in which PyArmNN adds a layer, with its result in plain NumPy.

`ann` is a parameter so that the table can be checked against PyArmNN itself.
"""

import numpy as np

RANDOM = np.random.RandomState(0)
X, IMAGE, MATRIX = (RANDOM.randn(*shape).astype(np.float32) for shape in [(2, 4), (1, 4, 4, 3), (4, 3)])
PLANES = np.ascontiguousarray(IMAGE.transpose(0, 3, 1, 2))
KERNELS = RANDOM.randn(2, 3, 3, 3).astype(np.float32)
PATCHES = np.lib.stride_tricks.sliding_window_view(IMAGE, (3, 3), (1, 2))
"""[batch, row, column, channel, y, x]"""


def info(ann, array):
    types = {"float32": ann.DataType_Float32, "int32": ann.DataType_Signed32, "bool": ann.DataType_Boolean}
    return ann.TensorInfo(ann.TensorShape(array.shape), types[array.dtype.name])


def const(ann, array):
    return ann.ConstTensor(info(ann, array), array.copy())


def described(ann, layer, *arguments, **fields):
    descriptor = getattr(ann, f"{layer}Descriptor")(*arguments)
    for name, value in fields.items():
        setattr(descriptor, f"m_{name}", value)
    return descriptor


def load(ann, network, backend="CpuRef", options=None):
    runtime = ann.IRuntime(ann.CreationOptions())
    options = options or ann.OptimizerOptions()
    runtime.LoadNetwork(ann.Optimize(network, [ann.BackendId(backend)], runtime.GetDeviceSpec(), options)[0])
    return runtime


def run(ann, runtime, inputs, input_ids=range(9), output_ids=(0,)):
    sources = [(id, runtime.GetInputTensorInfo(0, id)) for id in input_ids[: len(inputs)]]
    outputs = ann.make_output_tensors([(id, runtime.GetOutputTensorInfo(0, id)) for id in output_ids])
    runtime.EnqueueWorkload(0, ann.make_input_tensors(sources, [array.copy() for array in inputs]), outputs)
    return ann.workload_tensors_to_ndarray(outputs)


def one_layer(ann, type, arguments, inputs, results=()):
    """Without `results`, the layer's outputs are given no info."""
    network = ann.INetwork()
    layer = getattr(network, f"Add{type}Layer")(*arguments, "layer")
    for id, array in enumerate(inputs):
        slot = network.AddInputLayer(id).GetOutputSlot(0)
        slot.SetTensorInfo(info(ann, array))
        slot.Connect(layer.GetInputSlot(id))
    for id in range(layer.GetNumOutputSlots()):
        if results:
            layer.GetOutputSlot(id).SetTensorInfo(info(ann, results[id]))
        layer.GetOutputSlot(id).Connect(network.AddOutputLayer(id).GetInputSlot(0))
    return network


def layers(ann):
    """The type, its descriptor's fields (None if it has none) and constants, its inputs, and its results."""
    last, steps = {"DataLayout": ann.DataLayout_NHWC}, {"StrideX": 1, "StrideY": 1}
    ones, indices = np.ones(3, np.float32), np.int32([3, 0])
    depthwise = np.einsum("nhwcyx,mcyx->nhwcm", PATCHES, KERNELS).reshape(1, 2, 2, 6)
    blocks = IMAGE.reshape(1, 2, 2, 2, 2, 3)
    for type, function in {"Addition": np.add, "Division": np.divide, "Minimum": np.minimum}.items():
        yield type, None, [], [X, X[::-1]], [function(X, X[::-1])]
    yield "Prelu", None, [], [X, X[:1]], [np.where(X < 0, X * X[:1], X)]
    yield "Floor", None, [], [X], [np.floor(X)]
    yield "Constant", None, [X], [], [X]
    yield "Activation", {"Function": ann.ActivationFunction_BoundedReLu, "A": 1, "B": -0.5}, [], [X], [X.clip(-0.5, 1)]
    yield "Activation", {}, [], [X], [1 / (1 + np.exp(-X))]
    yield "ArgMinMax", {}, [], [X], [X.argmin(1).astype(np.int32)]
    yield "ElementwiseUnary", {"Operation": ann.UnaryOperation_Exp}, [], [X], [np.exp(X)]
    yield "Gather", {}, [], [MATRIX, indices], [MATRIX[indices]]
    yield "Softmax", {"Beta": 2}, [], [X], [np.exp(2 * X) / np.exp(2 * X).sum(1, keepdims=True)]
    yield "Mean", {"Axis": [1, 2]}, [], [IMAGE], [IMAGE.mean((1, 2))]
    yield "Pad", {"PadList": [(1, 0), (0, 2)], "PadValue": 7}, [], [X], [np.pad(X, [(1, 0), (0, 2)], constant_values=7)]
    yield "Permute", {"DimMappings": ann.PermutationVector((0, 2, 3, 1))}, [], [IMAGE], [PLANES]
    yield "Reshape", {"TargetShape": ann.TensorShape((4, 2))}, [], [X], [X.reshape(4, 2)]
    yield "Slice", {"Begin": [1, 1], "Size": [1, 2]}, [], [X], [X[1:, 1:3]]
    yield "StridedSlice", {"Begin": [1, 0], "End": [2, 0], "Stride": [1, 2], "EndMask": 2}, [], [X], [X[1:, ::2]]
    stacking = {"Axis": 1, "NumInputs": 2, "InputShape": ann.TensorShape(X.shape)}
    yield "Stack", stacking, [], [X, -X], [np.stack([X, -X], 1)]
    yield "Resize", {"TargetHeight": 8, "TargetWidth": 4}, [], [PLANES], [PLANES.repeat(2, 2)]
    yield "SpaceToDepth", {"BlockSize": 2}, [], [IMAGE], [blocks.transpose(0, 1, 3, 2, 4, 5).reshape(1, 2, 2, 12)]
    batches = blocks.transpose(2, 4, 0, 1, 3, 5).reshape(4, 2, 2, 3)
    yield "SpaceToBatchNd", {"BlockShape": [2, 2]} | last, [], [IMAGE], [batches]
    yield "BatchToSpaceNd", {"BlockShape": [2, 2]} | last, [], [batches], [IMAGE]
    yield "Pooling2d", {"PoolWidth": 3, "PoolHeight": 3} | steps | last, [], [IMAGE], [PATCHES.max((4, 5))]
    yield "L2Normalization", {}, [], [PLANES], [PLANES / np.linalg.norm(PLANES, axis=1, keepdims=True)]
    standard = (PLANES - PLANES.mean((2, 3), keepdims=True)) / PLANES.std((2, 3), keepdims=True)
    yield "InstanceNormalization", {"Beta": 2}, [], [PLANES], [standard + 2]
    yield "Normalization", {"NormSize": 1, "Alpha": 1, "Beta": 1, "K": 2}, [], [PLANES], [PLANES / (2 + PLANES**2)]
    statistics = [ones, 4 * ones, 5 * ones, 3 * ones]
    yield "BatchNormalization", {"Eps": 0} | last, statistics, [IMAGE], [(IMAGE - 1) / 2 * 3 + 5]
    yield "FullyConnected", {"BiasEnabled": True}, [MATRIX, ones], [X], [X @ MATRIX + 1]
    yield "Convolution2d", steps, [KERNELS], [PLANES], [np.einsum("nhwcyx,ocyx->nohw", PATCHES, KERNELS)]
    yield "DepthwiseConvolution2d", steps | last, [KERNELS], [IMAGE], [depthwise]
    yield "DepthwiseConvolution2d", steps | last, [KERNELS[:1]], [IMAGE], [depthwise[..., ::2]]
    spread = np.einsum("c,oyxc->yxo", IMAGE[0, 0, 0], KERNELS)[None]
    yield "TransposeConvolution2d", steps | last, [KERNELS], [IMAGE[:, :1, :1]], [spread]


def later_layers(ann):
    """Those that PyArmNN 20.08 lacks, or cannot run."""
    modern = KERNELS[..., :1, :].transpose(2, 3, 1, 0).reshape(1, 1, 3, 6)
    rows = np.lib.stride_tricks.sliding_window_view(IMAGE, 3, 2)
    depthwise = np.einsum("nhwcx,mcx->nhwcm", rows, KERNELS[:, :, 0]).reshape(1, 4, 2, 6)
    yield "DepthwiseConvolution2d", {"DataLayout": ann.DataLayout_NHWC}, [modern], [IMAGE], [depthwise]
    yield "FullyConnected", {"BiasEnabled": True}, [], [X, MATRIX, MATRIX[0]], [X @ MATRIX + MATRIX[0]]
    yield "Convolution3d", {}, [], [IMAGE[None], MATRIX.T[None, None, None]], [IMAGE[None] @ MATRIX.T]
    yield "Comparison", {"Operation": ann.ComparisonOperation_Less}, [], [X, -X], [X < -X]
    yield "LogicalBinary", {}, [], [X > 0, X < 1], [(X > 0) & (X < 1)]
    yield "Transpose", {"DimMappings": ann.PermutationVector((0, 3, 1, 2))}, [], [IMAGE], [PLANES]
    yield "ChannelShuffle", {"NumGroups": 2, "Axis": 1}, [], [X], [X[:, [0, 2, 1, 3]]]
    yield "Reduce", {"vAxis": [0], "ReduceOperation": ann.ReduceOperation_Max}, [], [X], [X.max(0)]
    mirror = {"PadList": [(0, 0), (2, 1)], "PaddingMode": ann.PaddingMode_Reflect}
    yield "Pad", mirror, [], [X], [np.pad(X, [(0, 0), (2, 1)], "reflect")]
    yield "Pooling3d", {}, [], [PLANES[None]], [PLANES.max().reshape(1, 1, 1, 1, 1)]
    yield "LogSoftmax", {}, [], [X], [X - np.log(np.exp(X).sum(1, keepdims=True))]
    yield "Shape", None, [], [X], [np.int32([2, 4])]
    yield "Rank", None, [], [X], [np.int32([2])]


def check(ann, type, fields, constants, inputs, results, declared=True):
    arguments = [*([] if fields is None else [described(ann, type, **fields)]), *(const(ann, c) for c in constants)]
    if constants and len(constants) == 1 and "Convolution" in type:
        arguments.append(None)
    network = one_layer(ann, type, arguments, inputs, results if declared else ())
    for got, want in zip(run(ann, load(ann, network), inputs, output_ids=range(len(results))), results, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
