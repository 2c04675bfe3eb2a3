"""Seeded random graphs on changing sizes and several thread counts, between guard pages, against `reference`."""

import logging
from dataclasses import replace

import numpy as np
import pytest

import ulna
from support.guard_pages import guard_runs
from ulna import builder as nn
from ulna.backends.cpu import chains, selection

EXTENTS = (1, 2, 3, 5, 8, 16, 17, 33, 40)


def weights(random, *shape):
    return (random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def grown(random, tensors):
    """One more layer, from images [batch, height, width, channels] to others."""
    x = tensors[-1] if random.random() < 0.7 else tensors[random.integers(len(tensors))]
    channels, wanted, size = x.shape[3], int(random.choice(EXTENTS)), int(random.choice([1, 3]))
    axes = tuple(sorted(map(int, random.choice(4, random.integers(1, 4), replace=False))))
    twin = random.choice([other for other in range(len(tensors)) if tensors[other].shape == x.shape])
    layers = [
        lambda: nn.conv(x, weights(random, wanted, size, size, channels), padding="same", strides=1 + wanted % 2),
        lambda: nn.relu(nn.conv(x, weights(random, wanted, 3, 3, channels), padding="same")),
        lambda: nn.conv(x, weights(random, channels, 3, 3, 1), padding="same", groups=channels),
        lambda: nn.dense(x, weights(random, wanted, channels)),
        lambda: nn.max_pool(x, 3, strides=2, padding="same"),
        lambda: nn.tanh(x.sum(axes, keepdims=True) / 1000),
        lambda: x - nn.tanh(x.sum(axes, keepdims=True) / 1000),
        lambda: nn.softmax(x, axis=3),
        lambda: nn.sigmoid(x) * tensors[twin],
        lambda: nn.concatenate([x, tensors[twin]], axes[-1]),
        lambda: nn.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)]),
        lambda: x.transpose(0, 2, 1, 3)[:, ::2],
        lambda: nn.tanh(nn.matmul(nn.matmul(x, x.transpose(0, 1, 3, 2)), x) / 100),
    ]
    return layers[random.integers(len(layers))]()


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(150 if metafunc.config.getoption("--thorough") else 25))


def test_a_random_graph(seed, monkeypatch, caplog):
    random = np.random.default_rng(seed)
    declared = [
        name if random.random() < 0.5 else int(random.choice(EXTENTS[:n]))
        for name, n in zip("nhw", (3, 9, 9), strict=True)
    ]
    tensors = [nn.input("x", [*declared, int(random.choice(EXTENTS))])]
    for _ in range(random.integers(2, 7)):
        tensors.append(grown(random, tensors))
    graph = nn.graph({"last": tensors[-1], "other": tensors[random.integers(1, len(tensors))]})

    small = replace(selection.runnable("native"), level_2_cache_bytes=int(random.choice([16, 512])) << 10)
    monkeypatch.setattr(selection, "runnable", lambda _: small)
    monkeypatch.setattr(chains, "PHASE_CYCLES", int(random.choice([0, 3000])))
    guard_runs(monkeypatch, "after" if seed % 3 else "before")
    reference = ulna.load(graph, backends=["reference"])
    model = ulna.load(graph, backends=["cpu"], threads=(1, 2, 3, 7)[seed % 4])
    for least in (1, 0, 1, 1):
        sizes = {"n": random.integers(least, 1 + 3 * least), "h": random.integers(1, 45), "w": random.integers(1, 45)}
        x = random.standard_normal([sizes.get(extent, extent) for extent in model.inputs[0].shape], np.float32)
        results = model.run(x)
        for name, expected in reference.run(x).items():
            np.testing.assert_allclose(results[name], expected, 2e-3, 2e-4, strict=True)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(("results", "threads"), [(4, 2), (8, 2), (16, 2), (96, 4), (128, 3)])
def test_threads_that_share_a_reduction_write_only_its_results(results, threads, monkeypatch):
    guard_runs(monkeypatch, "after")
    x = np.random.default_rng(0).random((400_000 // results, results), np.float32)
    model = ulna.load(nn.graph({"y": nn.input("x", x.shape).max(0)}), threads=threads)
    np.testing.assert_array_equal(model.run(x)["y"], x.max(0))
