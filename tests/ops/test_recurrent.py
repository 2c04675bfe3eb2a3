"""What TFLite's recurrent layers cannot express, against ONNX Runtime; and state, and bad operands."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import ulna
from support.cases.recurrent import lstm
from support.tflite_files import litert
from ulna.errors import ModelError
from ulna.graph import Element, Graph, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply_many
from ulna.ops.recurrent import GRU, LSTM, RNN, SIGMOID, TANH, Operands
from ulna.ops.unary import Function, Unary

BATCH, FEATURES, UNITS = 3, 4, 9
FLOAT32 = Element(np.dtype(np.float32))
BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu"])


def onnx_runtime(operator, attributes, arrays, outputs):
    """One node, with every input a constant."""
    names = [f"input{i}" for i in range(len(arrays))]
    results = [helper.make_tensor_value_info(f"output{i}", TensorProto.FLOAT, None) for i in range(outputs)]
    node = helper.make_node(operator, names, [result.name for result in results], hidden_size=UNITS, **attributes)
    graph = helper.make_graph([node], "cell", [], results, list(map(numpy_helper.from_array, arrays, names)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})


@BACKENDS
@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        (RNN(activation=Unary(Function.SOFTSIGN)), {"activations": ["Softsign"]}),
        (GRU(reverse=True), {"direction": "reverse"}),
        (GRU(resets_product=True, gate_clip=0.5), {"linear_before_reset": 1, "clip": 0.5}),
        (LSTM(gates="iofc", reverse=True), {"direction": "reverse"}),
        (LSTM(gates="io-c"), {"input_forget": 1}),
        (
            LSTM(gates="iofc", gate_activation=TANH, activation=SIGMOID),
            {"activations": ["Tanh", "Sigmoid", "Tanh"]},
        ),
    ],
    ids=lambda setting: "-".join(setting) if isinstance(setting, dict) else setting.name,
)
def test_sequences_of_any_length(operator, attributes, backend):
    random, rows = np.random.default_rng(0), operator.gate_count * UNITS

    def draw(*shape):
        return random.uniform(-1, 1, shape).astype(np.float32)

    weights, recurrent, biases, hidden = draw(rows, FEATURES), draw(rows, UNITS), draw(2, rows), draw(BATCH, UNITS)
    extra = {"cell": draw(BATCH, UNITS), "peepholes": draw(3 * UNITS)} if isinstance(operator, LSTM) else {}
    given = {"bias": biases[0], "recurrent_bias": biases[1]} if isinstance(operator, GRU) else {"bias": biases.sum(0)}
    given |= {"weights": weights, "recurrent_weights": recurrent, "hidden": hidden} | extra
    x = placeholder(FLOAT32.of_shape((symbol("steps"), BATCH, FEATURES)), "x")
    lengths = placeholder(Element(np.dtype(np.int32)).of_shape([BATCH]), "lengths")
    outputs = apply_many(operator, *Operands(x, lengths=lengths, **{name: constant(a) for name, a in given.items()}))
    model = ulna.load(Graph([x, lengths], outputs, "abc"[: len(outputs)]), backends=[backend])

    for steps in (5, 1):
        feed = {"x": draw(steps, BATCH, FEATURES), "lengths": np.array([steps, 1, (steps + 1) // 2], np.int32)}
        arrays = [feed["x"], weights[None], recurrent[None], biases.reshape(1, -1), feed["lengths"], hidden[None]]
        expected = onnx_runtime(operator.name, attributes, arrays + [a[None] for a in extra.values()], len(outputs))
        for got, want in zip(model.run(feed).values(), expected, strict=True):
            np.testing.assert_allclose(got, want.reshape(got.shape), atol=1e-5)


@BACKENDS
@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_reset_returns_to_the_first_state(kind, backend):
    case = lstm(kind, "projection", single=True)
    model, oracle, inputs = ulna.load(case.model(), backends=[backend]), litert(case.model()), case.feed()
    expected = [oracle(inputs) for _ in range(4)]
    assert not np.array_equal(*(next(iter(outputs.values())) for outputs in expected[:2]))
    for _ in range(2):
        for outputs in expected:
            case.assert_matches(model.run(inputs), outputs)
        model.reset()


@pytest.mark.parametrize(
    ("operator", "changes", "problem"),
    [
        (LSTM(), {"cell": None}, "cell state is missing"),
        (LSTM(), {"cell": (BATCH, UNITS + 1)}, "the cell must be of shape"),
        (LSTM(), {"recurrent_weights": (4 * UNITS, 2)}, "the recurrent weights must be of shape"),
        (LSTM(), {"peepholes": (4 * UNITS,)}, "the peepholes must be of shape"),
        (LSTM(), {"projection_bias": (UNITS,)}, "no projection"),
        (LSTM(), {"recurrent_bias": (4 * UNITS,)}, "no use for the recurrent bias"),
        (LSTM(), {"lengths": (BATCH,)}, "the lengths cannot be float32"),
        (LSTM(gates="iico"), {}, "not the gates of an LSTM"),
        (LSTM(cell_clip=-1), {}, "must be positive"),
        (LSTM(activation=Unary(Function.IS_NAN)), {}, "not an activation"),
    ],
)
def test_operands_that_do_not_fit_are_named(operator, changes, problem):
    rows, state = 4 * UNITS, (BATCH, UNITS)
    shapes = Operands((2, BATCH, FEATURES), (rows, FEATURES), (rows, UNITS), None, state, cell=state)
    with pytest.raises(ModelError, match=problem):
        operator.infer(*(shape and FLOAT32.of_shape(shape) for shape in shapes._replace(**changes)))


@BACKENDS
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_any_batch_and_an_empty_sequence(dtype, backend):
    element, batch = Element(np.dtype(dtype)), symbol("batch")
    x, hidden = (
        placeholder(element.of_shape((symbol("steps"), batch, 1)), "x"),
        placeholder(element.of_shape((batch, 1)), "h"),
    )
    one, running_sum = constant(np.ones((1, 1), dtype)), RNN(reverse=True, activation=Unary(Function.LINEAR, (1, 0)))
    graph = Graph([x, hidden], apply_many(running_sum, *Operands(x, one, one, None, hidden)), ["all", "last"])
    model = ulna.load(graph, backends=[backend])
    for shape in [(3, 2, 1), (0, 4, 1)]:
        inputs = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
        outputs = model.run({"x": inputs, "h": np.ones(shape[1:], dtype)})
        np.testing.assert_array_equal(outputs["all"], 1 + inputs[::-1].cumsum(0)[::-1], strict=True)
        np.testing.assert_array_equal(outputs["last"], 1 + inputs.sum(0), strict=True)
