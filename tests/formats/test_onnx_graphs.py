"""Dynamic axes, control flow, functions and external data in ONNX models, and the models that are refused."""

import numpy as np
import onnx
import pytest

import ulna
from support import REFUSALS
from support.onnx_files import BACKENDS, assert_matches, build, imported, noise, operators

HEADS = """
    shape = Shape (x)
    batch = Gather (shape, zero)
    length = Slice (shape, one, two)
    batches = Unsqueeze (batch, first)
    depth = Slice (shape, two, end)
    half = Div (depth, two)
    target = Concat <axis=0> (batches, length, two, half)
    heads = Reshape (x, target)
    open = Equal (target, rest)
    whole = Where (open, one, target)
    count = Squeeze (length)
    places = Range (zero, count, unit)
    rows = Gather (table, places)
    spread = Expand (rows, whole)
    y = Add (heads, spread)
"""
NUMBERS = {"zero": 0, "unit": 1, "first": [0], "one": [1], "two": [2], "end": [2**63 - 1], "rest": [-1]}


@pytest.mark.parametrize("backends", BACKENDS)
def test_shape_arithmetic_never_reaches_the_graph(backends):
    model = build("float[B,T,8] x", HEADS, table=noise(9, 1, 4), **NUMBERS)
    assert sorted(operators(model)) == ["Binary", "Broadcast", "Gather", "Range", "Reshape"]
    loaded = assert_matches(model, {"B": 2, "T": 5}, {"B": 1, "T": 1}, {"B": 3, "T": 9}, backends=backends)
    assert loaded.outputs[0].shape == ("B", "T", 2, 4)
    assert imported(model, x=(2, 3, 8)).outputs[0].shape == (2, 3, 2, 4)


@pytest.mark.parametrize("backends", BACKENDS)
@pytest.mark.parametrize(
    "body",
    [
        "s = Shape (x) f = Cast <to=1> (s) y = Sqrt (f)",
        "s = Shape <start=1> (x) less = Sub (s, seven) y = Div (less, two)",
        "s = Shape <start=1> (x) more = Greater (s, two) y = Where (more, x, h)",
        "s = Shape (x) f = Cast <to=1> (s) g = Mul (f, h) t = Cast <to=7> (g) y = ConstantOfShape (t)",
        "s = Shape <start=1> (x) less = Sub (s, seven) y = Slice (x, less, end, one)",
        "y, z = Split <axis=1, num_outputs=2> (x)",
        'y = Resize <mode="linear"> (x, , factors)',
    ],
)
def test_sizes_as_numbers(body, backends):
    model = build("float[B,T] x", body, seven=[7], h=0.6, factors=[1, 1.5], **NUMBERS)
    assert_matches(model, {"B": 2, "T": 2}, {"B": 3, "T": 11}, {"B": 2, "T": 6}, backends=backends)


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape (x) f = Cast <to=1> (s) g = Mul (factors, f) t = Cast <to=7> (g)",
        "s = Shape (x) f = Cast <to=1> (s) g = Div (f, d) h = Ceil (g) i = Concat <axis=0> (h, f) t = Cast <to=7> (i)",
        "p = MaxPool <kernel_shape=[4]> (x) s = Shape (p) open = Equal (s, rest) t = Where (open, one, s)",
    ],
)
def test_sizes_stay_formulas_through_floats_and_comparisons(body):
    model = build("float[B,1,T] x", f"{body} y = ConstantOfShape (t)", factors=[1, 2, 0.75], d=3.0, **NUMBERS)
    assert operators(model) == ["Broadcast"]
    assert_matches(model, {"B": 2, "T": 4}, {"B": 3, "T": 11}, {"B": 1, "T": 6})


def test_unnamed_axes_are_independent():
    loaded = assert_matches(build("float[?,?] x", "y = Transpose (x)"), {"x": noise(2, 3)})
    assert loaded.inputs[0].shape == ("x_axis0", "x_axis1")


@pytest.mark.parametrize("backends", BACKENDS)
def test_a_size_is_measured_even_if_only_the_size_is_used(backends):
    body = "places = NonZero (x) count = Shape <start=1> (places) y = Expand (v, count)"
    assert_matches(build("bool[4] x, float v", body), {"x": [1, 0, 1, 1]}, {"x": [0] * 4}, backends=backends)


def test_parameters_that_arrive_at_run_time():
    body = "r = Reshape (x, s) a = Neg (axes) y = ReduceSum (r, a)"
    feeds = [{"s": shape, "axes": [axis]} for shape in ([2, 6], [-1, 3]) for axis in (1, 2)]
    assert_matches(build("float[12] x, int64[2] s, int64[1] axes", body), *feeds)


@pytest.mark.parametrize("backends", BACKENDS)
@pytest.mark.parametrize(
    ("otherwise", "deferred"),
    [("Neg (x)", False), ("Concat <axis=0> (x, x)", False), ("Flatten (x)", True), ("Tile (x, n)", False)],
)
def test_if(otherwise, deferred, backends):
    branches = f"then_branch = a () => (p) {{ p = Mul (x, h) }}, else_branch = b () => (q) {{ q = {otherwise} }}"
    model = build("bool c, float[T] x, int64[1] n", f"z = If <{branches}> (c) y = Add (z, z)", h=0.5)
    assert ("Deferred" in operators(model)) == deferred
    assert_matches(model, *({"c": c, "T": 3 + c, "n": [2 + c]} for c in (0, 1, 0)), backends=backends)


@pytest.mark.parametrize("backends", BACKENDS)
@pytest.mark.parametrize(
    "step",
    [
        "go = Identity (c) next = Add (v, x) item = Mul (next, v)",
        "next = Concat <axis=0> (v, x) item = ReduceSum (next) go = Identity (c)",
        "go = Less (i, unit) next = Neg (v) item = Gather (x, i)",
        "go = Identity (c) j = Unsqueeze (i, first) next = Slice (x, first, j) item = ReduceSum (next)",
    ],
)
def test_loop(step, backends):
    signature = "(int64 i, bool c, float[?] v) => (bool go, float[?] next, item)"
    body = f"y, z = Loop <body = step {signature} {{ {step} }}> (n, t, x)"
    model = build("float[T] x, int64 n", body, "y, z", t=True, **NUMBERS)
    assert_matches(model, {"T": 4, "n": 3}, {"T": 2, "n": 1}, backends=backends)


@pytest.mark.parametrize("backends", BACKENDS)
def test_scan(backends):
    step = "body = step (float[B] sum, float[B] item) => (next, out) { next = Add (sum, item) out = Mul (next, s) }"
    axes = "scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1]"
    model = build("float[B] s, float[B,T] x", f"y, z = Scan <num_scan_inputs=1, {axes}, {step}> (s, x)", "y, z")
    loaded = assert_matches(model, {"B": 2, "T": 3}, {"B": 1, "T": 5}, backends=backends)
    assert loaded.outputs[1].shape == ("B", "T")
    assert loaded.run({"s": noise(2), "x": noise(2, 0)})["z"].shape == (2, 0)


def test_local_functions():
    functions = """
        <domain: "local", opset_import: ["": 18]>
        Leak <slope> (a, top) => (b) { c = LeakyRelu <alpha: float = @slope> (a) b = Clip (c, , top) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope: float = 0.5> (a, s) => (b) {
            c = local.Leak <slope: float = @slope> (a)
            t = Abs (s)
            b = Reshape (c, t)
        }
    """
    body = "y = local.Twice (x, s) z = local.Leak <slope=2.0> (x, h) w = local.Leak (x)"
    model = build("float[6] x, int64[2] s", body, "y, z, w", functions=functions, h=0.1)
    assert_matches(model, {"s": [2, -3]}, {"s": [1, 6]})


def save_with_external_weights(path, weights, location="weights.bin"):
    model = build("float[3] x", "y = Add (x, w)", w=weights)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    (path.parent / location).write_bytes(weights.tobytes())


def test_the_cache_follows_external_data(tmp_path):
    for seed, folder in enumerate("aab"):
        save_with_external_weights(path := tmp_path / folder / "model.onnx", noise(3, seed=seed))
        for _ in range(2):
            result = ulna.load(path, backends=["reference"]).run(np.zeros(3, np.float32))
            np.testing.assert_array_equal(result["y"], noise(3, seed=seed))
    with pytest.raises(ulna.ModelError, match="from a path"):
        ulna.load(path.read_bytes(), backends=["reference"])
    (path.parent / "weights.bin").write_bytes(b"short")
    with pytest.raises(ulna.ModelError, match="damaged"):
        ulna.load(path, backends=["reference"])


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    save_with_external_weights(tmp_path / "blobs/model", noise(3))
    (tmp_path / "blobs/weights.bin").rename(tmp_path / "blobs/data")
    (tmp_path / "snapshot").mkdir()
    (path := tmp_path / "snapshot/model.onnx").symlink_to("../blobs/model")
    (link := tmp_path / "snapshot/weights.bin").symlink_to("../blobs/data")
    np.testing.assert_array_equal(ulna.load(path, backends=["reference"]).run(np.zeros(3, np.float32))["y"], noise(3))
    (tmp_path / "blobs/data").rename(tmp_path / "data")
    link.unlink()
    link.symlink_to("../data")
    with pytest.raises(ulna.ModelError, match="outside the model's folder"):
        ulna.load(path, backends=["reference"])


@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link.bin"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "outside.bin")
    save_with_external_weights(path := tmp_path / "model/model.onnx", noise(3), location.format(tmp_path))
    with pytest.raises(ulna.ModelError, match="outside the model's folder"):
        ulna.load(path)


@pytest.mark.parametrize(
    ("body", "opset", "reason"),
    [
        ("y = Relu <leak=0.1> (x)", 18, "attribute 'leak'"),
        ("y = com.microsoft.Gelu <leak=0.1> (x)", 18, "attribute 'leak'"),
        ('y = Gelu <approximate="sigmoid">(x)', 20, "approximate 'sigmoid'"),
        ("y = Add (x, x)", 6, "opset 6"),
        ("y = Relu (x)", 99, "opset 99"),
        ("y = SequenceConstruct (x)", 18, "output cannot be a sequence"),
        ("y = Cast <to=8> (x)", 18, "string"),
        ("y = Add (x, words)", 18, "'words': the type string"),
        ("o = Optional (x) y = OptionalGetElement (o)", 18, "optionals"),
        ("y, m, v = BatchNormalization <training_mode=1> (x, x, x, x, x)", 18, "training"),
        ("a = other.Thing (x) b = Relu (a) y = StringNormalizer (b)", 18, "(?s)other.Thing.*strings"),
    ],
)
def test_what_is_not_supported_is_named(body, opset, reason):
    with pytest.raises(ulna.UnsupportedError, match=reason):
        ulna.load(build("float[2] x", body, opset=opset, words=np.array(["a"], object)).SerializeToString())


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Add (x, missing)", "'missing' is read before"),
        ("y = Add (x)", "1 input"),
        ("y = Softmax <axis=1.0> (x)", "must be int"),
        ("y = Concat (x, x)", "'axis' is missing"),
        ("y = Reshape (x, s)", "cannot reshape"),
        ("y = local.Again (x)", "call themselves"),
    ],
)
def test_a_damaged_model_is_an_error(body, reason):
    again = '<domain: "local", opset_import: ["local": 1]> Again (a) => (b) { b = local.Again (a) }'
    with pytest.raises(ulna.ModelError, match=reason):
        ulna.load(build("float[2] x", body, functions=again, s=[3]).SerializeToString())


def test_sizes_that_do_not_fit_are_an_input_error():
    model = ulna.load(build("float[N] x, float[M] z", "y = Add (x, z)").SerializeToString())
    assert model.run({"x": noise(1), "z": noise(3)})["y"].shape == (3,)
    with pytest.raises(ulna.InputError, match="do not broadcast"):
        model.run({"x": noise(2), "z": noise(3)})


def test_no_damaged_byte_raises_a_stray_exception():
    data = build("float[B,T,8] x", HEADS, table=noise(2, 1, 4), **NUMBERS).SerializeToString()
    refused = 0
    for position in range(0, len(data), 3):
        damaged = data[:position] + bytes([data[position] ^ (1 << position % 8)]) + data[position + 1 :]
        try:
            ulna.load(damaged, backends=["reference"])
        except REFUSALS:
            refused += 1
    assert refused > 100
