"""Large dense layers with an open number of rows, against NumPy's products in int64 and float64."""

import numpy as np
import pytest

import ulna
from support.c_programs import Machine, Subject
from ulna.backends.cpu.recipes.outliers import clear_outliers
from ulna.graph import Element, Graph, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.ops.linear import Dense

OUTPUTS, DEPTH = 75, 443


def integer_weights(kind):
    random = np.random.default_rng(0)
    if kind == "nibbles":
        return random.integers(-8, 8, (OUTPUTS, DEPTH), np.int8)
    if kind == "full range":
        return random.integers(-128, 128, (OUTPUTS, DEPTH), np.int8)
    weights = random.normal(0, 12, (OUTPUTS, DEPTH)).astype(np.int8)
    weights[3, :16], weights[-1, -11:], weights[40, 8:14] = 127, -128, (64, 64, -128, 0, 0, 1)
    return weights


def layer(weights, rows):
    is_float = weights.dtype == np.float32
    x = placeholder(Element(np.float32 if is_float else np.uint8).of_shape((rows, DEPTH)), "x")
    return Graph([x], [apply(Dense(result=None if is_float else Element(np.int32)), x, constant(weights))], ["y"])


def codes(rows):
    """The first row is the worst for saturation."""
    x = np.random.default_rng(rows).integers(0, 256, (rows, DEPTH), np.uint8)
    x[:1] = 255
    return x


@pytest.mark.parametrize("kind", ["few outliers", "full range", "nibbles"])
def test_integer_sums_are_exact_for_any_number_of_rows(kind):
    weights = integer_weights(kind)
    model = ulna.load(layer(weights, symbol("rows")), backends=["cpu"], threads=2)
    for x in map(codes, (1, 2, 5, 7, 13, 200)):
        np.testing.assert_array_equal(model.run(x)["y"], x.astype(np.int64) @ weights.T)


def test_outliers_of_a_matrix_that_is_searched_in_parts():
    weights, x = np.tile(integer_weights("few outliers"), (17, 1)), codes(5)
    y = ulna.load(layer(weights, len(x)), backends=["cpu"]).run(x)["y"]
    np.testing.assert_array_equal(y, x.astype(np.int64) @ weights.T)


def test_floats_for_any_number_of_rows():
    weights = np.random.default_rng(0).standard_normal((OUTPUTS, DEPTH), np.float32)
    model = ulna.load(layer(weights, symbol("rows")), backends=["cpu"], threads=2)
    for x in (codes(rows) / np.float32(255) for rows in (1, 2, 7, 13)):
        np.testing.assert_allclose(model.run(x)["y"], x.astype(np.float64) @ weights.T, atol=1e-4)


@pytest.mark.parametrize(("kind", "bytes_a_weight"), [("few outliers", 1), ("full range", 1), ("nibbles", 0.5)])
def test_weights_stay_narrow(kind, bytes_a_weight, tmp_path):
    sizes = []
    for copies in (4, 8):
        ulna.export(layer(np.tile(integer_weights(kind), (copies, 1)), 1), tmp_path, target="x86-64-v3", name="m")
        sizes.append((tmp_path / "m.o").stat().st_size)
    assert sizes[1] - sizes[0] < 1.25 * bytes_a_weight * 4 * OUTPUTS * DEPTH


@pytest.mark.whole_table
@pytest.mark.parametrize("target", ["x86-64-v2", "cortex-a53", "neoverse-v1", "cortex-a7"])
def test_other_targets(target, tmp_path):
    machine, subjects = Machine(target), []
    for kind, rows in (("few outliers", 1), ("nibbles", 5)):
        weights, x = integer_weights(kind), codes(rows)
        ulna.export(layer(weights, rows), tmp_path, target=target, name=f"rows{rows}")
        subjects.append(Subject(f"rows{rows}", [{"x": x}], {"y": x.astype(np.int32) @ weights.T}))
    for subject, (_, (status, outputs)) in zip(subjects, machine.perform(tmp_path, subjects, "i1"), strict=True):
        assert status == 0
        np.testing.assert_array_equal(outputs["y"], subject.outputs["y"])


def test_what_outliers_leave_cannot_overflow():
    weights = integer_weights("full range")
    kept = weights.copy()
    clear_outliers(kept)
    assert ((kept == weights) | (kept == 0)).all()
    assert kept.any()
    chains = np.pad(kept.astype(int), ((0, 0), (0, -DEPTH % 8))).reshape(-1, 8)
    for lane in (chains[:, [0, 1, 4, 5]], chains[:, [2, 3, 6, 7]]):
        assert 255 * max(lane.clip(0).sum(1).max(), (-lane).clip(0).sum(1).max()) < 2**15
