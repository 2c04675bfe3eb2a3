"""Random numbers. The standard fixes their distributions, and no generator."""

from __future__ import annotations

import numpy as np

from ulna.formats.onnx.file import dtype_of
from ulna.formats.onnx.randomness import STATE
from ulna.formats.onnx.rows.call import Call, row
from ulna.graph import Shape, Value, require
from ulna.graph.types import DType
from ulna.ops import random


def _key(call: Call) -> Value:
    seed = call.attribute("seed", None)
    return random.key_of(call.captured[STATE], None if seed is None else int(np.float32(seed).view(np.uint32)))


def _dtype(call: Call) -> DType:
    code = call.attribute("dtype", None)
    return call[0].dtype if code is None else dtype_of(code)


def _shape(call: Call) -> Shape:
    if call.name.endswith("Like"):
        return call[0].shape
    shape = tuple(call.attribute("shape"))
    require(min(shape, default=0) >= 0, f"a tensor cannot have the shape {list(shape)}")
    return shape


@row("RandomUniform", "RandomUniformLike")
def uniform(call: Call) -> Value:
    return random.uniform(_key(call), _shape(call), _dtype(call), call.attribute("low"), call.attribute("high"))


@row("RandomNormal", "RandomNormalLike")
def normal(call: Call) -> Value:
    return random.normal(_key(call), _shape(call), _dtype(call), call.attribute("mean"), call.attribute("scale"))


@row("Bernoulli")
def bernoulli(call: Call) -> Value:
    return random.bernoulli(_key(call), call[0], _dtype(call))


@row("Multinomial")
def multinomial(call: Call) -> Value:
    return random.categorical(_key(call), call[0], call.attribute("sample_size"), _dtype(call))
