"""The public surface: `ulna.load` and `Model`."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ulna
from support.tflite_files import Layer, Subgraph, Tensor, build, constant, pack, write
from ulna import InputError, ModelError
from ulna.graph import Element, Graph, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Binary

X, Y = np.arange(24, dtype=np.float32).reshape(4, 6), np.full((4, 6), 0.5, np.float32)


def adder():
    x, y = Tensor("float32", (4, 6), name="x"), Tensor("float32", (4, 6), name="y")
    return write(Layer("ADD", [x, y], [Tensor("float32", name="sum")]))


def doubler(dtype="int8", **quantization):
    x = Tensor(dtype, (3,), name="x", **quantization)
    return write(Layer("ADD", [x, x], [Tensor(dtype, name="twice", **quantization)]))


def symbolic_adder():
    x, y = (placeholder(Element("float32").of_shape((symbol("rows"), 6)), name) for name in "xy")
    return Graph([x, y], [apply(Binary(Arithmetic.ADD), x, y)], ["sum"])


@pytest.fixture(params=["cpu", "reference"])
def load(request):
    return lambda source, **options: ulna.load(source, backends=[request.param, "reference"], **options)


def test_a_source_is_a_path_or_bytes_and_its_name_does_not_matter(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(adder())
    for source in (path, str(path), adder(), bytearray(adder())):
        np.testing.assert_array_equal(ulna.load(source).run({"x": X, "y": Y})["sum"], X + Y)


def test_a_model_outlives_its_file(load, tmp_path):
    x = Tensor("float32", (4, 6), name="x")
    (path := tmp_path / "model").write_bytes(write(Layer("MUL", [x, constant(X)], [Tensor("float32", name="y")])))
    models = [load(path), load(path)]
    path.write_bytes(b"")
    for model in models:
        np.testing.assert_array_equal(model.run(Y)["y"], X / 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": "cpu"}, "a list of names"),
        ({"backends": []}, "a list of names"),
        ({"backends": ["gpu"]}, "no backend 'gpu'"),
        ({"backends": [["cpu"]]}, "a list of names"),
        ({"threads": 0}, "positive integer"),
        ({"threads": 1.5}, "positive integer"),
        ({"shapes": [4, 6]}, "map input names"),
        ({"shapes": {"x": [-1, 6]}}, "map input names"),
        ({"shapes": {"z": [4, 6]}}, "no input 'z'"),
        ({"shapes": {"x": [4, 5]}}, "does not take the shapes"),
        ({"signature": "other"}, "no signature 'other'"),
        ({"signature": ["other"]}, "must be a name"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ulna.Error, match=message):
        ulna.load(adder(), **options)


def test_wrong_sources(tmp_path):
    for source, message in [(tmp_path / "gone", "No such file"), (tmp_path, "directory"), (b"x" * 99, "not a")]:
        with pytest.raises(ModelError, match=message):
            ulna.load(source)
    with pytest.raises(ulna.Error, match="not from int"):
        ulna.load(3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (X, "as a dict by name: the model takes 'x' float32[4, 6], 'y' float32[4, 6]"),
        ({"x": X}, "the input 'y' is missing"),
        ({"x": X, "z": Y}, "there is no input 'z'; the input 'y' is missing"),
        ({"x": X, "y": Y, "z": Y}, "there is no input 'z'"),
        ({"x": X, "y": Y.T}, "expected the input 'y' float32[4, 6], but got float32[6, 4]"),
        ({"x": X, "y": Y[None]}, "but got float32[1, 4, 6]"),
        ({"x": X.astype(float), "y": Y}, "but got float64[4, 6]"),
        ({"x": X.astype(">f4"), "y": Y}, "but got >f4[4, 6]"),
        ({"x": None, "y": Y}, "expected the input 'x'"),
        ({"x": [[1], [1, 2]], "y": Y}, "but got no array"),
    ],
)
def test_a_wrong_input_says_what_was_expected(inputs, message):
    with pytest.raises(InputError, match=re.escape(message)):
        ulna.load(adder()).run(inputs)


def test_python_numbers_take_the_inputs_type_if_they_fit():
    model = ulna.load(doubler(scale=0.5))
    np.testing.assert_array_equal(model.run([1, -2, 3])["twice"], np.int8([2, -4, 6]), strict=True)
    with pytest.raises(InputError, match="int8"):
        model.run([1, 2, 300])
    with pytest.raises(InputError, match="quantize"):
        model.run([1, 2, 0.5])


def test_specs():
    model = ulna.load(doubler("uint8", scale=0.5, zero_point=10))
    (x,), (twice,) = model.inputs, model.outputs
    assert (x.name, x.dtype, x.shape, x.quantization) == ("x", np.uint8, (3,), ulna.Quantization(0.5, 10))
    np.testing.assert_array_equal(x.quantize([0.25, -0.25, 1e9, -np.inf]), np.uint8([11, 9, 255, 0]), strict=True)
    np.testing.assert_array_equal(twice.dequantize(np.uint8([0, 13])), np.float32([-5, 1.5]), strict=True)


def test_any_strides(load):
    model = load(adder())
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(4, 6)
    for x in (np.asfortranarray(X), X[::-1, ::-1], X.repeat(2, 1)[:, ::2], np.broadcast_to(X[1], (4, 6)), unaligned):
        before = x.copy()
        np.testing.assert_array_equal(model.run({"x": x, "y": Y})["sum"], before + Y)
        np.testing.assert_array_equal(x, before)


def test_the_caller_owns_every_output(load):
    """Outputs that are the input, a view of it, a constant, one another's view, and read by a later layer."""
    x, fixed = Tensor("float32", (4, 6), name="x"), constant(Y, name="fixed")
    flat, same, twice, twice_flat = (Tensor("float32", name=name) for name in ("flat", "same", "twice", "twice_flat"))
    layers = [
        Layer("RESHAPE", [x, constant([24], "int32")], [flat]),
        Layer("RESHAPE", [x, constant([4, 6], "int32")], [same]),
        Layer("ADD", [x, x], [twice]),
        Layer("RESHAPE", [twice, constant([24], "int32")], [twice_flat]),
    ]
    model = load(pack(build(Subgraph(layers, outputs=[x, flat, same, fixed, twice, twice_flat]))))
    expected = [X, X.ravel(), X, Y, 2 * X, 2 * X.ravel()]
    given = X.copy()
    for _ in range(2):
        for output, want in zip(model.run(given).values(), expected, strict=True):
            np.testing.assert_array_equal(output, want, strict=True)
            assert output.flags.c_contiguous
            output[...] = -1


def test_outputs_outlive_later_runs_and_the_model(load):
    model = load(adder())
    first = model.run({"x": X, "y": Y})["sum"]
    model.run({"x": Y, "y": Y})
    model.close()
    del model
    gc.collect()
    np.testing.assert_array_equal(first, X + Y)


def test_outputs_keep_their_order_and_duplicates(load):
    x, b, a = (Tensor("float32", (4, 6), name=name) for name in "xba")
    model = load(pack(build(Subgraph([Layer("ADD", [x, x], [a]), Layer("MUL", [a, x], [b])], outputs=[b, a, b]))))
    assert [spec.name for spec in model.outputs] == ["b", "a", "b"]
    outputs = model.run(X)
    assert list(outputs) == ["b", "a"]
    np.testing.assert_array_equal([outputs["b"], outputs["a"]], [2 * X * X, 2 * X])


def test_close(load):
    with load(adder()) as model:
        model.reset()
        assert model.run({"x": X, "y": Y})
    model.close()
    with pytest.raises(ulna.Error, match="closed"):
        model.run({"x": X, "y": Y})


def test_many_threads_share_a_model(load):
    model = load(adder(), threads=2)
    with ThreadPoolExecutor(8) as pool:
        sums = list(pool.map(lambda step: model.run({"x": X + step, "y": Y})["sum"], range(200)))
    np.testing.assert_array_equal(sums, [X + step + Y for step in range(200)])


def test_sizes_that_vary(load):
    model = load(symbolic_adder())
    assert model.inputs[0].shape == model.outputs[0].shape == ("rows", 6)
    for rows in (4, 1, 0, 3):
        np.testing.assert_array_equal(model.run({"x": X[:rows], "y": Y[:rows]})["sum"], (X + Y)[:rows], strict=True)
    with pytest.raises(InputError, match="where rows = 4"):
        model.run({"x": X, "y": Y[:2]})


def test_shapes_fix_sizes_that_vary():
    assert ulna.load(symbolic_adder(), shapes={"x": [2, 6]}).outputs[0].shape == (2, 6)
    with pytest.raises(InputError, match="cannot take the shape"):
        ulna.load(symbolic_adder(), shapes={"x": [2, 6], "y": [3, 6]})
