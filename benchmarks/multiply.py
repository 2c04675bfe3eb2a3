"""Time saturating U8 multiplication at scale 1/255 on a 1920x1080 image, beside NumPy.

uv run benchmarks/multiply.py [--threads 1] [--backend cpu]
"""

import argparse
import statistics
import timeit

import numpy as np

from ulna import compute

SHAPE, SCALE = (1080, 1920), 1 / 255
TURNS, CALLS = 15, 10


def contenders(backend, threads):
    """Calls that all give the same image."""
    a, b = np.random.default_rng(0).integers(0, 256, (2, *SHAPE), np.uint8)
    image, out = compute.TensorInfo(SHAPE, "uint8"), np.empty(SHAPE, np.uint8)
    multiply = compute.multiply.configure(
        image, image, scale=SCALE, policy="saturate", rounding="to_nearest_up", backends=[backend], threads=threads
    )
    return {
        "Ulna": lambda: multiply(a, b),
        "Ulna, with out=": lambda: multiply(a, b, out=out),
        "NumPy, the definition in float32": lambda: np.clip(
            np.floor(a.astype(np.float32) * b * np.float32(SCALE) + 0.5), 0, 255
        ).astype(np.uint8),
        "NumPy, rewritten for this scale in uint16": lambda: ((a.astype(np.uint16) * b + 127) // 255).astype(np.uint8),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    calls = contenders(arguments.backend, arguments.threads)
    for call in calls.values():
        np.testing.assert_array_equal(call(), calls["Ulna"]())
    # Taking turns treats all alike on a machine whose speed drifts.
    turns = [[timeit.timeit(call, number=CALLS) / CALLS for call in calls.values()] for _ in range(TURNS)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    print("| Call | ms | Relative to Ulna |\n|---|---|---|")
    for name, seconds in zip(calls, medians, strict=True):
        print(f"| {name} | {1000 * seconds:.3f} | {seconds / medians[0]:.1f}x |")


if __name__ == "__main__":
    main()
