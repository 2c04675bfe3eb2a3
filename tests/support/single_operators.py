"""Running one operator in any element type, and judging it by an oracle that works on real numbers."""

import numpy as np
import pytest

import ulna
from ulna.graph import Element, Graph, Node, Quantization, placeholder
from ulna.records import as_dtype

REAL_TYPES = ("float32", "float16", "bfloat16", "uint8", "int8", "int16")
on_both_backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def element(name, reach=2.0):
    """8-bit and 16-bit integers are quantized, to hold about ±reach."""
    ranges = {"uint8": (reach / 120, 131), "int8": (reach / 120, -5), "int16": (reach / 32000, 0)}
    return Element(as_dtype(name), Quantization(*ranges[name]) if name in ranges else None)


def sample(element, shape, seed=0):
    """Stored values for numbers in [-2, 2], or for small whole numbers."""
    numbers = np.random.default_rng(seed).uniform(-2, 2, shape)
    if element.quantization:
        return (np.rint(numbers / element.scale) + element.zero_point).astype(element.dtype)
    return (np.rint(numbers * 2) if element.dtype.kind == "i" else numbers).astype(element.dtype)


def real(stored, element):
    return (stored.astype(np.float64) - element.zero_point) * element.scale


def compiled(operator, backend, *types):
    """A function from arrays to the operator's one output, on that backend alone."""
    inputs = [placeholder(type, f"x{position}") for position, type in enumerate(types)]
    model = ulna.load(Graph(inputs, [Node(operator, inputs).output], ["y"]), backends=[backend], threads=1)
    return lambda *arrays: model.run({f"x{position}": array for position, array in enumerate(arrays)})["y"]


def run(operator, backend, array, element=None):
    return compiled(operator, backend, (element or Element(array.dtype)).of_shape(array.shape))(array)


def assert_stores(stored, element, expected):
    """That `stored` is the nearest the type comes to `expected`, allowing for float32 arithmetic on the way."""
    assert (stored.dtype, stored.shape) == (element.dtype, expected.shape)
    if element.quantization:
        limits = np.iinfo(element.dtype)
        codes = np.clip(expected / element.scale + element.zero_point, limits.min, limits.max)
        np.testing.assert_allclose(stored, codes, rtol=0, atol=0.52)
    elif element.dtype.kind == "i":
        np.testing.assert_array_equal(stored, expected)
    else:
        half_step = {"float16": 2**-11, "bfloat16": 2**-8}.get(element.dtype.name, 0)
        np.testing.assert_allclose(stored.astype(np.float64), expected, rtol=half_step + 1e-5, atol=2e-6)
