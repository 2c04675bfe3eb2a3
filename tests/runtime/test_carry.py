"""`carry`: outputs that feed inputs on the next run."""

import pickle

import numpy as np
import pytest

import ulna
from support.decoders import CARRY, EMPTY, STEP, conversation
from support.onnx_files import build, noise

on_both_backends = pytest.mark.parametrize("backends", [["cpu"], ["reference"]], ids="".join)
TOTAL = build("float[3] x, float[3] before", "after = Add(x, before) y = Neg(after)", "y, after").SerializeToString()


def talk(model, lengths, seed=0):
    for step, (x, expected) in enumerate(conversation(lengths, seed)):
        results = model.run({"x": x} if step else {"x": x, "past": EMPTY})
        assert list(results) == ["y"]
        np.testing.assert_allclose(results["y"], expected, 1e-4, 1e-5)
        yield


@on_both_backends
def test_a_cache_grows_and_starts_again_when_it_is_given(backends):
    model = ulna.load(STEP, backends=backends, carry=CARRY)
    assert ([spec.name for spec in model.inputs], [spec.name for spec in model.outputs]) == (["x", "past"], ["y"])
    for seed in range(2):
        list(talk(model, [3, *[1] * 12, 40, 0, 1], seed))
    list(talk(pickle.loads(pickle.dumps(model)), [2, 1]))


def test_a_token_does_not_move_the_cache():
    model = ulna.load(STEP, carry=CARRY)
    stores = [model._memory._arrays[0] for _ in talk(model, [1] * 200)]
    assert len(set(map(id, stores))) <= 8


@on_both_backends
def test_a_failed_run_leaves_the_cache(backends):
    model = ulna.load(STEP, backends=backends, carry=CARRY)
    for _ in talk(model, [3, 1, 1, 1]):
        with pytest.raises(ulna.InputError):
            model.run({"x": noise(3, 2, 1, 8)})


def test_a_given_cache_is_never_written():
    model, past = ulna.load(STEP, carry=CARRY), noise(1, 2, 4, 8)
    past.flags.writeable = False
    results = [model.run({"x": noise(1, 2, 1, 8), "past": past})["y"] for _ in range(2)]
    np.testing.assert_array_equal(*results)


@on_both_backends
def test_a_fixed_shape_starts_as_zeros(backends):
    model, x = ulna.load(TOTAL, backends=backends, carry={"before": "after"}), np.float32([1, 2, 3])
    assert [model.run(x)["y"][2] for _ in range(3)] == [-3, -6, -9]
    assert [model.run({"x": x, "before": 10 * x})["y"][2], model.run(x)["y"][2]] == [-33, -36]
    model.reset()
    assert model.run(x)["y"][2] == -3


def test_an_open_shape_must_be_given_after_a_reset():
    model = ulna.load(STEP, carry=CARRY)
    list(talk(model, [2]))
    model.reset()
    with pytest.raises(ulna.InputError, match=r"'past'.* must give it"):
        model.run({"x": noise(1, 2, 1, 8)})


@pytest.mark.parametrize(
    ("carry", "message"),
    [({"then": "present"}, "no input 'then'"), ({"past": "now"}, "no output 'now'"), (["past"], "must map")],
)
def test_wrong_pairs(carry, message):
    with pytest.raises(ulna.InputError, match=message):
        ulna.load(STEP, carry=carry)


def test_types_must_agree():
    with pytest.raises(ulna.InputError, match="cannot feed"):
        ulna.load(build("float[3] x", "y = Concat<axis=0>(x, x)").SerializeToString(), carry={"x": "y"})
