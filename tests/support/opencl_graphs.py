"""Small graphs, and running them on an OpenCL device with chosen tilings."""

import numpy as np

from ulna.backends.opencl.compiler import LoweredGraph
from ulna.backends.opencl.tiling import choices, distances, guess
from ulna.graph import Element, Graph, Node, Quantization, constant, placeholder
from ulna.graph.dimensions import substitute
from ulna.graph.evaluate import evaluate
from ulna.graph.rewrite import specialize
from ulna.ops.linear import Convolution
from ulna.ops.windows import Window

FLOAT, BYTE = Element(np.dtype(np.float32)), Element(np.dtype(np.uint8), Quantization(0.02, 117))
random = np.random.default_rng(0)


def sample(element, shape):
    if element.quantization:
        return random.integers(0, 256, shape, np.uint8).view(element.dtype)
    return random.uniform(-1, 1, shape).astype("f")


def convolution(element, x, outputs, window, groups=1):
    """Of a value, or of a new input with that shape."""
    x = placeholder(element.of_shape(x)) if isinstance(x, tuple) else x
    weights = constant(sample(element, (outputs, *window.size, x.shape[-1] // groups)), element.quantization)
    if element.quantization:
        bias = constant(random.integers(-999, 999, outputs, np.int32), Quantization(x.element.scale * 0.02))
        operator = Convolution(window=window, groups=groups, result=Element(element.dtype, Quantization(0.2, 100)))
    else:
        bias, operator = constant(sample(element, outputs)), Convolution(window=window, groups=groups)
    return Node(operator, [x, weights, bias])


def separable(element, shape, outputs, stride=1):
    window = Window((3, 3), (stride, stride), (1, 1), ((1, 1), (1, 1)))
    first = convolution(element, shape, shape[-1], window, groups=shape[-1])
    return Graph(first.operands[:1], [convolution(element, first.output, outputs, Window.valid((1, 1))).output])


def graph_of(*nodes):
    return Graph([x for node in nodes for x in node.operands if x.data is None], [node.output for node in nodes])


def compiled(graph, device, wanted=None):
    """With the tilings that are nearest to the one wanted."""
    from ulna.backends.opencl.program import DeviceProgram

    def choose(primitive):
        near = wanted or guess(primitive, device)
        return min(choices(primitive, device), key=lambda tiling: distances(tiling, near))

    return DeviceProgram(LoweredGraph(graph, device).plan(choose), device)


def outputs(graph, program, **sizes):
    """For random inputs, the program's and the reference's."""
    arrays = [sample(value.element, [substitute(n, sizes) for n in value.shape]) for value in graph.inputs]
    return program.run(arrays, sizes), evaluate(specialize(graph, sizes), arrays)


def run(graph, device, wanted=None):
    return outputs(graph, compiled(graph, device, wanted))


def assert_same(graph, program, **sizes):
    """Integers exactly."""
    for got, expected in zip(*outputs(graph, program, **sizes), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5, strict=True, err_msg=str(sizes))
