"""Time a decoder's products with packed weights, beside ONNX Runtime.

uv run benchmarks/low_bit.py [--threads 1] [--rows 1,32,512]
"""

import argparse
import statistics
import timeit

import numpy as np
import onnx.parser
import onnxruntime

import ulna

WIDTH, LAYERS, TURNS = 1024, 128, 5
"""More weights than a cache holds."""
PRODUCTS = {
    "4 bits, rounded input": (4, "MatMulNBits<K={0}, N={0}, bits=4, block_size=32, accuracy_level=4>"),
    "4 bits, float input": (4, "MatMulNBits<K={0}, N={0}, bits=4, block_size=32>"),
    "8 bits, rounded input": (8, "MatMulNBits<K={0}, N={0}, bits=8, block_size=32, accuracy_level=4>"),
    "8 bits, one scale": (8, "DynamicQuantizeMatMul"),
}


def chain(bits, operator):
    """A serialized model, whose scales keep the activations near 1."""
    random, call = np.random.default_rng(0), f"com.microsoft.{operator.format(WIDTH)}"
    body = " ".join(f"x{n + 1} = {call}(x{n}, w{n}, scales)" for n in range(LAYERS))
    header = '<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} chain (float[rows, {WIDTH}] x0) => (x{LAYERS}) {{ {body} }}")
    if "NBits" in operator:
        tensors = [random.integers(0, 256, (WIDTH, WIDTH // 32, 4 * bits), np.uint8) for _ in range(LAYERS)]
        scales = random.choice([-1, 1], (WIDTH, WIDTH // 32)) * np.float16((12 / WIDTH) ** 0.5 / 2**bits)
    else:
        tensors = [random.normal(0, 12, (WIDTH, WIDTH)).round().astype(np.int8) for _ in range(LAYERS)]
        scales = np.array(1 / 12 / WIDTH**0.5)
    named = {f"w{n}": tensor for n, tensor in enumerate(tensors)} | {"scales": scales.astype(np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in named.items())
    return model.SerializeToString()


def seconds(run, *arguments):
    return statistics.median(timeit.repeat(lambda: run(*arguments), number=1, repeat=TURNS))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", default="1,32,512")
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    print("| Weights | Rows | Codes read, GB/s | G multiply-adds/s | Speed-up |\n|---|---|---|---|---|")
    for name, (bits, operator) in PRODUCTS.items():
        data = chain(bits, operator)
        ours = ulna.load(data, backends=["cpu"], threads=arguments.threads)
        peer = onnxruntime.InferenceSession(data, options)
        for rows in map(int, arguments.rows.split(",")):
            feed = {"x0": np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)}
            own, theirs = seconds(ours.run, feed), seconds(peer.run, None, feed)
            rate = LAYERS * WIDTH**2 / own / 1e9
            print(f"| {name} | {rows} | {rate * bits / 8:.1f} | {rate * rows:.0f} | {theirs / own:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
