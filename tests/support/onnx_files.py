"""Small ONNX models from their text form, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime

import ulna
from ulna.formats.external import ExternalFiles

BACKENDS = [["reference"], ["cpu", "reference"]]


def build(inputs, body, outputs="y", opset=18, functions="", **initializers):
    """`inputs` are declared as in ONNX's text form. Outputs get no type, so that none can be copied from the file."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} model ({inputs}) => ({outputs}) {{ {body} }} {functions}")
    for name, data in initializers.items():
        array = np.asarray(data, np.float32 if np.asarray(data).dtype == np.float64 else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def noise(*shape, dtype=np.float32, seed=0):
    generator = np.random.default_rng([seed, *shape])
    if np.dtype(dtype).kind == "f":
        return generator.standard_normal(shape).astype(dtype)
    if np.dtype(dtype).kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    return generator.integers(max(limits.min, -128), min(limits.max, 255), shape, dtype, endpoint=True)


def oracle(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feed: dict(zip([info.name for info in model.graph.output], session.run(None, feed), strict=True))


def assert_matches(model, *feeds, backends=("reference",), steps=0):
    """A feed gives inputs by name, and symbols their sizes. What it leaves out is noise."""
    loaded, expected = ulna.load(model.SerializeToString(), backends=backends), oracle(model)
    for feed in feeds or [{}]:
        inputs = {
            spec.name: np.asarray(feed[spec.name], spec.dtype)
            if spec.name in feed
            else noise(*(feed.get(n, n) for n in spec.shape), dtype=spec.dtype, seed=seed)
            for seed, spec in enumerate(loaded.inputs)
        }
        results = loaded.run(inputs)
        for name, want in expected(inputs).items():
            assert (results[name].dtype, results[name].shape) == (want.dtype, want.shape)
            tolerance = {"rtol": 1e-4, "atol": 1e-4} if want.dtype.kind == "f" else {"rtol": 0, "atol": steps}
            np.testing.assert_allclose(results[name].astype(float), want.astype(float), **tolerance)
    return loaded


def imported(model, **shapes):
    return ulna.formats.importer("onnx").read(
        memoryview(model.SerializeToString()), shapes=shapes, signature=None, external=ExternalFiles(None)
    )


def operators(model, **shapes):
    return [node.operator.name for node in imported(model, **shapes).nodes]
