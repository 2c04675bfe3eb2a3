"""Tokens a second from a decoder with `carry`, and the share of the memory's bandwidth that a token uses.

MODEL is an ONNX decoder with inputs `past_key_values.*`, as for streams.py. A token reads all of the compiled file and
all of the cache once. The bandwidth is that of the fastest way in which NumPy reads 512 MiB on one core.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Before NumPy starts.

import numpy as np
from streams import examples

import ulna

TOKENS = 64


def bandwidth():
    """In bytes a second."""
    block, times = np.ones((512, 1 << 18), np.float32), []
    # A product reads several rows side by side, which gets more from memory than one stream does.
    for read in (np.max, lambda rows: rows @ rows[0]) * 5:
        start = time.perf_counter()
        read(block)
        times.append(time.perf_counter() - start)
    return block.nbytes / min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 1024], help="lengths of the prompt")
    arguments = parser.parse_args()
    _, arrays, _ = examples(arguments.model)
    empty = {name: array for name, array in arrays.items() if name.startswith("past_key_values")}
    carry = {name: name.replace("past_key_values", "present") for name in empty}
    with tempfile.TemporaryDirectory() as folder:
        path = ulna.compile(arguments.model, Path(folder, "model"), carry=carry)
        model, weight_bytes = ulna.load_compiled(path, threads=1), path.stat().st_size
    token_bytes = sum(array.itemsize * array.shape[1] * array.shape[3] for array in empty.values())

    def step(start, end, cache):
        inputs = {
            "input_ids": np.resize(arrays["input_ids"], (1, end))[:, start:],
            "position_ids": np.arange(start, end)[None],
        }
        inputs["attention_mask"] = np.ones((1, end), np.int64)
        began = time.perf_counter()
        model.run({name: array for name, array in inputs.items() if name in arrays} | cache)
        return time.perf_counter() - began

    peak = bandwidth()
    print(f"One core reads {peak / 1e9:.1f} GB/s.\n")
    print("| Prompt | Its tokens a second | Tokens a second after it | GB/s | Share of the bandwidth |")
    print("|--:|--:|--:|--:|--:|")
    for context in arguments.contexts:
        prompt = step(0, context, empty)
        token = np.median([step(end, end + 1, {}) for end in range(context, context + TOKENS)])
        rate = (weight_bytes + token_bytes * (context + TOKENS / 2)) / token
        print(f"| {context:,} | {context / prompt:.0f} | {1 / token:.0f} | {rate / 1e9:.1f} | {rate / peak:.0%} |")


if __name__ == "__main__":
    main()
