"""The attention kernels against the operator's NumPy meaning, which the ONNX tests hold to ONNX Runtime."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import ulna
from support.c_programs import Machine, Subject
from support.opencl_devices import OPENCL, require_device
from ulna.backends.cpu.kernels import dispatch
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.graph import Element, Graph, constant, placeholder
from ulna.graph.dimensions import substitute, symbol
from ulna.graph.rewrite import apply
from ulna.ops.attention import Attention
from ulna.ops.layouts import transpose
from ulna.ops.linear import Convolution
from ulna.ops.windows import Window

B, S, T = map(symbol, "BST")
OPTIONAL = {"mask": "bool", "bias": "float32", "lengths": "int32", "offsets": "int32", "sinks": "float32"}


@dataclass
class Problem:
    operator: Attention
    heads: tuple[int, int] = (2, 1)
    depths: tuple[int, int] = (8, 8)
    extras: dict = field(default_factory=dict)
    """The shapes of optional inputs."""
    dtype: str = "float32"

    def graph(self, **sizes):
        """Queries and values come with their positions first, as a projection leaves them."""
        (heads, key_heads), (depth, value_depth) = self.heads, self.depths
        shapes = {"q": (B, S, heads, depth), "k": (B, key_heads, T, depth), "v": (B, T, key_heads, value_depth)}
        inputs = {}
        for name, shape in (shapes | self.extras).items():
            element = Element(OPTIONAL.get(name, self.dtype))
            inputs[name] = placeholder(element.of_shape(substitute(n, sizes) for n in shape), name)
        query, value = (transpose(inputs[name], (0, 2, 1, 3)) for name in "qv")
        result = apply(self.operator, query, inputs["k"], value, *map(inputs.get, OPTIONAL))
        return Graph(list(inputs.values()), [result], ["y"])

    def feed(self, **sizes):
        random, arrays = np.random.default_rng(list(sizes.values())), {}
        for value in self.graph(**sizes).inputs:
            numbers = 2 * random.standard_normal(value.shape)
            if value.dtype == np.int32:
                numbers = random.integers(-3, sizes["T"] + 3, value.shape)
            arrays[value.name] = numbers > -1 if value.dtype == bool else numbers.astype(value.dtype)
        return arrays

    def check(self, got, **sizes):
        expected = ulna.load(self.graph(**sizes), backends=["reference"]).run(self.feed(**sizes))["y"]
        tolerance = 2e-5 if self.dtype == "float32" else 4e-3
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


PROBLEMS = {
    "causal": Problem(Attention(0.125, ahead=0), (6, 2), (64, 64)),
    "everything": Problem(
        Attention(0.4, behind=70, ahead=2, offset=1, soft_cap=9),
        (7, 1),
        (13, 19),
        {"mask": (S, T), "bias": (B, 7, S, T), "lengths": (B,), "offsets": (B,), "sinks": (7,)},
    ),
    "masked rows": Problem(Attention(1, masked_rows_are_nan=True), (1, 1), (3, 1), {"mask": (B, 1, S, 1)}),
    "padding": Problem(Attention(0.3, masked_score=-3e38), (2, 2), (4, 40), {"mask": (B, 1, 1, T)}, "float16"),
    "large heads": Problem(Attention(0.02, ahead=1), (4, 2), (300, 5), {"sinks": (4,)}),
}
SIZES = [(1, 1), (1, 131), (2, 3), (16, 48), (19, 1), (29, 50), (70, 147), (3, 0), (0, 3)]


@pytest.mark.parametrize("backend", ["cpu", OPENCL])
@pytest.mark.parametrize("name", PROBLEMS)
def test_one_kernel_serves_all_lengths(name, backend):
    problem = PROBLEMS[name]
    model = ulna.load(problem.graph(), backends=[backend], threads=2)
    for queries, keys in SIZES:
        sizes = {"B": 2, "S": queries, "T": keys}
        problem.check(model.run(problem.feed(**sizes))["y"], **sizes)


@pytest.mark.parametrize(("backend", "queries", "keys"), [("cpu", 1, 2), ("cpu", 45, 97), ("opencl", 5, 9)])
def test_known_lengths(backend, queries, keys):
    if backend == "opencl":
        require_device()
    problem, sizes = PROBLEMS["everything"], {"B": 2, "S": queries, "T": keys}
    problem.check(ulna.load(problem.graph(**sizes), backends=[backend]).run(problem.feed(**sizes))["y"], **sizes)


@pytest.mark.parametrize("backend", ["reference", "cpu", OPENCL])
@pytest.mark.parametrize("queries", [1, 32])
def test_extreme_scores_and_hidden_rubbish(backend, queries):
    """All values are their key's number, so a result says which keys had weight."""
    problem = Problem(Attention(1), (1, 1), (4, 4), {"bias": (B, 1, 1, T), "lengths": (B,)})
    sizes = {"B": 5, "S": queries, "T": 100}
    feed = problem.feed(**sizes) | {"lengths": np.int32([100, 100, 100, 100, 3])}
    feed["q"][:], feed["bias"][:], feed["v"][:] = 0, 0, np.arange(100)[:, None, None]
    feed["bias"][0], feed["bias"][1], feed["bias"][2, ..., 77] = np.finfo(np.float32).min, -np.inf, 1e30
    feed["k"][3, 0, 5] = feed["k"][4, 0, 3:] = feed["v"][4, 3:] = np.nan
    got = ulna.load(problem.graph(**sizes), backends=[backend]).run(feed)["y"]
    for sequence, mean in zip(got, [49.5, 0, 77, np.nan, 1], strict=True):
        np.testing.assert_allclose(sequence, mean, rtol=1e-6)


def test_memory_is_linear_in_the_sequence():
    """The scores of these lengths would be more elements than a tensor may have."""
    problem, sizes = Problem(Attention(1, behind=0, ahead=0), (1, 1), (4, 4)), {"B": 1, "S": 70_000, "T": 70_000}
    feed = problem.feed(**sizes)
    got = ulna.load(problem.graph(), backends=["cpu"]).run(feed)["y"]
    np.testing.assert_allclose(got[0, 0], feed["v"][0, :, 0], rtol=1e-6)


@pytest.mark.parametrize("target", ["cortex-a76", "cortex-a7", "x86-64-v2"])
def test_other_processors(target, tmp_path):
    problem, sizes = PROBLEMS["everything"], {"B": 2, "S": 35, "T": 81}
    ulna.export(problem.graph(**sizes), tmp_path, target=target, name="attention")
    subject = Subject("attention", [problem.feed(**sizes)], {"y": np.empty((2, 7, 35, 19), np.float32)})
    ((_, (status, outputs)),) = Machine(target).perform(tmp_path, [subject], "i1")
    assert status == 0
    problem.check(outputs["y"], **sizes)


def test_the_tiles_of_avx_512(monkeypatch, tmp_path):
    """The kernel is plain vector IR, which LLVM splits for a processor with narrower vectors."""

    def widened(recipes, _):
        recipes = Recipes(recipes.target)
        recipes.vector_bytes, recipes.registers = 64, 32
        return recipes

    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dispatch, "_narrowed", widened)
    problem, sizes = PROBLEMS["everything"], {"B": 1, "S": 35, "T": 81}
    problem.check(ulna.load(problem.graph(**sizes), backends=["cpu"]).run(problem.feed(**sizes))["y"], **sizes)


def test_a_layer_that_takes_the_result_in_bands():
    problem, sizes = PROBLEMS["causal"], {"B": 2, "S": 20, "T": 20}
    attention, feed = problem.graph(**sizes), problem.feed(**sizes)
    layer = Convolution(Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1))))
    result = apply(layer, attention.outputs[0], constant(np.full((2, 3, 3, 64), 0.01, np.float32)))
    graph = Graph(attention.inputs, [result], ["y"])
    got, expected = (ulna.load(graph, backends=[name], threads=2).run(feed)["y"] for name in ("cpu", "reference"))
    np.testing.assert_allclose(got, expected, atol=1e-5)
