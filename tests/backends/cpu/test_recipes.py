"""The steps that are particular to an instruction set, at the places where they could part from the meaning."""

import logging
import re
import runpy

import numpy as np
import pytest

import ulna
from backends.cpu.test_cross import check
from support import ROOT
from support.c_programs import Machine, Subject
from support.cases import Case, activation
from support.cases.linear import RELU6, VALID, convolution, dense
from support.tflite_files import Layer, Tensor, constant, litert, options, write

FLOAT16_TOLERANCE = 0.01
"""Of the largest output, for four layers whose sums have up to a few hundred terms."""


def ties(name, ratios):
    """Every code through ratios that are powers of two, so that sums of both signs lie exactly halfway."""
    x, y = Tensor("int8", (1, 16, 16, 1), 1.0, 0), Tensor("int8", (), 1.0, 3)
    scales = np.float32(ratios)
    weights = constant(np.full((len(ratios), 1, 1, 1), 3), "int8", scale=scales, zero_point=0, axis=0)
    bias = constant(np.arange(len(ratios)), "int32", scale=scales)
    layer = Layer("CONV_2D", [x, weights, bias], [y], options("Conv2D", padding=VALID, strideH=1, strideW=1))
    return Case(name, [layer], [np.arange(256).astype(np.int8).reshape(x.shape)])


def byte_table(channels):
    x = activation("int8", (256, channels), reach=4.0)
    codes = (np.arange(256)[:, None] + np.arange(channels)).astype(np.int8)
    return Case(f"table_{channels}", [Layer("TANH", [x], [Tensor("int8", (), 1 / 128, 0)])], [codes])


@pytest.mark.parametrize("target", ["neoverse-v1", "cortex-a7", "x86-64-v2"])
def test_ties_and_tables_are_exact(target, tmp_path):
    cases = [ties("shifted", 2.0 ** -np.arange(2, 11)), ties("mixed", 2.0 ** np.arange(-8, 3)), byte_table(19)]
    check(cases, target, tmp_path)


@pytest.mark.parametrize("ratio", [0.5, 2**-7, 1 / 6, 1 / 202, 0.00372, 0.013, 0.731, 3.0])
@pytest.mark.parametrize("fused", [0, RELU6])
def test_a_dense_layer_takes_every_step_where_litert_does(ratio, fused):
    """x86 replaces its float64 product by an integer one, for a ratio where the two never part."""
    x, y = Tensor("int8", (2**16, 2), 1.0, 0, name="x"), Tensor("int8", (2**16, 1), 1 / ratio, 3, name="y")
    operands = [x, constant([[127, 1]], "int8", scale=1.0), constant([0], "int32", scale=1.0)]
    data = write(Layer("FULLY_CONNECTED", operands, [y], options("FullyConnected", fusedActivationFunction=fused)))
    every_sum = np.arange(2**16, dtype=np.uint16).view(np.int8).reshape(x.shape)
    got = ulna.load(data, backends=["cpu"]).run(every_sum)["y"]
    np.testing.assert_array_equal(got, litert(data)({"x": every_sum})["y"])


def test_sdot_takes_depthwise_windows_of_any_shape(tmp_path):
    windows = [((1, 6), (1, 1), 4), ((2, 2), (2, 2), 11), ((5, 3), (1, 2), 8), ((7, 1), (1, 1), 3)]
    cases = [
        Case(str(size), [convolution("taps", activation("int8", (1, 8, 6, channels), offset=37), None, size, strides)])
        for size, strides, channels in windows
    ]
    check(cases, "cortex-a76", tmp_path)
    assert "smlal" not in Machine("cortex-a76").tool(tmp_path, "objdump", "--disassemble", "case0.o")


def float_network(gain=1.0):
    first = convolution("first", activation("float32", (1, 6, 5, 7)), 19, (3, 3), fused=RELU6, gain=gain)
    first.outputs[0].shape = (1, 6, 5, 19)
    second = convolution("second", first.outputs[0], None, (3, 3), fused=RELU6)
    second.outputs[0].shape = (1, 6, 5, 19)
    third = convolution("third", second.outputs[0], 5, (1, 1))
    third.outputs[0].shape = (1, 6, 5, 5)
    return Case("network", [first, second, third, dense("last", third.outputs[0], (43, 150))])


@pytest.mark.parametrize("gain", [1.0, 1e7], ids=["usual", "weights_beyond_float16"])
def test_float16_arithmetic_is_close(gain, tmp_path):
    machine, case = Machine("cortex-a76"), float_network(gain)
    want = litert(case.model())(case.feed())
    ulna.export(case.model(), tmp_path, target="cortex-a76", name="net", float16=True)
    multiplications = set(re.findall(r"fmla\s+v\d+\.(\w+)", machine.tool(tmp_path, "objdump", "-d", "net.o")))
    assert multiplications == ({"8h"} if gain == 1 else {"8h", "4s"})
    ((_, (status, got)),) = machine.perform(tmp_path, [Subject("net", [case.feed()], want)], "i1")
    assert status == 0
    for name, array in want.items():
        np.testing.assert_allclose(got[name], array, rtol=0, atol=FLOAT16_TOLERANCE * np.abs(array).max())


def test_float16_changes_nothing_on_a_core_without_it(tmp_path, caplog):
    data = Case("dense", [dense("dense", activation("float32", (3, 9)), (5, 9))]).model()
    objects = []
    for float16 in (False, True):
        with caplog.at_level(logging.INFO, "ulna"):
            ulna.export(data, tmp_path, target="cortex-a53", name="net", float16=float16)
        assert ("cortex-a53 has no float16 arithmetic" in caplog.text) == float16
        objects.append((tmp_path / "net.o").read_bytes())
    assert objects[0] == objects[1]


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("cortex-a53", "int8"),
        ("cortex-a72", "float32"),
        ("cortex-a76", "int8"),
        ("neoverse-v1", "int8"),
        ("neoverse-v1", "float16"),
    ],
)
def test_inner_loops_do_not_spill(target, dtype):
    benchmark = runpy.run_path(ROOT / "benchmarks" / "inner_loops.py")
    for layer, graph in benchmark["layers"](dtype):
        loops = benchmark["inner_loops"](graph, target, dtype == "float16")
        assert loops, layer
        assert [spill for loop in loops for spill in benchmark["spills"](loop)] == [], layer
