"""A decoder's step with a cache, and its meaning in NumPy."""

import numpy as np

from support.onnx_files import build

CARRY = {"past": "present"}
STEP = build(
    "float[b, 2, s, 8] x, float[b, 2, p, 8] past",
    """key = Tanh(x) present = Concat<axis=2>(past, key) keys = Transpose<perm=[0, 1, 3, 2]>(present)
    scores = MatMul(x, keys) shares = Softmax(scores) y = MatMul(shares, present)""",
    "y, present",
).SerializeToString()
EMPTY = np.zeros((1, 2, 0, 8), np.float32)


def conversation(lengths, seed=0):
    """The tokens of each step, with its result."""
    random, cache = np.random.default_rng(seed), EMPTY
    for length in lengths:
        x = random.standard_normal((1, 2, length, 8), np.float32)
        cache = np.concatenate([cache, np.tanh(x)], 2)
        shares = np.exp(x.astype(float) @ cache.swapaxes(2, 3))
        yield x, (shares / shares.sum(3, keepdims=True) @ cache).astype(np.float32)
