"""Which backend takes each layer, and what the user is told of it."""

import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ulna
from support.mock_backends import install_picky
from support.tflite_files import Layer, Subgraph, Tensor, build, litert, options, pack, write
from ulna import Placement

X = np.float32([[0.5, -1, 2]])


def tensors(names):
    return [Tensor("float32", (1, 3), name=name) for name in names]


def softmax(x, y):
    return Layer("SOFTMAX", [x], [y], options("Softmax", beta=1.0))


def sandwich():
    """The layers c and d need not wait for the softmax, although the file has them after it."""
    x, a, b, c, d, e = tensors("xabcde")
    sums = [Layer("ADD", [a, x], [c]), Layer("MUL", [c, c], [d]), Layer("ADD", [b, d], [e])]
    return write(Layer("MUL", [x, x], [a]), softmax(a, b), *sums)


def test_a_fallback_is_placed_and_logged(monkeypatch, caplog):
    compiled = install_picky(monkeypatch, "Softmax")
    for _ in ("compiled", "from the cache"):
        caplog.clear()
        with caplog.at_level(logging.INFO, "ulna"):
            model = ulna.load(sandwich(), backends=["picky", "reference"])
        assert caplog.messages == ["SOFTMAX 'b' falls back to reference (picky: no Softmax)"]
        assert sorted(model.placement, key=lambda entry: entry.layer) == [
            Placement("a", "MUL", "picky"),
            Placement("b", "SOFTMAX", "reference", (("picky", "no Softmax"),)),
            Placement("c", "ADD", "picky"),
            Placement("d", "MUL", "picky"),
            Placement("e", "ADD", "picky"),
        ]
        np.testing.assert_allclose(model.run(X)["e"], litert(sandwich())({"x": X})["e"], rtol=1e-6)
    assert [len(graph.nodes) for graph in compiled[:2]] == [3, 1]


def test_the_first_willing_backend_takes_all(monkeypatch):
    compiled = install_picky(monkeypatch)
    model = ulna.load(sandwich(), backends=["reference", "picky"])
    assert {(entry.backend, entry.declined) for entry in model.placement} == {("reference", ())}
    assert compiled == []


def test_one_error_lists_every_unsupported_layer(monkeypatch):
    compiled = install_picky(monkeypatch, "Softmax")
    x, a, b, c, d = tensors("xabcd")
    data = write(Layer("Mystery", [x], [a]), Layer("ADD", [a, a], [b]), softmax(b, c), Layer("Enigma", [c], [d]))
    with pytest.raises(ulna.UnsupportedError) as refusal:
        ulna.load(data, backends=["picky"])
    heading, *lines = str(refusal.value).splitlines()
    assert heading.startswith("3 layer(s)")
    for line, part in zip(lines, ["Mystery 'a'", "SOFTMAX 'c' (picky: no Softmax)", "Enigma 'd'"], strict=True):
        assert part in line
    assert compiled == []


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.booleans(), st.integers(0, 99), st.integers(0, 99), st.booleans()), min_size=1, max_size=9)
)
def test_any_split_gives_the_same_results(steps):
    values, layers, outputs = tensors("x"), [], []
    for is_softmax, left, right, is_output in steps:
        a, b, (y,) = values[left % len(values)], values[right % len(values)], tensors([f"v{len(values)}"])
        layers.append(softmax(a, y) if is_softmax else Layer("ADD", [a, b], [y]))
        values.append(y)
        outputs += [y] * (is_output or len(layers) == len(steps))
    data = pack(build(Subgraph(layers, outputs=outputs[::-1])))
    with pytest.MonkeyPatch.context() as patch:
        install_picky(patch, "Softmax")
        results = ulna.load(data, backends=["picky", "reference"]).run(X)
    for name, expected in litert(data)({"x": X}).items():
        np.testing.assert_allclose(results[name], expected, rtol=1e-4, atol=1e-30)
