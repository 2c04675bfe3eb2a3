import numpy as np

import ulna
from compiler.test_extra_outputs import litert_tensors
from support import onnx_files
from support.explained_models import QUANTIZED_INPUT, quantized_network, running_total
from ulna.ops.linear import SumOfProducts


def test_the_callback_sees_every_layer_in_order():
    seen, expected = [], litert_tensors(quantized_network())
    outputs = ulna.watch(ulna.load(quantized_network()), seen.append).run(QUANTIZED_INPUT)
    assert [layer.name for layer in seen] == ["padded", "conv", "sum", "pooled", "scores"]
    for layer in seen:
        np.testing.assert_array_equal(layer.data, expected[layer.name], strict=True)
    assert list(outputs) == ["scores"] and np.array_equal(outputs["scores"], expected["scores"])
    last = seen[-1]
    assert (last.layer, last.operator, last.shape) == ("scores", "FULLY_CONNECTED", (1, 5))
    assert (last.min, last.max) == (2.0 * expected["scores"].min(), 2.0 * expected["scores"].max())


def test_a_watched_model_keeps_state():
    totals = []
    watched = ulna.watch(ulna.load(running_total()), lambda layer: totals.append(layer.max))
    for x in (2, 3):
        watched.run([[x]])
    watched.reset()
    watched.run([[1]])
    assert totals == [2, 5, 1]


def test_constants_and_unused_layers_that_cannot_run_are_passed_over():
    body = "k = Constant<value = float {2}>() a = local.Mystery(x) b = Neg(a) c = Mul(x, k) y = Abs(c)"
    model, seen = ulna.load(onnx_files.build("float[2] x", body).SerializeToString(), backends=["reference"]), {}
    ulna.watch(model, lambda layer: seen.update({layer.name: layer.data.tolist()})).run([1, -2])
    assert seen == {"c": [2, -4], "y": [2, 4]}


def test_watching_leaves_a_quantized_onnx_layer_on_integers(monkeypatch):
    body = """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear(w, s, z)
              c = MatMul(a, b) r = QuantizeLinear(c, s, z) y = DequantizeLinear(r, s, z)"""
    network = onnx_files.build("float[1, 1] x", body, s=1.0, z=np.int8(0), w=np.int8([[3]]))
    evaluate = SumOfProducts.evaluate
    # Only a layer that is merged with the quantization after it is one too high.
    monkeypatch.setattr(SumOfProducts, "evaluate", lambda *x: (y := evaluate(*x)) + (y.dtype == np.int8))
    model, seen = ulna.load(network.SerializeToString(), backends=["reference"]), {}
    outputs = ulna.watch(model, lambda layer: seen.update({layer.name: layer.data.item()})).run([[2]])
    assert seen == {"q": 2, "a": 2, "c": 6, "r": 7, "y": 7} and outputs == model.run([[2]])
