"""Time single layers of the less usual kinds on `cpu`, beside ONNX Runtime, on one thread.

uv run benchmarks/layers.py [--only 'Conv*'] [--seconds 0.3]
"""

import argparse
import fnmatch
import statistics
import time

import numpy as np
import onnx
import onnxruntime

import ulna

TURNS = 5
random = np.random.default_rng(0)


def noise(*shape):
    return random.standard_normal(shape, np.float32)


def rectangles(count, extent):
    centers, halves = random.uniform(0, extent, (count, 2)), random.uniform(0.02, 0.15, (count, 2)) * extent
    return np.float32(np.hstack([centers - halves, centers + halves]))


def layers():
    """A title that starts with the operator, the inputs, the constants that follow them, and the attributes."""
    for columns in (7, 24, 45, 150):
        yield f"MatMul, {columns} columns", [noise(8, 128, 64), noise(8, 64, columns)], [], {}
    yield "Transpose, to channels last", [noise(1, 48, 60, 80)], [], {"perm": [0, 2, 3, 1]}
    yield "Conv, 3D", [noise(1, 24, 10, 20, 20)], [noise(24, 24, 3, 3, 3)], {"pads": [1] * 6}
    yield "Conv, dilated", [noise(1, 160, 32, 32)], [noise(96, 160, 3, 3)], {"dilations": [18, 18], "pads": [18] * 4}
    yield "Conv, grouped", [noise(1, 256, 28, 28)], [noise(256, 8, 3, 3)], {"group": 32, "pads": [1] * 4}
    yield "ConvTranspose, to RGB", [noise(1, 32, 64, 64)], [noise(32, 3, 4, 4)], {"strides": [2, 2], "pads": [1] * 4}
    yield "Col2Im, 3x3", [noise(1, 180, 1600)], [np.array([42, 42]), np.array([3, 3])], {}
    yield "TopK, 100 of 50,000", [noise(1, 50_000)], [np.array([100])], {}
    yield "NonZero", [noise(400, 500) > 1.5], [], {}
    yield "ScatterND, rows", [noise(500, 256), random.permutation(500)[:200, None], noise(200, 256)], [], {}
    limits = [np.array([200]), np.float32([0.45]), np.float32([2.5])]
    yield "NonMaxSuppression, 20 classes", [rectangles(5000, 640)[None], noise(1, 20, 5000)], limits, {}
    regions = [noise(1, 128, 50, 50), rectangles(100, 50), np.zeros(100, np.int64)]
    for samples in (0, 2):
        settings = {"output_height": 7, "output_width": 7, "sampling_ratio": samples}
        yield f"RoiAlign, sampling ratio {samples}", regions, [], settings


def engines(operator, feed, constants, attributes):
    """A call of Ulna and one of ONNX Runtime, each of which gives the list of outputs."""
    make, held = onnx.helper, {f"c{number}": array for number, array in enumerate(constants)}
    outputs = ["values", "indices"][: 1 + (operator == "TopK")]
    graph = make.make_graph(
        [make.make_node(operator, [*feed, *held], outputs, **attributes)],
        operator,
        [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        list(map(make.make_empty_tensor_value_info, outputs)),
        [onnx.numpy_helper.from_array(array, name) for name, array in held.items()],
    )
    data = make.make_model(graph, ir_version=9, opset_imports=[make.make_opsetid("", 18)]).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model, session = ulna.load(data, backends=["cpu"], threads=1), onnxruntime.InferenceSession(data, options)
    return lambda: list(model.run(feed).values()), lambda: session.run(None, feed)


def median_seconds(calls, seconds):
    """Taking turns treats all alike on a machine whose speed drifts."""
    samples = [[] for _ in calls]
    for _ in range(TURNS):
        for call, times in zip(calls, samples, strict=True):
            end = time.perf_counter() + seconds / TURNS
            while not times or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
    return map(statistics.median, samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="*", help="a pattern for the titles")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each layer and engine")
    arguments = parser.parse_args()
    print("| Layer | Ulna, ms | ONNX Runtime, ms | Speed-up |\n|---|--:|--:|--:|")
    for title, inputs, *others in layers():
        if fnmatch.fnmatch(title, arguments.only):
            calls = engines(title.partition(",")[0], {f"x{n}": array for n, array in enumerate(inputs)}, *others)
            for got, expected in zip(*(call() for call in calls), strict=True):
                np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max() * (got.dtype.kind == "f"))
            own, peer = median_seconds(calls, arguments.seconds)
            print(f"| {title} | {1000 * own:.3f} | {1000 * peer:.3f} | {peer / own:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
