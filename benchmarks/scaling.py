"""How the time and memory of a first load grow with a model's nodes and with its weights.

Each model is loaded and run once in a process of its own, with an empty cache, and then again from the cache.
Time is CPU time. The figures of a model of one node are subtracted, so a linear cost has a constant rate.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ulna
from ulna import builder as nn

MEASURE = """
import json, sys, time, numpy, ulna, ulna.system
model = ulna.load(sys.argv[1], threads=1)
model.run(numpy.ones(model.inputs[0].shape, numpy.float32))
print(json.dumps([time.process_time(), ulna.system.peak_memory_bytes()]))
"""
WIDTH = 4096
LAYER_BYTES = 4 * WIDTH * WIDTH


def chain(nodes):
    """Dense layers with activations and residual additions, each with weights of its own."""
    random = np.random.default_rng(0)
    x = earlier = nn.input("x", [1, 16])
    for position in range(nodes):
        if position % 3 == 0:
            earlier, x = x, nn.dense(x, random.random((16, 16), np.float32) / 16)
        else:
            x = nn.relu(x) if position % 3 == 1 else x + earlier
    return nn.graph(x)


def heavy(megabytes):
    x = nn.input("x", [1, WIDTH])
    for layer in range((megabytes << 20) // LAYER_BYTES):
        x = nn.dense(x, np.full((WIDTH, WIDTH), (1 + layer / 100) / WIDTH, np.float32))
    return nn.graph(x)


def measure(graph):
    """Seconds and bytes, for a cold and a warm start."""
    with tempfile.TemporaryDirectory() as folder:
        ulna.save(graph, path := Path(folder, "model.ulna"))
        command, environment = [sys.executable, "-c", MEASURE, path], os.environ | {"ULNA_CACHE_DIR": folder}
        return np.array([json.loads(subprocess.check_output(command, env=environment)) for _ in ("cold", "warm")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[1000, 10_000], help="lengths of chains")
    parser.add_argument("--megabytes", type=int, nargs="*", default=[256, 1024], help="weights, in steps of 64")
    arguments = parser.parse_args()
    base = measure(chain(1))
    print("| Model | Cold | Warm | Peak memory, cold | Peak memory, warm |\n|---|--:|--:|--:|--:|")
    models = [(f"{count:,} nodes", chain, count) for count in arguments.nodes]
    models += [(f"{size:,} MiB of weights", heavy, size) for size in arguments.megabytes]
    for label, make, size in models:
        (cold, cold_bytes), (warm, warm_bytes) = measure(make(size)) - base
        memory = f"{cold_bytes / 2**20:,.0f} MiB | {warm_bytes / 2**20:,.0f} MiB"
        print(f"| {label} | {cold:.2f} s | {warm:.2f} s | {memory} |", flush=True)


if __name__ == "__main__":
    main()
