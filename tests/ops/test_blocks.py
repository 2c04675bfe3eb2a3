"""Layers with weights in blocks, against float64 products of weights that are expanded here."""

from dataclasses import dataclass

import numpy as np
import pytest

import ulna
from support.c_programs import Machine, Subject
from support.opencl_devices import OPENCL, require_device
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.graph import Element, Graph, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.lowering.block_product import RoundRuns
from ulna.lowering.fusion import fuse
from ulna.lowering.lower import lower
from ulna.ops.blocks import BlockDense, BlockGather, Blocks, block_dense
from ulna.ops.elementwise import Arithmetic, Binary

LEVELS = tuple(np.sinh(np.linspace(-1, 1.2, 16)).tolist())


@dataclass
class Layer:
    blocks: Blocks
    outputs: int
    rounds: bool = False
    zero_points: str | None = None

    def __post_init__(self):
        blocks, random = self.blocks, np.random.default_rng(self.outputs)
        shape = self.outputs, blocks.count
        codes = random.integers(0, 2**blocks.bits, (*shape, blocks.size), np.uint8)
        codes[0], codes[1] = 2**blocks.bits - 1, 0  # With inputs of one magnitude, the largest sums.
        scales = random.uniform(-2, 2, shape).astype(np.float16 if self.outputs % 2 else np.float32) / 2**blocks.bits
        origins = random.uniform(0, 2**blocks.bits, shape).astype(self.zero_points) if self.zero_points else None
        steps = codes - (2.0 ** (blocks.bits - 1) if origins is None else origins[..., None].astype(float))
        weights = (np.array(blocks.levels)[codes] if blocks.levels else steps) * scales[..., None]
        self.weights, self.bias = weights.reshape(self.outputs, -1)[:, : blocks.depth], random.random(self.outputs, "f")
        packed = codes if blocks.bits == 8 else codes[..., 0::2] + 16 * codes[..., 1::2]
        self.tensors = constant(packed), constant(scales), None if origins is None else constant(origins)

    def __str__(self):
        blocks = self.blocks
        return f"{blocks.bits}-{blocks.size}-{'rounded' if self.rounds else 'float'}-{self.zero_points}"

    def applied(self, x):
        return apply(BlockDense(self.blocks, self.rounds), x, *self.tensors, constant(self.bias))

    def graph(self, rows):
        x = placeholder(Element(np.float32).of_shape((rows, self.blocks.depth)), "x")
        return Graph([x], [self.applied(x)], ["y"])

    def sample(self, rows):
        """Each eight inputs reach 127 steps of their row's size, so that rounding them changes nothing."""
        random = np.random.default_rng(rows)
        steps = random.integers(-127, 128, (rows, self.blocks.depth))
        steps[:, ::8], steps[1:2] = -127, 127
        x = (steps * 2.0 ** random.integers(-9, -6, (rows, 1))).astype(np.float32)
        return x, (x @ self.weights.T + self.bias).astype(np.float32)


def assert_close(y, expected):
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=2e-4)


LAYERS = [
    Layer(Blocks(600, 32), 69, rounds=True),
    Layer(Blocks(200, 128), 32, rounds=True, zero_points="float32"),
    Layer(Blocks(70, 16, 8), 7, rounds=True, zero_points="uint8"),
    Layer(Blocks(300, 64), 40),
    Layer(Blocks(48, 24, levels=LEVELS), 33),
    Layer(Blocks(64, 32, 8), 5, rounds=True),
    Layer(Blocks(40, 8), 9, rounds=True),
    Layer(Blocks(50, 32, 8), 64, zero_points="uint8"),
]


@pytest.mark.parametrize("backend", ["reference", "cpu", OPENCL])
@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_products_for_any_number_of_rows(layer, backend):
    model = ulna.load(layer.graph(symbol("rows")), backends=[backend], threads=2)
    for x, expected in map(layer.sample, (1, 2, 3, 9, 0, 203)):
        assert_close(model.run(x)["y"], expected)


@pytest.mark.parametrize("target", ["x86-64-v2", "cortex-a53", "cortex-a76", "neoverse-v1", "cortex-a7"])
def test_products_on_other_targets(target, tmp_path, thorough):
    machine, subjects = Machine(target), []
    for number, layer in enumerate(LAYERS if thorough else LAYERS[:1]):
        x, expected = layer.sample(13)
        ulna.export(layer.graph(len(x)), tmp_path, target=target, name=f"layer{number}")
        subjects.append(Subject(f"layer{number}", [{"x": x}], {"y": expected}))
    for subject, (_, (status, outputs)) in zip(subjects, machine.perform(tmp_path, subjects, "i1"), strict=True):
        assert status == 0
        assert_close(outputs["y"], subject.outputs["y"])


def test_products_on_newer_x86(newer_processor, thorough):
    for layer in LAYERS if thorough else LAYERS[:1]:
        model = ulna.load(layer.graph(symbol("rows")), backends=["cpu"])
        for x, expected in map(layer.sample, (1, 9)):
            assert_close(model.run(x)["y"], expected)


@pytest.mark.parametrize("layer", LAYERS[2::4], ids=str)
def test_products_with_the_portable_recipes(layer, monkeypatch):
    monkeypatch.setattr("ulna.backends.cpu.compiler.recipes_for", Recipes)
    x, expected = layer.sample(5)
    assert_close(ulna.load(layer.graph(len(x)), backends=["cpu"]).run(x)["y"], expected)


def test_products_on_opencl():
    require_device()
    x, expected = LAYERS[1].sample(3)
    assert_close(ulna.load(LAYERS[1].graph(3), backends=["opencl"]).run(x)["y"], expected)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_run_of_a_rounded_input_has_its_own_scale(backend):
    x = placeholder(Element(np.float32).of_shape((3, 64)), "x")
    identity = block_dense(x, np.eye(64), rounds_input=True)
    values = np.zeros((3, 64), np.float32)
    values[0, :2], values[0, 32:34], values[2, 5] = (127, 1.6), (-127 / 64, 1.4 / 64), np.nan
    y = ulna.load(Graph([x], [identity], ["y"]), backends=[backend]).run(values)["y"]
    values[0, 1], values[0, 33], values[2] = 2, 1 / 64, np.nan
    np.testing.assert_allclose(y, values, atol=1e-6)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("layer", LAYERS[1::3], ids=str)
def test_gathers(layer, backend):
    indices = placeholder(Element(np.int64).of_shape((2, symbol("count"))), "indices")
    rows = apply(BlockGather(layer.blocks, wraps_negative=True), indices, *layer.tensors)
    model, wanted = ulna.load(Graph([indices], [rows], ["y"]), backends=[backend]), np.array([[0, -1], [31, 2]])
    np.testing.assert_allclose(model.run(wanted)["y"], layer.weights[wanted], rtol=1e-3, atol=1e-6)
    with pytest.raises(ulna.InputError, match="out of range"):
        model.run(wanted + layer.outputs)


def test_products_share_a_rounded_input_and_take_an_epilogue():
    layer = Layer(Blocks(64, 32), 8, rounds=True)
    x = placeholder(Element(np.float32).of_shape((symbol("batch"), symbol("rows"), layer.blocks.depth)), "x")
    gated = apply(Binary(Arithmetic.MULTIPLY), layer.applied(x), layer.applied(x))
    kinds = [type(task.primitive) for task in fuse(lower(Graph([x], [gated], ["y"])))]
    assert (len(kinds), kinds.count(RoundRuns)) == (3, 1)


@pytest.mark.parametrize(("bits", "block_size", "error"), [(4, 32, 0.1), (8, None, 0.01)])
def test_quantizing_float_weights(bits, block_size, error):
    weights = np.random.default_rng(0).standard_normal((20, 100), np.float32)
    weights[3] = 0
    x = placeholder(Element(np.float32).of_shape((100, 100)), "x")
    graph = Graph([x], [block_dense(x, weights, bits=bits, block_size=block_size)], ["y"])
    restored = ulna.load(graph, backends=["reference"]).run(np.eye(100, dtype=np.float32))["y"].T
    assert np.linalg.norm(restored - weights) < error * np.linalg.norm(weights)


def test_tensors_that_do_not_fit_are_refused():
    layer = LAYERS[0]
    x, (codes, scales, _) = layer.graph(1).inputs[0], layer.tensors
    with pytest.raises(ulna.ModelError, match="does not hold rows of 600 codes"):
        apply(BlockDense(layer.blocks), x, constant(codes.data[:, 1:]), scales)
    with pytest.raises(ulna.ModelError, match="the scales"):
        apply(BlockDense(layer.blocks), x, codes, constant(scales.data[1:]))
    with pytest.raises(ulna.ModelError, match="the zero points"):
        apply(BlockDense(layer.blocks), x, codes, scales, constant(scales.data[:, 1:]))
