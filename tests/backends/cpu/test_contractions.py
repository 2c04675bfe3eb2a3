"""Convolution, depthwise and Winograd kernels on each kind of dot product, against the reference."""

import numpy as np
import pytest

import ulna
from backends.cpu.test_shapes import add_layer, compare, convolution, element, values
from support.c_programs import Machine, Subject
from ulna.backends.cpu import targets
from ulna.backends.cpu.compiler import Compilation
from ulna.graph import Element, Graph, Quantization, constant, placeholder
from ulna.graph.dimensions import symbol
from ulna.graph.rewrite import apply
from ulna.ops.linear import Convolution, Dense
from ulna.ops.rounding import Rounding
from ulna.ops.windows import Window
from ulna.runtime.artifact import ConstantPool


def check(graph, feed, target, folder):
    """Gives the exported code's instructions."""
    machine, want = Machine(target), ulna.load(graph, backends=["reference"]).run(feed)
    ulna.export(graph, folder, target=target, name="net")
    ((_, (status, got)),) = machine.perform(folder, [Subject("net", [feed], want)], "i1")
    assert status == 0
    for name, array in want.items():
        np.testing.assert_allclose(got[name], array, 0, 1e-4 * (array.dtype.kind == "f"), err_msg=name)
    return machine.tool(folder, "objdump", "--disassemble", "net.o")


def layers(random, dtype, specifications):
    """Side by side, each with an input of its own."""
    inputs, outputs, feed = [], [], {}
    for shape, size, strides, channels in specifications:
        inputs.append(x := placeholder(element(random, dtype).of_shape((1, *shape)), f"x{len(inputs)}"))
        window = Window.valid(size, strides).padded_to_same(shape[:2])
        outputs.append(convolution(random, x, window, channels or shape[2], 1 if channels else shape[2], 1))
        feed[x.name] = values(random, dtype, x.shape)
    return Graph(inputs, outputs, list(map(str, specifications))), feed


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("cortex-a72", "int8"), ("cortex-a72", "uint8"), ("cortex-a76", "uint8"), ("cortex-a7", "uint8")],
)
def test_bytes_are_exact(target, dtype, tmp_path):
    """The depths end in each part of a load, and uint8 weights less their zero point exceed a byte."""
    specifications = [((3, 5, 3), (3, 3), (2, 2), 8), ((2, 5, 40), (1, 1), (1, 1), 20)]
    specifications += [((4, 3, 11), (3, 3), (1, 1), None), ((3, 2, 8), (9, 4), (1, 2), None)]
    listing = check(*layers(np.random.default_rng(0), dtype, specifications), target, tmp_path)
    assert {"cortex-a72": "sadalp", "cortex-a76": "sdot", "cortex-a7": "vpadal"}[target] in listing


def extreme_layer(weights, groups=1, dtype="int8", zero_point=0, rounding=Rounding.TWICE, scale=None):
    """Its inputs are all the lowest code, all the highest, or a mixture, and no output saturates."""
    limits, depth = np.iinfo(dtype), weights.shape[-1] * groups
    x = placeholder(Element(np.dtype(dtype), Quantization(1.0, limits.min)).of_shape((1, 27, 9, depth)), "x")
    codes = np.random.default_rng(0).choice([limits.min, limits.max], x.shape).astype(dtype)
    codes[:, :9], codes[:, 9:18] = limits.min, limits.max
    result = Element(np.dtype(np.int8), Quantization(scale or 600.0 * weights[0].size, 0))
    layer = Convolution(Window.valid(weights.shape[1:3]), groups, result=result, rounding=rounding)
    return Graph([x], [apply(layer, x, constant(weights.astype(dtype), Quantization(1.0, zero_point)))]), {"x": codes}


@pytest.mark.parametrize(("places", "in_bytes"), [([0, 1, 4, 5, 16], True), ([3, 11], False), ([17, 19], False)])
def test_weights_of_minus_128_cannot_overflow(places, in_bytes, tmp_path):
    weights = np.full((4, 1, 1, 20), -127)
    weights[2, 0, 0, places] = -128
    assert ("sadalp" in check(*extreme_layer(weights), "cortex-a53", tmp_path)) == in_bytes


@pytest.mark.parametrize("target", ["cortex-a53", "cortex-a76"])
@pytest.mark.parametrize(("dtype", "code", "zero_point"), [("int8", -128, 0), ("uint8", 255, 0)])
def test_the_largest_depthwise_weights(target, dtype, code, zero_point, tmp_path):
    check(*extreme_layer(np.full((8, 3, 3, 1), code), 8, dtype, zero_point), target, tmp_path)


@pytest.mark.parametrize("target", ["cortex-a76", "x86-64-v2"])
def test_requantizing_in_floats(target, tmp_path):
    weights = np.random.default_rng(0).integers(-127, 128, (12, 1, 1, 4))
    check(*extreme_layer(weights, rounding=Rounding.FLOAT32_EVEN), target, tmp_path)


def test_integer_winograd_holds_the_largest_sums(tmp_path):
    graph, feed = extreme_layer(np.full((16, 3, 3, 256), 255), dtype="uint8")
    listing = check(graph, feed, "x86-64-v2", tmp_path)
    assert "psubw" in listing  # Only the transform subtracts int16.


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_winograd_with_open_sizes_and_a_residual(dtype):
    random = np.random.default_rng(0)
    x = placeholder(element(random, dtype).of_shape((1, symbol("height"), symbol("width"), 18)), "x")
    y = add_layer(random, x, "residual", 0, (3, 3), (1, 1), (1, 1), 0, False, 1)
    compare(Graph([x], [y], ["y"]), dtype, [(1, 1, 1, 18), (1, 9, 13, 18)], threads=[2])


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_large_depthwise_window_with_any_width(dtype):
    random = np.random.default_rng(0)
    x = placeholder(element(random, dtype).of_shape((1, 5, symbol("width"), 19)), "x")
    y = convolution(random, x, Window.valid((13, 13)).padded_to_same(x.shape[1:3]), 19, 19, 1)
    compare(Graph([x], [y], ["y"]), dtype, [(1, 5, width, 19) for width in (1, 6, 7, 9, 13, 16)], threads=[1])


def test_a_dense_layer_with_any_number_of_rows():
    random = np.random.default_rng(0)
    x = placeholder(element(random, "float32").of_shape((symbol("rows"), 21)), "x")
    y = apply(Dense(), x, constant(values(random, "float32", (35, 21))))
    compare(Graph([x], [y], ["y"]), "float32", [(rows, 21) for rows in range(1, 16)], threads=[1])


@pytest.mark.parametrize(("dtype", "depthwise"), [("float32", False), ("int8", False), ("int8", True)])
def test_layers_of_different_sizes_share_a_kernel(dtype, depthwise):
    def count(*shapes):
        size = (3, 3) if depthwise else (1, 1)
        specifications = [(shape, size, (1, 1), None if depthwise else 2 * shape[2]) for shape in shapes]
        graph, _ = layers(np.random.default_rng(0), dtype, specifications)
        kernels = Compilation(graph, targets.named("x86-64-v3"), ConstantPool()).kernels.values()
        return sum("fmuladd" in (text := kernel.text("kernel")) or "pmadd" in text for kernel in kernels)

    assert count((24, 56, 48), (12, 112, 64), (30, 168, 80)) == 1


def test_a_pointwise_layer_with_few_large_weights(tmp_path):
    """Less their zero point, they are beyond a byte, one beyond it, or too much for a lane of int16 together."""
    weights = 100 + np.random.default_rng(0).integers(-20, 21, (40, 1, 1, 84))
    weights[3, 0, 0, 5], weights[17, 0, 0, 80:], weights[39, 0, 0, :2] = 255, (228, 100, 100, 100), 0
    assert "pmaddubsw" in check(*extreme_layer(weights, 1, "uint8", 100, scale=700.0), "x86-64-v2", tmp_path)
