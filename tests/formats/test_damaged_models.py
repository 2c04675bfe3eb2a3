"""A damaged file of any format runs or raises `ulna.Error`. Seeded; `--thorough` tries ten times as many."""

import numpy as np
import pytest

import ulna
from support import REFUSALS, armnn_files, onnx_files
from support.armnn_files import info, uints
from support.cases import all_cases
from support.damage_models import damaged, feed_for
from support.onnx_files import noise
from support.tflite_files import Layer, Tensor, write


def tflite_models(_):
    return [(case.model(), case.feed()) for case in all_cases()[::7]]


def ulna_models(folder):
    for data, feed in tflite_models(folder)[::3]:
        ulna.save(data, folder / "model.ulna")
        yield (folder / "model.ulna").read_bytes(), feed


def onnx_models(_):
    image, build = "float[n, 2, 6, 6] x", onnx_files.build
    window = "strides = [2, 2], pads = [1, 1, 1, 1], dilations = [1, 1]"
    models = [
        build(image, f"y = Conv<{window}, group = 1>(x, w)", w=noise(3, 2, 3, 3)),
        build(image, f"y = ConvTranspose<{window}>(x, w)", w=noise(2, 3, 3, 3)),
        build(image, f"y = AveragePool<{window}, kernel_shape = [3, 3]>(x)", opset=19),
        build(image, 'y = Pad<mode = "reflect">(x, widths)', widths=[0, 0, 1, 2, 0, 0, 2, 1]),
        build(
            image, "a = Slice(x, from, to, axes) y = Gather<axis = 2>(a, to)", **{"from": [1], "to": [5], "axes": [3]}
        ),
        build(image, "a = Tile(x, times) y, at = TopK<axis = 3>(a, k)", times=[1, 2, 1, 2], k=[3]),
        build(image, 'y = Resize<mode = "linear">(x, "", scales)', scales=[1.0, 1.0, 2.0, 1.5]),
        build("float[4, 1, 3] x", "y = GRU<hidden_size = 2>(x, w, r)", w=noise(1, 6, 3), r=noise(1, 6, 2)),
    ]
    return [(model.SerializeToString(), {}) for model in models]


def armnn_models(_):
    def single(type, output, *fields, inputs=1):
        network = armnn_files.Network()
        return network.pack(network.add(type, [network.input(info([2, 3]))] * inputs, [info(output)], *fields)), {}

    return [
        single("Pad", [4, 6], [uints(1, 1, 2, 1), np.float32(0.5)]),
        single("Transpose", [3, 2], [uints(1, 0)]),
        single("Mean", [2], [uints(1)]),
        single("Addition", [2, 3], inputs=2),
    ]


@pytest.mark.parametrize("models", [tflite_models, onnx_models, armnn_models, ulna_models], ids=lambda f: f.__name__)
def test_damaged_models(models, thorough, tmp_path, monkeypatch):
    monkeypatch.setenv("ULNA_MAX_TENSOR_BYTES", "16M")
    monkeypatch.setenv("ULNA_CACHE_BYTES", "0")
    intact, outcomes = list(models(tmp_path)), set()
    for seed in range(800 if thorough else 80):
        data, feed = intact[seed % len(intact)]
        try:
            backends = ["reference"] if seed % 3 == 0 else ["cpu", "reference"]
            model = ulna.load(damaged(data, seed), backends=backends, threads=1)
            model.run(feed_for(model, feed))
            outcomes.add("ran")
        except REFUSALS:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


HOSTILE = "a\"'\nError: <b>\x1b[2J"


def messages_about(data, feed):
    with pytest.raises(ulna.Error) as refusal:
        ulna.load(data).run(feed)
    return str(refusal.value)


def test_names_stay_text_in_error_messages():
    x, y = Tensor("float32", (2,), name=HOSTILE), Tensor("float32", (2,), name=HOSTILE + "y")
    indices = Tensor("int32", (1,), name="at")
    mismatched = onnx_files.build("float[n, 2] x, float[3] z", "y = Add(x, z)")
    fitting = onnx_files.build("float[n, 2] x", "y = Neg(x)")
    for model in (mismatched, fitting):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = model.graph.node[0].name = HOSTILE
    for data, feed in [
        (write(Layer(HOSTILE, [x], [y])), {}),
        (write(Layer("NEG", [x], [y])), {}),
        (write(Layer("GATHER", [x, indices], [y])), {HOSTILE: [1, 2], "at": [2]}),
        (mismatched.SerializeToString(), {}),
        (fitting.SerializeToString(), {"x": [1.0]}),
    ]:
        message = messages_about(data, feed)
        assert r"\nError: <b>\x1b[2J" in message
        assert "\nError" not in message and "\x1b" not in message


def test_a_domain_that_is_not_text():
    data = onnx_files.build("float[2] x", "y = local.Halve (x)").SerializeToString()
    with pytest.raises(ulna.ModelError, match="not text"):
        ulna.load(data.replace(b"local", b"l\xffcal"))
