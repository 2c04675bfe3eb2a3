"""Ulna as a delegate inside LiteRT's own Interpreter."""

import ai_edge_litert
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

import ulna
from support.cases import all_cases, control, recurrent
from support.tflite_files import Layer, Subgraph, Tensor, build, constant, litert, pack, write
from ulna.compat.tflite import delegate, load_delegate


def delegated(data, made=None, **settings):
    interpreter = Interpreter(
        model_content=data,
        experimental_delegates=[made or delegate(data, settings)],
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    return interpreter


def run(interpreter, inputs):
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], inputs[detail["name"]])
    interpreter.invoke()
    return {detail["name"]: interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()}


def partitions(interpreter):
    return sum(detail["op_name"] == "DELEGATE" for detail in interpreter._get_ops_details())


def sandwich(factor=3, last="ADD"):
    """Two parts that share float16 weights, around a layer on strings, which only LiteRT can run."""
    x, weights, scaled, y = (Tensor("float32", (3,), name=name) for name in ("x", "weights", "scaled", "y"))
    same, numbers = Tensor("bool", (3,)), Tensor("float32", (3,))
    indices, picked = Tensor("int32", (3,)), Tensor("string", (3,))
    words = Tensor("string", (2,), data=np.frombuffer(np.int32([2, 16, 17, 18]).tobytes() + b"ab", np.uint8))
    letter = Tensor("string", (1,), data=np.frombuffer(np.int32([1, 12, 13]).tobytes() + b"b", np.uint8))
    layers = [
        Layer("DEQUANTIZE", [constant([factor, 1, 2], "float16")], [weights]),
        Layer("MUL", [x, weights], [scaled]),
        Layer("CAST", [scaled], [indices]),
        Layer("GATHER", [words, indices], [picked]),
        Layer("EQUAL", [picked, letter], [same]),
        Layer("CAST", [same], [numbers]),
        Layer(last, [numbers, weights], [y]),
    ]
    return pack(build(Subgraph(layers)))


@pytest.mark.parametrize(
    "case", [*all_cases()[::40], *list(recurrent.cases())[::6], *control.cases()], ids=lambda case: case.name
)
def test_matches_litert_alone(case):
    data, inputs = case.model(), case.feed()
    oracle, interpreter = litert(data), delegated(data, backends="CpuRef")
    for _ in range(2):
        case.assert_matches(run(interpreter, inputs), oracle(inputs))


def test_litert_keeps_what_ulna_lacks():
    interpreter = delegated(sandwich())
    assert partitions(interpreter) == 2
    assert run(interpreter, {"x": np.float32([0.5, 0, 0.5])})["y"].tolist() == [4, 1, 3]
    with pytest.raises(RuntimeError, match=r"(?s)fallback is disabled.*GATHER.*EQUAL"):
        delegated(sandwich(), **{"disable-tflite-runtime-fallback": True})


def test_litert_keeps_custom_operators():
    x, doubled = (Tensor("float32", (16, 1), name=name) for name in ("x", "doubled"))
    spectrum, y = (Tensor("float32", (1, 3, 5), name=name) for name in ("spectrum", "y"))
    settings = bytes(flexbuffers.Dumps({"window_size": 8, "stride": 4, "magnitude_squared": True}))
    custom = Layer("AudioSpectrogram", [doubled], [spectrum], custom_options=settings)
    data = write(Layer("ADD", [x, x], [doubled]), custom, Layer("NEG", [spectrum], [y]))
    interpreter, inputs = delegated(data), {"x": np.arange(16, dtype=np.float32).reshape(16, 1)}
    assert partitions(interpreter) == 2
    assert np.array_equal(run(interpreter, inputs)["y"], litert(data)(inputs)["y"])


def test_inputs_can_be_resized_and_a_delegate_shared():
    x = Tensor("int32", (1, 2), name="x")
    data = write(Layer("MUL", [x, constant([2, 3], "int32")], [Tensor("int32", (1, 2), name="y")]))
    shared = delegate(data)
    one, other = delegated(data, shared), delegated(data, shared)
    other.resize_tensor_input(0, [2, 2])
    other.allocate_tensors()
    assert run(other, {"x": np.int32([[1, 2], [3, 4]])})["y"].tolist() == [[2, 6], [6, 12]]
    assert run(one, {"x": np.int32([[5, 6]])})["y"].tolist() == [[10, 18]]
    assert partitions(one) == partitions(other) == 1


def test_state_lives_in_litert_and_is_reset_there():
    case = next(case for case in recurrent.cases() if any(t and t.is_variable for t in case.layers[0].inputs))
    interpreter, inputs = delegated(case.model()), case.feed()
    first, second = repr(run(interpreter, inputs)), repr(run(interpreter, inputs))
    interpreter.reset_all_variables()
    assert partitions(interpreter) == 1
    assert repr(run(interpreter, inputs)) == first != second


def test_a_failing_run_raises():
    indices = Tensor("int32", (1,), name="i")
    interpreter = delegated(write(Layer("GATHER", [constant([1, 2], "float32"), indices], [Tensor("float32", (1,))])))
    with pytest.raises(RuntimeError, match="Ulna: "):
        run(interpreter, {"i": np.int32([2])})


@pytest.mark.parametrize("change", [{"factor": 4}, {"last": "SUB"}])
def test_another_model_is_noticed(change):
    with pytest.raises(RuntimeError, match="another model"):
        delegated(sandwich(), delegate(sandwich(**change)))


def test_an_untested_litert_is_refused(monkeypatch):
    monkeypatch.setattr(ai_edge_litert, "__version__", "9.0.0")
    with pytest.raises(ulna.UnsupportedError, match=r"not tested with ai_edge_litert 9\.0\.0"):
        delegated(sandwich())


def test_a_delegate_needs_its_model():
    with pytest.raises(ValueError, match=r"delegate\(model, options\)"):
        delegated(sandwich(), load_delegate("libarmnnDelegate.so"))
    with pytest.raises(ValueError, match="cannot read"):
        delegate("no such model.tflite")


def test_the_graph_is_drawn_with_names_as_text(tmp_path):
    data = write(Layer("NEG", [Tensor("float32", (2,), name='a"|{b}')], [Tensor("float32", (2,))]))
    delegate(data, {"serialize-to-dot": tmp_path / "graph.dot"})
    dot = (tmp_path / "graph.dot").read_text()
    assert r"LayerName : a\"\|\{b\}\l" in dot
    assert r"LayerType : NEG\lBackendID : CpuAcc\l" in dot


def test_a_real_model_equals_load(real_models):
    path = real_models / "tiny_kws_int8.tflite"
    inputs = {"input_1": np.random.default_rng(0).integers(-128, 128, (1, 49, 10, 1), np.int8)}
    interpreter = Interpreter(str(path), experimental_delegates=[delegate(path)])
    interpreter.allocate_tensors()
    assert partitions(interpreter) == 1
    assert repr(run(interpreter, inputs)) == repr(ulna.load(path).run(inputs))
