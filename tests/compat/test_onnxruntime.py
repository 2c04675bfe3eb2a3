"""The same client code on ONNX Runtime and on Ulna's InferenceSession."""

import json
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from support.onnx_files import build
from ulna.compat import onnxruntime as drop_in

X = np.float32([[1, -2], [3, 4]])
FEED = {"x": X, "w": -X}


def model():
    built = build("float[N,2] x, float[?,2] w", "y = Add(x, k) z = Relu(w)", "y, float[M,2] z", k=[1.0, 2.0])
    onnx.helper.set_model_props(built, {"names": "{0: 'cat'}"})
    return built.SerializeToString()


def start(module, **settings):
    options = module.SessionOptions()
    options.log_severity_level = 4
    for name, value in settings.items():
        setattr(options, name, value)
    return module.InferenceSession(model(), options, providers=["CPUExecutionProvider"])


def describing(module):
    session = start(module)
    arguments = [(each.name, each.type, each.shape) for each in session.get_inputs() + session.get_outputs()]
    metadata = session.get_modelmeta()
    return arguments, metadata.custom_metadata_map, metadata.graph_name, metadata.version, module.get_device()


def running(module):
    level, mode = module.GraphOptimizationLevel.ORT_ENABLE_BASIC, module.ExecutionMode.ORT_SEQUENTIAL
    session = start(module, intra_op_num_threads=1, graph_optimization_level=level, execution_mode=mode)
    other_sizes = {"x": [[1, 2]], "w": X.repeat(2, 0).T.copy().T}
    return session.run(None, FEED), session.run(["z", "y"], other_sizes, module.RunOptions()), session.run([], FEED)


def preferring_a_gpu(module):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = module.InferenceSession(model(), providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    return session.get_providers(), "CPUExecutionProvider" in module.get_available_providers()


def binding(module):
    session, target = start(module), np.zeros_like(X)
    bound = session.io_binding()
    bound.bind_cpu_input("x", X)
    bound.bind_ortvalue_input("w", value := module.OrtValue.ortvalue_from_numpy(-X))
    bound.bind_output("y")
    bound.bind_output("z", "cpu", 0, np.float32, target.shape, target.ctypes.data)
    session.run_with_iobinding(bound)
    return bound.copy_outputs_to_cpu(), target, value.shape(), value.data_type()


def giving_one_name_two_sizes(module):
    data = build("float[N,2] x, float[N,2] w", "y = Concat<axis=0>(x, w)").SerializeToString()
    return module.InferenceSession(data).run(None, {"x": X, "w": X[:1]})


def leaving_the_rank_open(module):
    session = module.InferenceSession(build("float[] x", "y = Neg(x)").SerializeToString())
    return session.get_inputs()[0].shape, session.run(None, {"x": X}), session.run(None, {"x": X[0]})


def fixing_a_size(module, x=X):
    options = module.SessionOptions()
    options.add_free_dimension_override_by_name("N", 2)
    session = module.InferenceSession(model(), options)
    return session.get_inputs()[0].shape, session.run(None, {"x": x, "w": X})


def saving_and_profiling(module):
    session = start(module, optimized_model_filepath="saved.onnx", enable_profiling=True)
    session.run(None, FEED)
    events = json.loads(Path(session.end_profiling()).read_text())
    runs = [event["ph"] for event in events if event["name"] == "model_run"]
    return runs, module.InferenceSession(Path("saved.onnx")).run(None, FEED)


CLIENTS = [describing, running, preferring_a_gpu, binding, giving_one_name_two_sizes, leaving_the_rank_open]


@pytest.mark.parametrize("client", [*CLIENTS, fixing_a_size, saving_and_profiling])
def test_a_client_sees_what_it_sees_on_onnx_runtime(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert repr(client(drop_in)) == repr(client(onnxruntime))


MISTAKES = {
    "missing file": lambda module: module.InferenceSession("no such model.onnx"),
    "not a model": lambda module: module.InferenceSession(__file__),
    "not a source": lambda module: module.InferenceSession(3),
    "unknown operator": lambda module: module.InferenceSession(
        build("float[1] x", "y = local.Mine(x)").SerializeToString()
    ),
    "missing input": lambda module: start(module).run(None, {"x": X}),
    "extra input": lambda module: start(module).run(None, FEED | {"v": X}),
    "wrong type": lambda module: start(module).run(None, FEED | {"x": X.astype(float)}),
    "wrong shape": lambda module: start(module).run(None, FEED | {"x": X[:, :1]}),
    "unknown output": lambda module: start(module).run(["v"], FEED),
    "misspelt option": lambda module: start(module, threads=1),
    "not the fixed size": lambda module: fixing_a_size(module, X[:1]),
    "custom library": lambda module: module.SessionOptions().register_custom_ops_library("libno_such_library.so"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_what_it_raises_on_onnx_runtime(mistake):
    def raised(module):
        with pytest.raises(Exception, match=r".") as caught:
            MISTAKES[mistake](module)
        return [kind.__name__ for kind in caught.type.__mro__]

    assert raised(drop_in) == raised(onnxruntime)


def test_options_that_would_change_results_are_not_ignored_in_silence():
    options = drop_in.SessionOptions()
    with pytest.warns(UserWarning, match="lower precision"):
        options.add_session_config_entry("mlas.enable_gemm_fastmath_arm64_bfloat16", "1")
    with pytest.raises(drop_in.Fail, match="initializers"):
        options.add_initializer("k", drop_in.OrtValue.ortvalue_from_numpy(X[0]))


@pytest.mark.parametrize("module", [onnxruntime, drop_in])
def test_an_initializer_may_be_overridden(module):
    session = module.InferenceSession(build("float[2] x, float[2] k", "y = Add(x, k)", k=X[0]).SerializeToString())
    assert [argument.name for argument in session.get_overridable_initializers()] == ["k"]
    for feed, k in (({}, X[0]), ({"k": X[1]}, X[1]), ({"k": -X[1]}, -X[1]), ({}, X[0])):
        np.testing.assert_array_equal(session.run(None, {"x": X[0]} | feed)[0], X[0] + k)


@pytest.mark.parametrize("module", [onnxruntime, drop_in])
def test_run_async_reports_results_and_failures(module):
    session, answers = start(module, intra_op_num_threads=2), queue.Queue()
    session.run_async(["z"], FEED, lambda *answer: answers.put(answer), 7)
    np.testing.assert_equal(answers.get(timeout=30), ([np.maximum(-X, 0)], 7, ""))
    session.run_async(None, FEED | {"x": X[:, :1].copy()}, lambda *answer: answers.put(answer), None)
    outputs, _, problem = answers.get(timeout=30)
    assert problem and not outputs


@pytest.mark.parametrize("module", [onnxruntime, drop_in])
def test_what_libraries_ask_of_sessions_and_values(module, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model())
    assert (module.InferenceSession(path)._model_path, start(module)._model_path) == (str(path), None)
    assert module.get_build_info().startswith("ORT Build Info")
    value = module.OrtValue.ortvalue_from_numpy(X)
    assert np.shares_memory(np.asarray(value), X) and not np.shares_memory(np.array(value), X)
    np.testing.assert_array_equal(np.asarray(value, np.float64), X.astype(np.float64), strict=True)
