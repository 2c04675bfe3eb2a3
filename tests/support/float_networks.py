"""Small float networks with seeded weights, and pictures to calibrate them on."""

import numpy as np

import ulna
from ulna import builder as nn

SIDE = 12


def pictures(count, seed=0, side=SIDE):
    """Smooth, as photos are, from 0 to 1."""
    steps = np.random.default_rng(seed).normal(size=(count, 1, side, side, 3))
    return list((0.5 + 0.5 * np.sin(steps.cumsum(2).cumsum(3) / side * 2 + steps[:, :, :1, :1] * 3)).astype(np.float32))


class Layers:
    def __init__(self):
        self.random = np.random.default_rng(1)

    def conv(self, x, outputs, size=1, groups=1, gains=1, **options):
        weights = self.random.normal(size=(outputs, size, size, x.shape[-1] // groups))
        weights, bias = weights / np.sqrt(weights[0].size / 2), self.random.normal(0, 0.1, outputs)
        weights = weights * np.reshape(gains, (-1, 1, 1, 1))
        return nn.conv(x, weights, bias * gains, padding="same", groups=groups, **options)


def image(dtype="float32"):
    return nn.input("image", [1, SIDE, SIDE, 3], dtype)


def classifier():
    layers = Layers()
    x = nn.relu(layers.conv(image(), 16, 3, strides=2))
    x = x + layers.conv(nn.clip(layers.conv(x, 16, 3, groups=16), 0, 6), 16)
    return nn.graph({"scores": nn.dense(nn.relu(x).mean(axis=(1, 2)), layers.random.normal(size=(10, 16)))})


def relative_error(graph, exact, inputs, part=np.s_[...], backend="cpu"):
    """The exact results come from the NumPy meanings of the float graph."""
    models = ulna.load(graph, backends=[backend]), ulna.load(exact, backends=["reference"])
    got, wanted = (np.array([next(iter(model.run(x).values()))[part] for x in inputs], float) for model in models)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
