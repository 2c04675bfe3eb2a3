"""The table of operator cases: small .tflite models, one module a family, each with a function `cases()`.

Every case runs on every backend, against LiteRT's reference kernels.
"""

import importlib
import pkgutil
import zlib
from dataclasses import dataclass

import numpy as np

from support.tflite_files import Subgraph, Tensor, build, pack

NUMBER_TYPES = ("float32", "int8", "uint8")


@dataclass
class Case:
    name: str
    layers: list
    """Or a list of `Subgraph`, the main one first."""
    inputs: list | None = None
    """One array for each input. By default floats lie in [-2, 2] and integers cover their type."""
    steps: int = 0
    """How far an integer output may be from LiteRT's. Only for kernels that go through libm."""
    falls_back: bool = False
    """Whether the case needs the reference backend behind a code-generating one."""

    @property
    def subgraphs(self):
        return self.layers if isinstance(self.layers[0], Subgraph) else [Subgraph(self.layers)]

    def model(self):
        return pack(build(*self.subgraphs))

    def feed(self):
        tensors, random = self.subgraphs[0].inputs, seeded(self.name)
        arrays = self.inputs or [random_array(random, tensor.dtype, tensor.shape) for tensor in tensors]
        pairs = enumerate(zip(tensors, arrays, strict=True))
        return {tensor.name or f"t{index}": np.asarray(array, tensor.dtype) for index, (tensor, array) in pairs}

    def assert_matches(self, outputs, expected):
        assert list(outputs) == list(expected)
        for name, want in expected.items():
            got = outputs[name]
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind in "fc":
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)
            else:
                np.testing.assert_allclose(got.astype(np.int64), want.astype(np.int64), rtol=0, atol=self.steps)


def seeded(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def random_array(random, dtype, shape):
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return random.uniform(-2, 2, shape).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    return random.integers(max(limits.min, -(2**15)), min(limits.max, 2**15 - 1), shape, dtype, endpoint=True)


def activation(dtype, shape=(), reach=2.0, offset=0):
    """A tensor for real values within about ±reach. An 8-bit zero point is `offset` from the middle."""
    if dtype not in ("int8", "uint8", "int16"):
        return Tensor(dtype, shape)
    if dtype == "int16":
        return Tensor(dtype, shape, reach / 32767)
    return Tensor(dtype, shape, reach / 127, offset + 128 * (dtype == "uint8"))


def all_cases():
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [case for module in modules for case in module.cases()]
