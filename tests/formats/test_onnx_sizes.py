"""Parameters that are data, axes of one name and sequences in ONNX models. None of them waits for a run."""

import numpy as np
import pytest

import ulna
from support.onnx_files import assert_matches, build, imported, noise
from ulna import formats
from ulna.insight.layers import all_nodes
from ulna.ops.control import Deferred, Opaque
from ulna.ops.extents import Measure
from ulna.passes import optimize

NUMBERS = {"zero": 0, "unit": 1, "first": [0], "one": [1], "rest": [-1], "end": [2**63 - 1], "yes": True}


def translated(model):
    """The model's graph, all of which is translated at import."""
    graph = imported(model)
    assert not [node.operator.reason for node in all_nodes(graph) if isinstance(node.operator, Opaque)]
    return graph


@pytest.fixture(params=["cpu", "reference"])
def backends(request, caplog):
    """One backend, on which the test must compile nothing during a run."""
    yield [request.param]
    assert not caplog.get_records("call")


def measures(graph):
    return sum(isinstance(node.operator, Measure) for node in all_nodes(graph))


@pytest.mark.parametrize(
    ("parameter", "body", "values"),
    [
        ("int64[1]", "y, z = TopK (x, p)", [[2], [5], [0]]),
        ("int64[3]", "y = Reshape (x, p)", [[0, -1, 2], [6, 2, 2], [-1, 1, 3]]),
        ("int64[3]", "y = Expand (x, p)", [[2, 1, 6], [1, 4, 1]]),
        ("int64[2]", "y = Tile (x, p)", [[2, 1], [0, 3]]),
        ("int64[2]", "y = ConstantOfShape (p)", [[2, 3], [0, 1]]),
        ("int64[4]", "y = Pad (x, p)", [[1, 0, 2, 3], [-1, 2, 1, -4]]),
        ("int64[2]", "z, y = Split <axis=1> (x, p)", [[2, 4], [6, 0]]),
        ("int64[1]", "y = Slice (x, p, end, one)", [[2], [-1], [9], [-9]]),
        ("int64[1]", "y = Slice (x, one, p, one)", [[4], [-2], [0], [2**63 - 1]]),
        ("int64[1]", "y = Slice (x, p, first, one, rest)", [[4], [-2], [-9], [99]]),
        ("int64[1]", "n = Neg (end) y = Slice (x, rest, n, one, p)", [[-1], [-4], [2]]),
        ("int64", "y = Range (unit, p, unit)", [4, -3]),
        ("int64", "y = Range (p, zero, p)", [4, -3]),
        ("float", "n = Cos (p) y = Range (n, p, n)", [7.0, 4.0, -2.0]),
        ("int64", "i = Abs (first) y = OneHot (i, p, pair)", [3, 1]),
        ("int64[2]", 'y = Resize <mode="cubic"> (x, , , p)', [[7, 5], [2, 9]]),
        ("float[2]", 'y = Resize <mode="linear"> (x, , p)', [[1.3, 0.7], [1, 2]]),
        ("float[2]", 'y = Resize <mode="linear", antialias=1, exclude_outside=1> (x, , p)', [[0.6, 0.4], [1, 2]]),
        ("int64[2]", 'y = Resize <keep_aspect_ratio_policy="not_larger"> (x, , , p)', [[9, 9], [2, 30]]),
    ],
)
def test_a_parameter_may_be_data(parameter, body, values, backends):
    model = build(f"float[N,6] x, {parameter} p", body, pair=[0.0, 1.0], **NUMBERS)
    translated(model)
    assert_matches(model, *({"N": 4, "p": value} for value in values), backends=backends)


def test_suppression_takes_its_limit_and_thresholds_as_data(backends):
    model = build(
        "float[1,N,4] b, float[1,2,N] s, int64[1] k, float[1] o, float[1] t", "y = NonMaxSuppression (b, s, k, o, t)"
    )
    translated(model)
    settings = [([3], [0.1], [0.0]), ([99], [0.6], [-0.5]), ([0], [0.5], [0.0])]
    assert_matches(model, *({"N": 20, "k": k, "o": o, "t": t} for k, o, t in settings), backends=backends)


def test_an_entry_that_is_data_does_not_hide_the_others(backends):
    body = "s = Concat <axis=0> (n, rest, four) r = Reshape (x, s) y = MatMul (r, w)"
    model = build("float[24] x, int64[1] n", body, four=[4], w=noise(4, 5), **NUMBERS)
    graph = translated(model)
    assert graph.outputs[0].shape[2] == 5 and measures(graph) == 1
    assert_matches(model, {"n": [2]}, {"n": [3]}, backends=backends)


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice (x, rest, end, one)",
        "y = Slice (x, three, end, one, three)",
        "s = Shape (x) c = Concat <axis=0> (three, s) k = ReduceMin (c) y, z = TopK (x, k)",
    ],
)
def test_what_is_a_formula_is_not_measured(body, backends):
    model = build("float[B,T] x", body, three=[3], **NUMBERS)
    assert not measures(translated(model))
    assert_matches(model, {"B": 4, "T": 8}, {"B": 2, "T": 2}, {"B": 2, "T": 0}, backends=backends)


def test_a_slice_keeps_no_limit_that_never_matters():
    body = """
        s = Shape (x) twice = Add (s, s) odd = Sub (twice, one) long = ConstantOfShape (odd)
        start = Sub (s, one) tail = Slice (long, start, end) y = Add (tail, x)
    """
    model = build("float[T] x", body, **NUMBERS)
    assert str(translated(model).outputs[0].shape) == "(T,)"
    assert_matches(model, {"T": 1}, {"T": 40})


@pytest.mark.parametrize("shape", [[-2, 3], [-1, -1], [5, 2]])
def test_a_bad_parameter_is_an_input_error_that_leaves_the_model_usable(shape):
    model = ulna.load(build("float[6] x, int64[2] s", "y = Reshape (x, s)").SerializeToString())
    with pytest.raises(ulna.InputError):
        model.run({"x": noise(6), "s": shape})
    assert model.run({"x": noise(6), "s": [2, -1]})["y"].shape == (2, 3)


def test_no_pass_drops_a_node_that_defines_a_size():
    body = "p = NonZero (x) s = Shape (p) e = Expand (v, s) y = Identity (e)"
    graph = optimize(translated(build("bool[4] x, float v", body)))
    assert "NonZero" in [node.operator.name for node in graph.nodes]


def test_a_long_formula_in_sizes_from_data_gets_a_symbol():
    parts = " ".join(f"m{i} = Greater (x, t{i}) p{i} = Compress (x, m{i})" for i in range(14))
    body = f"{parts} c = Concat <axis=0> ({', '.join(f'p{i}' for i in range(14))}) y = Neg (c)"
    model = build("float[9] x", body, **{f"t{i}": i / 7 - 1 for i in range(14)})
    assert translated(model).outputs[0].shape[0].name
    assert_matches(model)


ATTENTION = "k = Transpose <perm=[0,2,1]> (memory) s = MatMul (query, k) v = MatMul (s, memory) y = Add (query, v)"


def test_axes_of_one_name_share_a_symbol_only_where_a_layer_relates_them(backends):
    model = build("float[B,T,4] query, float[B,T,4] memory", ATTENTION)
    query, memory = (value.shape for value in translated(model).inputs)
    assert query[0] == memory[0] and query[1] != memory[1]
    loaded = assert_matches(model, {"query": noise(2, 3, 4), "memory": noise(2, 5, 4)}, backends=backends)
    assert [spec.shape for spec in (*loaded.inputs, *loaded.outputs)] == [("B", "T", 4)] * 3


def test_axes_that_a_layer_relates_are_checked():
    model = ulna.load(build("float[B,T,4] query, float[B,T,4] memory", ATTENTION).SerializeToString())
    with pytest.raises(ulna.InputError):
        model.run({"query": noise(2, 3, 4), "memory": noise(3, 3, 4)})


def test_axes_of_one_name_may_still_broadcast():
    assert_matches(build("float[B,3] x, float[B,3] z", "y = Add (x, z)"), {"x": noise(1, 3), "z": noise(4, 3)})


def test_shapes_may_contradict_the_names():
    model = build("float[T,T] x, float[T] z, float[N] v, float[N] w", "y = Add (x, z) u = Mul (v, w)", "y, u")
    shapes = [value.shape for value in imported(model, x=(2, 3), z=(1,), v=(5,)).inputs]
    assert shapes == [(2, 3), (1,), (5,), (5,)]


CACHED = "then_branch = a () => (p) { p = Concat <axis=1> (past, x) }, else_branch = b () => (q) { q = Neg (x) }"


def test_what_a_branch_needs_of_its_inputs_holds_only_inside_it(backends):
    model = build("bool c, float[B,P] past, float[B,2] x", f"y = If <{CACHED}> (c)")
    translated(model)
    feeds = {"c": True, "B": 3, "P": 2}, {"c": False, "past": noise(1, 1), "B": 3}
    loaded = assert_matches(model, *feeds, backends=backends)
    assert loaded.inputs[1].shape == ("B", "P")


def test_a_branch_checks_the_axes_that_it_relates():
    model = build("bool c, float[B,P] past, float[B,2] x", f"y = If <{CACHED}> (c)")
    with pytest.raises(ulna.InputError):
        ulna.load(model.SerializeToString()).run({"c": True, "past": noise(1, 1), "x": noise(3, 2)})


def test_a_branch_that_cannot_take_the_inputs_fails_only_the_runs_that_choose_it():
    branches = "then_branch = a () => (p) { p = Neg (x) }, else_branch = b () => (q) { q = MatMul (x, w) }"
    model = build("bool c, float[2,3] x", f"y = If <{branches}> (c)", w=noise(4, 4))
    translated(model)
    loaded = ulna.load(model.SerializeToString())
    with pytest.raises(ulna.InputError, match="cannot run: in MatMul"):
        loaded.run({"c": False, "x": noise(2, 3)})
    np.testing.assert_array_equal(loaded.run({"c": True, "x": noise(2, 3)})["y"], -noise(2, 3))


SQUEEZE = """
    s = Shape <start=1> (x) c = Equal (s, one)
    z = If <then_branch = a () => (p) { p = Squeeze (x, one) }, else_branch = b () => (q) { q = Identity (x) }> (c)
"""


def test_an_open_axis_that_is_squeezed_is_taken_to_be_one(backends):
    model = build("float[B,T] x", f"{SQUEEZE} y = Neg (z)", **NUMBERS)
    assert translated(model).outputs[0].rank == 1
    assert_matches(model, {"B": 3, "T": 1}, backends=backends)


def test_a_wrong_guess_still_gives_the_right_result(tmp_path):
    model = build("float[B,T] x", f"{SQUEEZE} y = Neg (z)", **NUMBERS)
    ulna.save(model.SerializeToString(), tmp_path / "model.ulna")
    for source in (model.SerializeToString(), tmp_path / "model.ulna"):
        np.testing.assert_array_equal(ulna.load(source).run(noise(3, 2))["y"], -noise(3, 2))


def test_a_squeeze_is_left_to_the_run_if_later_layers_need_its_axis():
    model = build("float[B,T] x", f"{SQUEEZE} y = Transpose <perm=[1,0]> (z)", **NUMBERS)
    assert_matches(model, {"B": 3, "T": 2})


def test_what_waits_for_a_run_names_its_first_layer_and_the_cause():
    graph = imported(build("float[2,3] x, int64[1] axes", "a = Neg (x) b = ReduceSum (a, axes) y = Abs (b)"))
    (reason,) = [node.operator.reason for node in graph.nodes if isinstance(node.operator, Deferred)]
    assert "ReduceSum #1" in reason and "'axes'" in reason


def test_an_unknown_operator_in_a_branch_that_waits_is_reported_at_load():
    branches = "then_branch = a () => (p) { p = local.Odd (b) }, else_branch = b () => (q) { q = Neg (b) }"
    model = build("bool c, float[2,3] x, int64[1] axes", f"b = ReduceSum (x, axes) y = If <{branches}> (c)")
    assert not ulna.inspect(model.SerializeToString()).can_run
    with pytest.raises(ulna.UnsupportedError, match=r"local\.Odd"):
        ulna.load(model.SerializeToString())


def test_an_initializer_becomes_an_input_if_shapes_names_it():
    model = build("float[3] x, float[3] w", "y = Add (x, w)", w=noise(3))
    assert [value.name for value in imported(model).inputs] == ["x"]
    optional = formats.optional_inputs(memoryview(model.SerializeToString()))
    loaded = ulna.load(model.SerializeToString(), shapes={name: type.shape for name, type in optional.items()})
    np.testing.assert_array_equal(loaded.run({"x": noise(3), "w": [1, 1, 1]})["y"], noise(3) + 1)


def loop(step, first="e = SequenceEmpty ()", last="y = ConcatFromSequence <axis=0> (all)"):
    """Over the rows of x. The step makes the sequence `more` from `items`."""
    signature = "(int64 i, bool c, seq(float) items) => (bool go, seq(float) more)"
    body = f"body = step {signature} {{ go = Identity (c) row = Gather (x, i) {step} }}"
    return f"s = Shape (x) n = Gather (s, zero) {first} all = Loop <{body}> (n, yes, e) {last}"


POSITIVE = "m = Greater (row, level) kept = Compress (row, m)"
SOMETIMES = """
    sum = ReduceSum <keepdims=0> (row) big = Greater (sum, level)
    more = If <then_branch = a () => (seq(float) p) { p = SequenceInsert (items, row) },
               else_branch = b () => (seq(float) q) { q = Identity (items) }> (big)
"""
STARTED = "r = Gather (x, zero) e = SequenceConstruct (r)"


@pytest.mark.parametrize(
    "body",
    [
        "q = SplitToSequence <axis=1> (x, three) y = SequenceAt (q, unit)",
        "q = SplitToSequence <keepdims=0> (x) y = SequenceAt (q, back)",
        "q = SplitToSequence (x, three) y = SequenceAt (q, back)",
        "q = SplitToSequence (x) n = SequenceLength (q) z = ConcatFromSequence <axis=1> (q) y = Expand (n, one)",
        "q = SplitToSequence (x, three) a = ArgMax <keepdims=0> (first) i = Mul (a, k) y = SequenceAt (q, i)",
        "n = Neg (x) q = SequenceConstruct (x, x, n) r = SequenceErase (q, zero) s = SequenceInsert (r, n, zero)"
        " y = ConcatFromSequence <axis=-1, new_axis=1> (s)",
        "q = SplitToSequence (x) r = SequenceMap <body = f (float a) => (float b) { b = Neg (a) }> (q)"
        " y = ConcatFromSequence <axis=0> (r)",
        loop("more = SequenceInsert (items, row)", last="y = ConcatFromSequence <axis=1, new_axis=1> (all)"),
        loop("n2 = Neg (row) some = SequenceInsert (items, row) more = SequenceInsert (some, n2)", STARTED),
        loop(f"{POSITIVE} more = SequenceInsert (items, kept)"),
        loop(f"{POSITIVE} more = SequenceInsert (items, kept)", last="y = SequenceAt (all, unit)"),
        loop(SOMETIMES, STARTED, "y = ConcatFromSequence <axis=0, new_axis=1> (all)"),
        loop("old = SequenceAt (items, back) new = Add (old, row) more = SequenceInsert (items, new)", STARTED),
    ],
)
def test_sequences(body, backends):
    model = build("float[T,4] x, int64 k", body, three=3, back=-1, level=0.0, **NUMBERS)
    translated(model)
    assert_matches(model, {"T": 5, "k": 1}, {"T": 2, "k": 1}, backends=backends)


def test_a_loop_that_only_appends_collects():
    graph = translated(build("float[T,4] x", loop("more = SequenceInsert (items, row)"), **NUMBERS))
    assert [node.operator.carried for node in graph.nodes if node.subgraphs] == [0]
    assert str(graph.outputs[0].shape) == "(4*T,)"


def test_a_sequence_that_changes_at_a_computed_place_is_a_list_when_the_model_runs():
    body = "n = Neg (x) q = SequenceConstruct (x, n) r = SequenceErase (q, k) y = ConcatFromSequence <axis=0> (r)"
    assert_matches(build("float[3] x, int64 k", body), {"k": 0}, {"k": 1})


def test_a_sequence_is_no_tensor():
    with pytest.raises(ulna.ModelError, match="cannot be a sequence"):
        imported(build("float[3] x", "q = SequenceConstruct (x) y = Neg (q)"))
