"""The PyArmNN drop-in, against NumPy, LiteRT, ONNX Runtime and values that PyArmNN 20.08 printed."""

import json

import numpy as np
import pytest

from support import ROOT, armnn_files, onnx_files
from support.pyarmnn_layers import (
    IMAGE,
    KERNELS,
    PATCHES,
    X,
    check,
    const,
    described,
    info,
    later_layers,
    layers,
    load,
    one_layer,
    run,
)
from support.tflite_files import Layer, Tensor, constant, litert, options, write
from ulna.compat import pyarmnn as ann

DIGITS = ROOT / "examples/digits.tflite"


@pytest.mark.parametrize("declared", [True, False], ids=["declared", "inferred"])
@pytest.mark.parametrize("layer", [*layers(ann), *later_layers(ann)], ids=lambda layer: layer[0])
def test_a_layer_matches_numpy(layer, declared):
    check(ann, *layer, declared)


def test_views_are_joined_and_split():
    joining = ann.CreateDescriptorForConcatenation([ann.TensorShape((2, 4)), (2, 1)], 1)
    assert joining.GetViewOrigin(1) == [0, 4]
    network = one_layer(ann, "Concat", [joining], [X, X[:, :1]])
    assert np.array_equal(run(ann, load(ann, network), [X, X[:, :1]])[0], X[:, [0, 1, 2, 3, 0]])
    splitting = ann.SplitterDescriptor(2, 2)
    for view, (start, size) in enumerate([(0, 1), (1, 3)]):
        splitting.SetViewOriginCoord(view, 1, start)
        splitting.SetViewSize(view, 0, 2)
        splitting.SetViewSize(view, 1, size)
    parts = run(ann, load(ann, one_layer(ann, "Splitter", [splitting], [X])), [X], output_ids=(0, 1))
    assert [part.tolist() for part in parts] == [X[:, :1].tolist(), X[:, 1:].tolist()]


@pytest.mark.parametrize("is_constant", [False, True])
def test_depthwise_weights_that_fit_both_layouts_are_modern_if_marked_constant(is_constant):
    shape, weights = ann.TensorShape((1, 3, 3, 3)), KERNELS[:1]
    tensor = ann.ConstTensor(ann.TensorInfo(shape, ann.DataType_Float32, 0.0, 0, is_constant), weights)
    descriptor = described(ann, "DepthwiseConvolution2d", DataLayout=ann.DataLayout_NHWC)
    (got,) = run(ann, load(ann, one_layer(ann, "DepthwiseConvolution2d", [descriptor, tensor], [IMAGE])), [IMAGE])
    want = np.einsum(f"nhwcyx,{'yxc' if is_constant else 'cyx'}->nhwc", PATCHES, weights[0])
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_an_lstm_takes_its_parameters():
    parameters, one = ann.LstmInputParams(), np.ones((1, 1), np.float32)
    for gate, bias in {"Forget": "ForgetGateBias", "Cell": "CellBias", "Output": "OutputGateBias"}.items():
        setattr(parameters, f"m_InputTo{gate}Weights", const(ann, one))
        setattr(parameters, f"m_RecurrentTo{gate}Weights", const(ann, -one))
        setattr(parameters, f"m_{bias}", const(ann, 0 * one[0]))
    inputs = [one, one, 4 * one]  # Every gate is then a half, and the candidate zero.
    network = one_layer(ann, "Lstm", [described(ann, "Lstm", ActivationFunc=4), parameters], inputs)
    _, _, cell, output = run(ann, load(ann, network), inputs, output_ids=range(4))
    assert (cell.item(), output.item()) == pytest.approx((2, np.tanh(2) / 2))


def test_a_layer_keeps_what_it_was_given():
    weights, descriptor = np.eye(4, dtype=np.float32), ann.FullyConnectedDescriptor()
    network = one_layer(ann, "FullyConnected", [descriptor, ann.ConstTensor(info(ann, weights), weights)], [X])
    weights[:], descriptor.m_BiasEnabled = 0, True
    assert np.array_equal(run(ann, load(ann, network), [X])[0], X)
    layer = network.AddSoftmaxLayer(softmaxDescriptor=ann.SoftmaxDescriptor(), name="by keyword")
    assert (layer.GetName(), network.AddFloorLayer().GetName()) == ("by keyword", "")


def parsed_digits():
    parser = ann.ITfLiteParser()
    network = parser.CreateNetworkFromBinaryFile(DIGITS)
    source = parser.GetNetworkInputBindingInfo(0, name := parser.GetSubgraphInputTensorNames(0)[0])
    result = parser.GetNetworkOutputBindingInfo(0, parser.GetSubgraphOutputTensorNames(0)[0])
    shape = tuple(source[1].GetShape())
    image = np.random.default_rng(0).uniform(0, 100, shape).astype(source[1].dtype)
    return network, source, result, {name: image}


def test_a_tflite_model_runs_is_profiled_and_drawn(tmp_path):
    network, source, result, feed = parsed_digits()
    runtime, (image,) = ann.IRuntime(ann.CreationOptions()), feed.values()
    backends = [ann.BackendId("VsiNpu"), ann.BackendId("CpuAcc"), ann.BackendId("CpuRef")]
    optimized, messages = ann.Optimize(network, backends, runtime.GetDeviceSpec(), ann.OptimizerOptions())
    optimized.SerializeToDot(tmp_path / "graph.dot")
    assert (messages, runtime.LoadNetwork(optimized)) == ((), (0, ""))
    assert (dot := (tmp_path / "graph.dot").read_text()).startswith("digraph Optimized {")
    assert "BackendID : CpuAcc" in dot

    (profiler := runtime.GetProfiler(0)).EnableProfiling(True)
    outputs = ann.make_output_tensors([result])
    for array in (image.ravel(), np.asfortranarray(image)):
        runtime.EnqueueWorkload(0, ann.make_input_tensors([source], [array]), outputs)
        (expected,) = litert(DIGITS.read_bytes())(feed).values()
        np.testing.assert_allclose(ann.workload_tensors_to_ndarray(outputs)[0], expected, atol=1e-5)
    whole, workloads = ann.get_profiling_data(profiler)
    execute = json.loads(profiler.as_json())["ArmNN"]["inference_measurements_#1"]["Execute_#2"]
    assert execute["Wall clock time_#2"]["raw"] == whole["execution_time"]
    assert len(workloads) > 1
    assert {(len(each["execution_time"]), each["backend"]) for each in workloads.values()} == {(2, "CpuAcc")}
    assert all(name in execute and name in profiler.event_log() for name in workloads)


def test_debugging_prints_each_layer(capsys):
    run(ann, load(ann, one_layer(ann, "Floor", [], [X]), options=ann.OptimizerOptions(False, True)), [X])
    line = json.loads(capsys.readouterr().out)
    assert (line["layerName"], line["shape"], line["data"]) == ("layer", [2, 4], np.floor(X).tolist())


def test_a_recurrent_layer_starts_afresh_in_each_run(tmp_path):
    x, state = Tensor("float32", (1, 1)), Tensor("float32", (1, 1), is_variable=True)
    weights = [constant(data, "float32") for data in ([[1]], [[1]], [0])]
    (path := tmp_path / "rnn.tflite").write_bytes(
        write(Layer("RNN", [x, *weights, state], [Tensor("float32", (1, 1))], options("RNN")))
    )
    runtime = load(ann, ann.ITfLiteParser().CreateNetworkFromBinaryFile(path))
    assert [run(ann, runtime, [np.float32([3])], output_ids=[5 * 256])[0].item() for _ in range(2)] == [3, 3]


def test_every_unsupported_layer_is_named(tmp_path):
    x, y, z = (Tensor("float32", (1,)) for _ in range(3))
    (path := tmp_path / "custom.tflite").write_bytes(write(Layer("First", [x], [y]), Layer("Second", [y], [z])))
    with pytest.raises(RuntimeError, match=r"(?s)First.*Second"):
        ann.ITfLiteParser().CreateNetworkFromBinaryFile(path)
    (settings := ann.TfLiteParserOptions()).m_StandInLayerForUnsupported = True
    network = ann.ITfLiteParser(settings).CreateNetworkFromBinaryFile(path)
    with pytest.raises(RuntimeError, match=r"(?s)First.*Second"):
        load(ann, network)


def test_an_onnx_model_runs(tmp_path):
    model = onnx_files.build("float[N,4] x", "y = Softmax(x)")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    for shapes, x in ((None, X[:1]), ({"x": (2, 4)}, X)):
        parser = ann.IOnnxParser()
        runtime = load(ann, parser.CreateNetworkFromBinaryFile(str(path), shapes))
        assert parser.GetNetworkOutputBindingInfo("y") == (0, info(ann, x))
        np.testing.assert_allclose(run(ann, runtime, [x])[0], onnx_files.oracle(model)({"x": x})["y"], atol=1e-6)


def test_an_armnn_file_runs(tmp_path):
    stored, described_as = armnn_files.Network(), armnn_files.info(X.shape)
    (path := tmp_path / "double.armnn").write_bytes(
        stored.pack(stored.add("Addition", [stored.input(described_as)] * 2, [described_as]))
    )
    parser = ann.IDeserializer()
    runtime = load(ann, parser.CreateNetworkFromBinary(str(path)))
    ids = [parser.GetNetworkInputBindingInfo(0, "x")[0]], [parser.GetNetworkOutputBindingInfo(0, "y")[0]]
    assert np.array_equal(run(ann, runtime, [X], *ids)[0], 2 * X)


def test_objects_print_as_in_pyarmnn():
    stored = ann.TensorInfo(ann.TensorShape((1, 49)), ann.DataType_QAsymmS8, 0.5847029, 83)
    assert list(map(str, [stored, stored.GetShape(), ann.Tensor(stored), ann.ConstTensor()])) == [
        "TensorInfo{DataType: 8, IsQuantized: 1, QuantizationScale: 0.584703, QuantizationOffset: 83, "
        "NumDimensions: 2, NumElements: 49}",
        "TensorShape{Shape(1, 49), NumDimensions: 2, NumElements: 49}",
        "Tensor{DataType: 8, NumBytes: 49, NumDimensions: 2, NumElements: 49}",
        "ConstTensor{DataType: 1, NumBytes: 0, NumDimensions: 0, NumElements: 0}",
    ]


def test_numbers_are_quantized_as_in_pyarmnn():
    numbers, codes = [0.5, 1.5, 2.5, -0.5, -2.5, 999], [1, 2, 3, -1, -3, 127]
    assert [ann.quantize(number, 1.0, 0, "int8") for number in numbers] == codes
    assert ann.quantize(np.array(numbers), 1.0, 0, "int8").tolist() == codes
    assert ann.quantize(-1, 0.02, 128, "int8") == 78
    assert ann.dequantize(3, 0.1, 1, "uint8") == 0.20000000298023224


def test_precision_hints_are_ignored_with_a_warning():
    (group := ann.BackendOptions(ann.BackendId("CpuRef"))).AddOption(ann.BackendOption("FastMathEnabled", True))
    settings = ann.OptimizerOptions(True, False, False, ann.ShapeInferenceMethod_InferAndValidate, False, [group])
    with pytest.warns(UserWarning, match="lower precision") as caught:
        load(ann, floor(), options=settings)
    assert len(caught) == 2


def floor():
    return one_layer(ann, "Floor", [], [X])


def loaded_twice(again):
    runtime = ann.IRuntime(ann.CreationOptions())
    optimized, _ = ann.Optimize(floor(), [ann.BackendId("CpuRef")], runtime.GetDeviceSpec())
    runtime.LoadNetwork(optimized)
    again(runtime, optimized)


def enqueue(inputs, output=X):
    load(ann, floor()).EnqueueWorkload(0, inputs, [(0, ann.Tensor(info(ann, output)))])


def without_a_scale():
    network = one_layer(ann, "Addition", [], [X, X])
    network.layers[1].GetOutputSlot(0).SetTensorInfo(ann.TensorInfo(X.shape, ann.DataType_QAsymmU8, 0.1))
    load(ann, network)


MISTAKES = {
    RuntimeError: {
        "cannot read": lambda: ann.ITfLiteParser().CreateNetworkFromBinaryFile("no such model.tflite"),
        "not tflite": lambda: ann.IOnnxParser().CreateNetworkFromBinaryFile(DIGITS),
        "not read a model": lambda: ann.IDeserializer().GetNetworkInputBindingInfo(0, "x"),
        "none of the preferred": lambda: load(ann, floor(), "EthosNAcc"),
        "the network says": lambda: load(ann, one_layer(ann, "Floor", [], [X], [X.T])),
        "not connected": lambda: load(ann, one_layer(ann, "Addition", [], [X])),
        "needs SetTensorInfo": without_a_scale,
        "no input slot 1": lambda: ann.INetwork().AddFloorLayer().GetInputSlot(1),
        "no network with the id 3": lambda: load(ann, floor()).EnqueueWorkload(3, [], []),
        "no tensor for the inputs": lambda: enqueue([]),
        "no input with the binding id 9": lambda: enqueue([(9, const(ann, X))]),
        "but its tensor is": lambda: enqueue([(0, const(ann, X))], X[0]),
        "has taken": lambda: loaded_twice(lambda runtime, optimized: runtime.LoadNetwork(optimized)),
        "Optimize again": lambda: loaded_twice(lambda runtime, optimized: optimized.SerializeToDot("unwritten.dot")),
        "no Caffe": ann.ICaffeParser,
    },
    ValueError: {
        "needs 8 values": lambda: ann.ConstTensor(info(ann, X), X[0]),
        "2 arrays": lambda: ann.make_input_tensors([(0, info(ann, X))], [X, X]),
        "NaN": lambda: ann.quantize(np.nan, 1, 0, "int8"),
        "cannot be 1.5": lambda: ann.TensorShape((2.0, 1.5)),
        "uint16": lambda: ann.quantize(1, 1, 0, "uint16"),
        "range of uint8": lambda: ann.dequantize(300, 1, 0, "uint8"),
        "no axis 2": lambda: ann.TensorShape((1, 2))[2],
        "PoolingAlgorithm": lambda: described(ann, "Pooling2d", PoolType=9),
    },
    TypeError: {
        "float64": lambda: ann.ConstTensor(info(ann, X), X.astype(float)),
        "NumPy array": lambda: ann.ConstTensor(info(ann, X), X.tolist()),
        "must be a PadDescriptor": lambda: ann.INetwork().AddPadLayer(ann.MeanDescriptor()),
        "takes .descriptor, name": lambda: ann.INetwork().AddPadLayer(),
    },
    AttributeError: {"no field m_Stride;": lambda: described(ann, "Pooling2d", Stride=1)},
}


@pytest.mark.parametrize(("kind", "message"), [(kind, message) for kind in MISTAKES for message in MISTAKES[kind]])
def test_a_mistake_raises_a_built_in_class(kind, message):
    with pytest.raises(kind, match=message) as caught:
        MISTAKES[kind][message]()
    assert caught.type is kind
