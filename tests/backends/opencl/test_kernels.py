"""Kernels in tilings that do not divide their shapes, and the arithmetic that OpenCL does not promise."""

from dataclasses import replace

import numpy as np
import pytest

import ulna
from support.opencl_devices import baseline, device  # noqa: F401
from support.opencl_graphs import BYTE, FLOAT, assert_same, compiled, convolution, graph_of, random, run, separable
from ulna.backends.opencl.compiler import LoweredGraph
from ulna.backends.opencl.devices import ARM_ACCUMULATING_DOT, ARM_DOT, KHRONOS_DOT
from ulna.backends.opencl.kernels import library
from ulna.backends.opencl.kernels.expansion import split_ratios
from ulna.backends.opencl.tiling import Tiling
from ulna.graph import Element, Graph, Node, Quantization, placeholder
from ulna.ops.cast import Cast
from ulna.ops.linear import MatMul
from ulna.ops.reduction import Reduce, Reduction
from ulna.ops.windows import Window
from ulna.records import as_dtype

# ruff: noqa: F811
cl = pytest.importorskip("pyopencl")


TILINGS = [Tiling(1, 1, 8), Tiling(1, 8, 16), Tiling(2, 2, 32), Tiling(8, 8, 64), Tiling(16, 4, 256)]


@pytest.mark.parametrize(
    "tiling",
    [Tiling(4, 4, 64), *(pytest.param(each, marks=pytest.mark.whole_table) for each in TILINGS)],
    ids="{0.lanes}x{0.rows}".format,
)
def test_no_tiling_needs_to_divide_its_shape(baseline, tiling):
    window = Window((2, 3), (2, 1), (1, 2), ((1, 0), (2, 3)))
    graph = graph_of(
        convolution(BYTE, (2, 5, 6, 7), 19, window),
        convolution(BYTE, (1, 4, 10, 19), 19, Window.valid((3, 2)), groups=19),
        convolution(FLOAT, (2, 2, 21, 17), 17, Window((1, 9), (1, 2), (1, 1), ((0, 0), (4, 4))), groups=17),
        Node(MatMul(), [placeholder(FLOAT.of_shape(shape)) for shape in ((2, 9, 6), (1, 6, 17))]),
        Node(Reduce(Reduction.MAXIMUM, (0, 1)), [placeholder(FLOAT.of_shape((3, 25, 19)))]),
    )
    for got, expected in zip(*run(graph, baseline, tiling), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("allowed", [1, 24])
def test_a_team_works_in_whatever_group_the_driver_allows(baseline, monkeypatch, allowed):
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: allowed)
    graph = graph_of(Node(Reduce(Reduction.SUM, (1,)), [placeholder(FLOAT.of_shape((5, 300)))]))
    x = np.float32(random.integers(-999, 999, (5, 300)))
    np.testing.assert_array_equal(compiled(graph, baseline, Tiling(1, 64, 64)).run([x], {})[0], x.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("element", "shape", "tiling"),
    [
        (BYTE, (2, 9, 13, 10), Tiling(4, 2, 8)),
        pytest.param(FLOAT, (2, 9, 15, 16), Tiling(4, 4, 16), marks=pytest.mark.whole_table),
        pytest.param(FLOAT, (1, 5, 7, 3), Tiling(1, 1, 64), marks=pytest.mark.whole_table),
    ],
)
def test_a_depthwise_layer_and_its_pointwise_one_are_one_launch(baseline, element, shape, tiling):
    graph = separable(element, shape, 7, stride=2)
    program = compiled(graph, baseline, tiling)
    assert len(program.plan.launches) == 1
    assert_same(graph, program)


def test_a_depthwise_layer_stays_apart_if_its_result_is_needed_or_has_no_room(baseline):
    graph = separable(FLOAT, (1, 8, 8, 8), 8)
    both = Graph(graph.inputs, [node.output for node in graph.nodes])
    assert len(LoweredGraph(both, baseline).work) == 2
    assert len(LoweredGraph(graph, replace(baseline, scratch_bytes=16)).work) == 2


def test_small_neighbours_are_one_launch(baseline):
    x = placeholder(FLOAT.of_shape((300, 5)))
    sums = Node(Reduce(Reduction.SUM, (1,)), [x]).output
    graph = Graph([x], [Node(Reduce(Reduction.MAXIMUM, (0,)), [sums]).output, sums])
    program = compiled(graph, baseline)
    assert len(program.plan.launches) == 1
    assert_same(graph, program)


SUM = "return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w"
UNPACK = "char4 a = as_char4(x), b = as_char4(y)"
STAND_INS = {
    "arm_dot_acc": (ARM_ACCUMULATING_DOT, f"int stand_in(char4 a, char4 b, int c) {{ {SUM} + c; }}"),
    "arm_dot": (ARM_DOT, f"int stand_in(char4 a, char4 b) {{ {SUM}; }}"),
    "dot_4x8packed_ss_int": (
        KHRONOS_DOT,
        f"int stand_in(uint x, uint y) {{ {UNPACK}; {SUM}; }}",
    ),
    "undeclared": (ARM_DOT, ""),
}


@pytest.mark.parametrize(
    "function", [pytest.param(name, marks=[pytest.mark.whole_table] * bool(n)) for n, name in enumerate(STAND_INS)]
)
def test_dot_products_of_bytes_give_the_same_bits(baseline, monkeypatch, function):
    """Where the device has no such extension, the test defines its macro and its function."""
    if not baseline.dot_product:
        (extension, text), prelude = STAND_INS[function], library.prelude
        macro = "__opencl_c_integer_dot_product_input_4x8bit_packed" if extension == KHRONOS_DOT else extension
        text = f"#undef {macro}\n" + f"#define {macro} 1\n#define {function} stand_in\n{text}\n" * bool(text)
        monkeypatch.setattr(library, "prelude", lambda *given: text + prelude(*given))
        baseline = replace(baseline, dot_product=extension)
    signed = Element(np.dtype(np.int8), Quantization(0.02, -128))
    window = Window((2, 2), (2, 1), (1, 1), ((1, 0), (1, 2)))
    graph = graph_of(convolution(BYTE, (2, 3, 3, 7), 5, window), convolution(signed, (1, 3, 3, 8), 4, window))
    program = compiled(graph, baseline, Tiling(4, 2, 8))
    assert program.plan.source.count("= dot_add(") > 2
    assert_same(graph, program)


def test_the_widest_vectors_compile_on_the_device_as_it_is(device):
    graph = graph_of(convolution(BYTE, (1, 3, 3, 4), 16, Window.valid((2, 2))))
    np.testing.assert_array_equal(*run(graph, device, Tiling(16, 2, 16)))


def test_float16_products_are_summed_in_short_stretches(baseline, monkeypatch):
    """Where the device has no float16, its kernels are run with float32 in place of that type."""
    if not baseline.float16:
        prelude = library.prelude
        stand_ins = "#define half float\n#define half4 float4\n#define convert_half4 convert_float4\n"
        stand_ins += "#undef as_half4\n#define as_half4(bits) vload_half4(0, (const storage *)&bits)\n"
        monkeypatch.setattr(
            library, "prelude", lambda text, _: f"{prelude(text, baseline)}typedef half storage;\n{stand_ins}"
        )
    window = Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
    graph = graph_of(convolution(FLOAT, (1, 3, 3, 70), 6, window), convolution(FLOAT, (1, 3, 5, 6), 6, window, 6))
    for got, expected in zip(*run(graph, replace(baseline, float16=True), Tiling(4, 2, 64)), strict=True):
        assert 1e-5 < np.abs(got - expected).max() / np.abs(expected).max() < 4e-3


def test_short_floats_convert_as_in_numpy(baseline):
    codes = np.r_[0:0x410:7, 0x3C00:0x3C04, 0x7BFE:0x7C02, 0x7F7F:0x7F82, 0x8000:0xFFFF:499].astype(np.uint16)
    with np.errstate(all="ignore"):
        for dtype in map(as_dtype, ("float16", "bfloat16")):
            short = codes.view(dtype)
            ties = (short.astype(np.float64) + (codes + 1).view(dtype).astype(np.float64)) / 2
            ties = np.float32([*ties, 65520, 1e9])
            wide = np.concatenate([ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf))])
            if dtype != np.float16:  # A GPU may flush float32 subnormals.
                short = short[short.astype(np.float32) != 0]
            x, y = placeholder(Element(dtype).of_shape(short.shape), "x"), placeholder(FLOAT.of_shape(wide.shape), "y")
            casts = [Node(Cast(FLOAT), [x]).output, Node(Cast(Element(dtype)), [y]).output]
            outputs = ulna.load(Graph([x, y], casts, ["wide", "short"]), backends=["opencl"]).run(
                {"x": short, "y": wide}
            )
            np.testing.assert_array_equal(outputs["wide"], short.astype(np.float32))
            np.testing.assert_array_equal(outputs["short"].astype(np.float32), wide.astype(dtype).astype(np.float32))


def call_library(device, name, result_type, *arrays):
    names = {"float32": "float", "int32": "int", "int64": "long", "uint64": "ulong"}
    arrays = (np.empty(len(arrays[0]), result_type), *arrays)
    parameters = ", ".join(f"global {names[array.dtype.name]} *a{n}" for n, array in enumerate(arrays))
    arguments = ", ".join(f"a{n}[i]" for n in range(1, len(arrays)))
    text = f"kernel void test({parameters}) {{ int i = get_global_id(0); a0[i] = {name}({arguments}); }}"
    queue = cl.CommandQueue(context := cl.Context([device.handle]))
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = [cl.Buffer(context, flags, hostbuf=array) for array in arrays]
    kernel = cl.Kernel(cl.Program(context, library.prelude(text, device) + text).build("-w", cache_dir=False), "test")
    for position, buffer in enumerate(buffers):
        kernel.set_arg(position, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, arrays[0].shape, None)
    cl.enqueue_copy(queue, arrays[0], buffers[0])
    return arrays[0]


def nudged(values, most):
    return (values.view(np.int32) + random.integers(-most, most + 1, len(values), np.int32)).view(np.float32)


def test_round_product_rounds_twice_as_float64_does(baseline):
    x = random.integers(1, 2**62, 4096) >> random.integers(0, 62, 4096) | 1
    ties = (random.integers(0, 2**31, 4096) >> random.integers(0, 32, 4096)) + 0.5
    ratios = ((ties / x).view(np.int64) + random.integers(-1, 2, 4096)).view(np.float64)
    x *= random.choice([-1, 1], 4096)
    x[:6], ratios[:6] = (0, 0, 5, -(2**63), 1, 1), (0.5, 1e30, 0, 2.0**-64, 1e-30, np.nextafter(0.5, 0))
    size = np.minimum(np.abs(x * ratios), 2**30)
    expected = np.sign(x) * (np.floor(size) + (size - np.floor(size) >= 0.5))
    np.testing.assert_array_equal(call_library(baseline, "round_product", np.int32, x, *split_ratios(ratios)), expected)


def test_a_quotient_that_is_three_places_off_is_corrected(baseline):
    b = np.float32(random.uniform(-2, 2, 4096) * 2.0 ** random.integers(-20, 0, 4096))
    nearly = np.float32(random.uniform(-2, 2, 4096) * 2.0 ** random.integers(-80, 80, 4096))
    a = np.float32((nearly.astype(np.float64) + np.spacing(nearly) / 2) * b)
    a[:3], b[:3] = (1, 2 - 2**-23, 3), (2 - 2**-23, 2 - 2**-22, 1.5)
    np.testing.assert_array_equal(call_library(baseline, "corrected_quotient", "f", a, b, nudged(a / b, 3)), a / b)


def test_a_root_that_is_three_places_off_is_corrected(baseline):
    x = np.float32(
        [*(random.uniform(1, 4, 4032) * 2.0 ** random.integers(-126, 126, 4032)), *nudged(np.ones(64, "f"), 4)]
    )
    np.testing.assert_array_equal(call_library(baseline, "corrected_root", "f", x, nudged(np.sqrt(x), 3)), np.sqrt(x))
