"""The cpu backend against the reference, on random chains of layers with awkward shapes.

A tiny cache and free barriers make even these small networks run in bands and on several threads.
"""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ulna
from ulna.backends.cpu import chains, compiler, objects, selection, targets
from ulna.backends.cpu.recipes.portable import Recipes
from ulna.graph import Element, Graph, Quantization, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.ops.elementwise import Arithmetic, Binary, Clamp
from ulna.ops.linear import Convolution
from ulna.ops.movement import Pad
from ulna.ops.pooling import Pool, Pooling
from ulna.ops.windows import Window
from ulna.runtime.artifact import ConstantPool

CHANNELS = st.sampled_from([1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 33, 48])
PAIRS = {limit: st.tuples(st.integers(1, limit), st.integers(1, limit)) for limit in (2, 3, 4)}
LAYER = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["pointwise", "dense", "depthwise", "depthwise", "residual", "pool", "pad"]),
        "channels": CHANNELS,
        "size": PAIRS[4],
        "strides": st.sampled_from([(1, 1), (1, 1), (2, 2), (1, 3), (3, 1)]),
        "dilations": st.sampled_from([(1, 1), (1, 1), (2, 3)]),
        "extra_padding": st.sampled_from([0, 0, 0, 5]),
        "clamped": st.booleans(),
        "gain": st.sampled_from([1, 1, 1, 300]),
    }
)
NETWORK = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["float32", "int8", "uint8"]),
        "shape": st.tuples(st.integers(1, 3), st.integers(1, 30), st.integers(1, 20), CHANNELS),
        "layers": st.lists(LAYER, min_size=1, max_size=4),
        "seed": st.integers(0, 2**16),
    }
)


def element(random, dtype):
    if dtype == "float32":
        return Element(np.dtype(dtype))
    middle = 128 * (dtype == "uint8")
    return Element(np.dtype(dtype), Quantization(random.uniform(0.01, 0.03), middle + random.integers(-60, 60)))


def values(random, dtype, shape):
    if dtype == "float32":
        return random.uniform(-1, 1, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def convolution(random, x, window, channels, groups, gain):
    dtype, shape = x.dtype.name, (channels, *window.size, x.shape[-1] // groups)
    spread = np.prod(shape[1:]) ** -0.5
    if dtype == "float32":
        operands = (
            constant(values(random, dtype, shape) * np.float32(spread)),
            constant(values(random, dtype, channels)),
        )
    else:
        scales = gain * spread / 127 * random.uniform(0.5, 2, channels if dtype == "int8" else 1)
        quantization = Quantization(scales, 0 if dtype == "int8" else random.integers(256), axis=0)
        bias = random.integers(-999, 999, channels, np.int32)
        operands = constant(values(random, dtype, shape), quantization), constant(bias)
    return apply(Convolution(window, groups, result=element(random, dtype)), x, *operands)


def add_layer(random, x, kind, channels, size, strides, dilations, extra_padding, clamped, gain):
    window = Window.valid(size, strides, dilations).padded_to_same(x.shape[1:3])
    if kind == "pool":
        return apply(Pool(Pooling.MAXIMUM if clamped else Pooling.AVERAGE, window), x)
    if kind == "pad":
        return apply(Pad(((0, 0), (size[0], extra_padding), (0, size[1]), (0, int(clamped)))), x)
    if kind == "residual":
        branch = convolution(random, x, Window.valid(size).padded_to_same(x.shape[1:3]), x.shape[-1], 1, 1)
        return apply(Binary(Arithmetic.ADD, element(random, x.dtype.name)), x, branch)
    if extra_padding:  # More than the window spans, so that some outputs see nothing else.
        x = apply(Pad(((0, 0), (extra_padding,) * 2, (extra_padding, 0), (0, 0))), x)
    if kind == "depthwise":
        y = convolution(random, x, window, x.shape[-1] * (1 + (channels == 2)), x.shape[-1], gain)
    else:
        y = convolution(random, x, Window.valid((1, 1)) if kind == "pointwise" else window, channels, 1, gain)
    return apply(Clamp((0, 2)), y) if clamped else y


def build(network, shape):
    random = np.random.default_rng(network["seed"])
    y = x = placeholder(element(random, network["dtype"]).of_shape(shape), "x")
    for layer in network["layers"]:
        y = add_layer(random, y, **layer)
    return Graph([x], [y], ["y"])


def compare(graph, dtype, shapes, threads=(1, 3)):
    reference = ulna.load(graph, backends=["reference"])
    with pytest.MonkeyPatch.context() as patch:
        small = dataclasses.replace(selection.runnable("native"), level_2_cache_bytes=24 << 10)
        patch.setattr(selection, "runnable", lambda _: small)
        patch.setattr(chains, "PHASE_CYCLES", 1)
        for count in threads:
            model = ulna.load(graph, backends=["cpu"], threads=count)
            for shape, seed in itertools.product(shapes, range(2)):  # A second run meets the first one's leftovers.
                x = values(np.random.default_rng(seed), dtype, shape)
                np.testing.assert_allclose(model.run(x)["y"], reference.run(x)["y"], 0, 1e-4 * (dtype == "float32"))


@settings(max_examples=60)
@given(NETWORK)
def test_fixed_shapes(network):
    compare(build(network, network["shape"]), network["dtype"], [network["shape"]])


@settings(max_examples=20)
@given(NETWORK)
def test_symbolic_shapes_compile_once(network):
    channels = network["shape"][3]
    graph = build(network, (symbol("batch"), symbol("height"), symbol("width"), channels))
    shapes = [network["shape"], (1, 1, 1, channels), (2, 19, 23, channels)]
    selection.runnable("native")  # A self-check would count too.
    compiles, finish = [], objects.Builder.finish
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects.Builder, "finish", lambda builder: compiles.append(1) or finish(builder))
        compare(graph, network["dtype"], shapes, threads=[2])
    assert len(compiles) == 1


@pytest.mark.parametrize(
    ("shape", "channels", "symbolic"),
    [((2, 9, 13, 19), 27, False), ((1, 8, 8, 16), 16, False), ((1, 7, 9, 33), 40, True)],
)
def test_winograd(shape, channels, symbolic):
    """Odd extents, and bands of odd height, leave patches hanging over an edge."""
    layer = {
        "channels": channels,
        "size": (3, 3),
        "strides": (1, 1),
        "dilations": (1, 1),
        "extra_padding": 0,
        "gain": 1,
    }
    layers = [layer | {"kind": "dense", "clamped": True}, layer | {"kind": "residual", "clamped": False}]
    declared = (1, symbol("height"), symbol("width"), shape[3]) if symbolic else shape
    graph = build({"dtype": "float32", "seed": 1, "layers": layers}, declared)
    assert "winograd" in compiler.Compilation(graph, targets.host(), ConstantPool()).steps[1].extent.description
    compare(graph, "float32", [shape, *[(1, 1, 1, shape[3]), (1, 2, 30, shape[3])] * symbolic])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
@pytest.mark.parametrize("channels", [4, 8, 16])
def test_pixels_of_one_vector_or_half_of_one(dtype, channels):
    """Such pixels are narrowed in pairs or use shorter vectors, and a strided 1x1 window stages only what it meets."""
    layer = {"channels": channels, "dilations": (1, 1), "extra_padding": 0, "clamped": False, "gain": 1}
    kinds = [("dense", 3, 1), ("residual", 3, 1), ("dense", 1, 2), ("depthwise", 3, 2)]
    layers = [layer | {"kind": kind, "size": (size, size), "strides": (step, step)} for kind, size, step in kinds]
    compare(build({"dtype": dtype, "seed": 2, "layers": layers}, (2, 7, 24, 3)), dtype, [(2, 7, 24, 3)], threads=[1])


@pytest.mark.parametrize("weight", [64, -64, 65, -65])
def test_the_largest_bytes_never_saturate(weight):
    """Weights within 64 go through `vpmaddubsw` on x86, whose pairs of products must fit 16 bits."""
    x = placeholder(Element(np.dtype(np.uint8)).of_shape((1, 3, 5, 12)), "x")
    weights = constant(np.full((9, 1, 1, 12), weight, np.int8))
    y = apply(Convolution(Window.valid((1, 1)), result=Element(np.dtype(np.int32))), x, weights)
    model = ulna.load(Graph([x], [y], ["y"]), backends=["cpu"])
    assert (model.run(np.full(x.shape, 255, np.uint8))["y"] == 12 * 255 * weight).all()


@settings(max_examples=15)
@given(NETWORK)
def test_portable_recipes(network):
    """As on a processor that has no recipes of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "recipes_for", Recipes)
        compare(build(network, network["shape"]), network["dtype"], [network["shape"]], threads=[1])
