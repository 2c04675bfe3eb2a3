"""Time ONNX models beside ONNX Runtime on inputs whose sizes keep changing, as an application's do.

A stream follows from the model's inputs. A decoder gets three prompts and the tokens after each. An open picture
gets another height and width each time, and any other open axis another length. Inputs start from the arrays in
NAME.npz beside the model, if there is one. Write MODEL@14 for a picture whose sides must be multiples of 14.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from engines import load_onnxruntime

LENGTHS, SIDES, TOKENS = (4, 80), (128, 352), 24


def examples(path):
    """The inputs' open axes, and an array for each."""
    import onnxruntime

    stem = path.parent if path.name == "model.onnx" else path
    arrays = dict(np.load(saved)) if (saved := stem.with_suffix(".npz")).exists() else {}
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level, settings.log_severity_level = onnxruntime.GraphOptimizationLevel(0), 3
    session, axes = onnxruntime.InferenceSession(path, settings), {}
    for argument in session.get_inputs():
        axes[argument.name] = [axis for axis, extent in enumerate(argument.shape) if not isinstance(extent, int)]
        shape = [extent if isinstance(extent, int) else 1 for extent in argument.shape]
        arrays.setdefault(argument.name, np.zeros(shape, np.float32 if "float" in argument.type else np.int64))
    return axes, arrays, [argument.name for argument in session.get_outputs()]


def resized_inputs(axes, arrays, step, random):
    for _ in range(24):
        length, sides = random.integers(*LENGTHS), step * random.integers(SIDES[0] // step + 1, SIDES[1] // step, 2)
        inputs = {}
        for name, array in arrays.items():
            shape, varying = list(array.shape), [axis for axis in axes[name] if axis] or axes[name] * (array.ndim == 2)
            for axis in varying:
                shape[axis] = sides[axis % 2] if array.ndim == 4 else length
            inputs[name] = np.resize(array, shape)
            if array.dtype.kind == "f" and array.size > 256:
                inputs[name] = 0.9 * inputs[name] + 0.1 * random.random(shape, np.float32)
            if name.endswith("lengths"):
                inputs[name] = np.full(shape, length)
        yield inputs


def conversations(arrays, output_names, random):
    """It is sent each run's outputs, for the cache."""
    for length in random.integers(5, 40, 3):
        ids, inputs = np.resize(arrays["input_ids"], (1, length + TOKENS)), dict(arrays)
        for start, end in itertools.pairwise([0, *range(length, length + TOKENS + 1)]):
            step = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
            step |= {"position_ids": np.arange(start, end)[None], "use_cache_branch": np.array([start > 0])}
            outputs = yield inputs | {name: array for name, array in step.items() if name in arrays}
            for name, array in zip(output_names, outputs, strict=True):
                if name.startswith("present") and not (start and "encoder" in name):
                    inputs[name.replace("present", "past_key_values")] = array


def play(path, step, described, engine, threads):
    """Yields each run's seconds."""
    axes, arrays, output_names = described
    if engine == "ulna":
        import ulna

        model = ulna.load(path, threads=threads, backends=["cpu"])
    run = (lambda inputs: model.run(inputs).values()) if engine == "ulna" else load_onnxruntime(path, threads, None)
    random, is_decoder = np.random.default_rng(0), any(name.startswith("past_key_values") for name in arrays)
    stream = conversations(arrays, output_names, random) if is_decoder else resized_inputs(axes, arrays, step, random)
    inputs = next(stream)
    while inputs:
        start = time.perf_counter()
        outputs = run(inputs)
        yield time.perf_counter() - start
        try:
            inputs = stream.send(outputs)
        except StopIteration:
            return


def measure(*arguments):
    """In a new process: the clock at the first result, the mean seconds of the later runs, and the peak megabytes."""
    runs = play(*arguments)
    next(runs)
    first, mean = time.time(), statistics.mean(runs)
    status = Path("/proc/self/status").read_text()
    return first, mean, int(status.partition("VmHWM:")[2].split()[0]) / 1024


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL[@STEP]")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    print("| Model | Ulna, ms | ONNX Runtime, ms | Speed-up | Cold start | Warm start | ONNX Runtime's start |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for text in arguments.models:
        name, _, step = text.partition("@")
        path = Path(name, "model.onnx") if Path(name).is_dir() else Path(name)
        described, starts, means = examples(path), [], []
        with tempfile.TemporaryDirectory() as os.environ["ULNA_CACHE_DIR"]:
            for engine in ("ulna", "ulna", "peer"):
                start = time.time()
                first, mean, peak = in_new_process(measure, path, int(step or 32), described, engine, arguments.threads)
                starts.append(f"{first - start:.2f} s, {peak:,.0f} MB")
                means.append(1e3 * mean)
        ratios.append(means[2] / means[1])
        cells = [f"`{Path(name).stem}`", f"{means[1]:.3f}", f"{means[2]:.3f}", f"{ratios[-1]:.2f}x", *starts]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"| Geometric mean | | | **{statistics.geometric_mean(ratios):.2f}x** | | | |")


if __name__ == "__main__":
    main()
