"""Time Fourier transforms beside NumPy's, both in single precision.

uv run benchmarks/fourier.py [--threads 1] [--backend cpu]
"""

import argparse
import statistics
import timeit

import numpy as np

from ulna import builder, compute
from ulna.builder.tensor import value_of
from ulna.graph.rewrite import apply
from ulna.ops.spectral import FourierTransform

CASES = [
    *(("fft", shape) for shape in [(1, 1024), (256, 64), (64, 1000), (64, 1024), (16, 2187), (16, 1009)]),
    *(("fft", (1, length)) for length in [65536, 65537, 2**20]),
    *(("rfft", shape) for shape in [(300, 400), (300, 512), (1, 48000)]),
    *(("fft2", shape) for shape in [(64, 64), (480, 640)]),
]
TURNS, SECONDS_A_TURN = 9, 0.02


def rfft(x):
    """What a model's STFT or RFFT2D runs."""
    return builder.Tensor(apply(FourierTransform(1, x.shape[1], one_sided=True), value_of(x)))


def contenders(name, shape, backend="cpu", threads=1):
    """Ulna's call and NumPy's, which both give complex64."""
    parts = np.random.default_rng(0).normal(size=(*shape, 1 if name == "rfft" else 2)).astype(np.float32)
    numbers = (parts if name == "rfft" else parts.view(np.complex64))[..., 0]
    function = {"fft": compute.fft1d, "fft2": compute.fft2d, "rfft": compute.Function(rfft)}[name]
    transform = function.configure(compute.TensorInfo(parts.shape), backends=[backend], threads=threads)
    return lambda: transform(parts).view(np.complex64)[..., 0], lambda: getattr(np.fft, name)(numbers)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    print("| Transform | Shape | Ulna, ms | NumPy, ms | Speed-up |\n|---|---|---|---|---|")
    for name, shape in CASES:
        calls = contenders(name, shape, arguments.backend, arguments.threads)
        got, expected = (call() for call in calls)
        assert np.linalg.norm(got - expected) < 1e-6 * np.linalg.norm(expected)
        count = 1 + int(SECONDS_A_TURN / timeit.timeit(calls[1], number=1))
        # Taking turns treats both alike on a machine whose speed drifts.
        turns = [[1000 * timeit.timeit(call, number=count) / count for call in calls] for _ in range(TURNS)]
        own, peer = map(statistics.median, zip(*turns, strict=True))
        print(f"| {name} | {shape[0]} x {shape[1]} | {own:.3f} | {peer:.3f} | {peer / own:.1f}x |")


if __name__ == "__main__":
    main()
