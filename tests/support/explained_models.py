"""Small models for the tests of what explains a model."""

import numpy as np

from support import onnx_files
from support.tflite_files import Layer, Tensor, constant, options, write

AWKWARD = 'a"b\\" <script>f()</script> &amp; [b]x[/] {{7*7}} \x1b[31m\nsecond \\N\u202e\\'
SPELLED_OUT = AWKWARD.replace("\x1b", "\\x1b").replace("\n", "\\n").replace("\u202e", "\\u202e")


def quantized_network(names=("padded", "conv", "sum", "pooled", "scores"), middle=None):
    """int8: pad, 3x3 convolution from 3 to 8 channels on 8x8, addition, pool, and a dense layer to 5."""
    random = np.random.default_rng(0)
    x = Tensor("int8", (1, 8, 8, 3), 0.05, -3, name="x")
    shapes = [(1, 10, 10, 3), (1, 8, 8, 8), (1, 8, 8, 8), (1, 2, 2, 8), (1, 5)]
    scales = [(0.05, -3), (0.4, 2), (0.7, 1), (0.7, 1), (2.0, 0)]
    padded, conv, total, pooled, scores = (
        Tensor("int8", shape, *scale, name=name) for shape, scale, name in zip(shapes, scales, names, strict=True)
    )

    def parameters(input_scale, *shape):
        weights = constant(random.integers(-127, 128, shape), "int8", scale=0.01)
        return [weights, constant(random.integers(-99, 99, shape[0]), "int32", scale=input_scale * 0.01)]

    pool = options("Pool2D", padding=1, strideH=4, strideW=4, filterHeight=4, filterWidth=4)
    valid = options("Conv2D", padding=1, strideH=1, strideW=1)
    return write(
        Layer("PAD", [x, constant([[0, 0], [1, 1], [1, 1], [0, 0]], "int32")], [padded]),
        Layer("CONV_2D", [padded, *parameters(0.05, 8, 3, 3, 3)], [conv], valid),
        Layer(middle or "ADD", [conv, conv], [total], None if middle else options("Add")),
        Layer("MAX_POOL_2D", [total], [pooled], pool),
        Layer("FULLY_CONNECTED", [pooled, *parameters(0.7, 5, 32)], [scores], options("FullyConnected")),
    )


QUANTIZED_INPUT = onnx_files.noise(1, 8, 8, 3, dtype=np.int8)


def float_network(outputs="y"):
    """Channels first, so that none of its inner tensors exists in Ulna's graph as the file has it."""
    body = "[first] a = Conv(x, w) b = Relu(a) [second] c = Conv(b, v) d = Identity(c) y = Sigmoid(d)"
    weights = {"w": onnx_files.noise(4, 2, 3, 3), "v": onnx_files.noise(3, 4, 1, 1)}
    return onnx_files.build("float[N, 2, 6, 6] x", body, outputs, **weights)


def late_network(outputs="y"):
    """An axis is an input, so all but the first layer are translated when it runs."""
    body = "a = Neg(x) b = Squeeze(a, axes) c = MatMul(b, w) y = Abs(c)"
    return onnx_files.build("float[2, 1, 3] x, int64[1] axes", body, outputs, w=onnx_files.noise(3, 4))


LATE_INPUTS = {"x": onnx_files.noise(2, 1, 3), "axes": np.array([1])}


def running_total():
    """A recurrent layer that adds each input to its state."""
    one, zero = constant([[1]], "float32"), constant([0], "float32")
    state = Tensor("float32", (1, 1), is_variable=True)
    x, y = Tensor("float32", (1, 1), name="x"), Tensor("float32", (1, 1), name="total")
    return write(Layer("RNN", [x, one, one, zero, state], [y], options("RNN")))
