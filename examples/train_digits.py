# /// script
# requires-python = ">=3.11"
# dependencies = ["ai-edge-litert", "flatbuffers", "numpy", "pillow", "scikit-learn"]
# ///
"""Train the example classifier, quantize it to int8, and write digits.tflite, digits.txt and seven.png.

    uv run examples/train_digits.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository): 1,797 images of 8 x 8 pixels. Here ink is dark, as on paper.
"""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
# Two 3 x 3 convolutions without padding, each with ReLU, then a dense layer. Output channels come first.
WEIGHT_SHAPES = [(16, 3, 3, 1), (32, 3, 3, 16), (10, 4 * 4 * 32)]
HELD_OUT, EPOCHS, BATCH, LEARNING_RATE, MOMENTUM, NOISE = 360, 40, 32, 0.02, 0.9, 0.1


def patches(x, weights):
    """For each output position, what the layer's weights multiply."""
    if weights.ndim == 2:
        return x.reshape(len(x), -1)
    windows = sliding_window_view(x, weights.shape[1:3], axis=(1, 2))
    return np.moveaxis(windows, 3, -1).reshape(*windows.shape[:3], -1)


def forward(layers, images):
    """The images, each layer's activations, and last the logits."""
    activations = [images]
    for weights, bias in layers:
        y = patches(activations[-1], weights) @ weights.reshape(len(weights), -1).T + bias
        activations.append(np.maximum(y, 0) if weights.ndim == 4 else y)
    return activations


def gradients(layers, images, digits):
    """Of the mean cross-entropy, for each layer's weights and bias."""
    *activations, logits = forward(layers, images)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    error = (odds / odds.sum(1, keepdims=True) - np.eye(10)[digits]) / len(images)
    result = []
    for (weights, _), x in zip(reversed(layers), reversed(activations), strict=True):
        rows = error.reshape(-1, len(weights))
        result.append(((rows.T @ patches(x, weights).reshape(len(rows), -1)).reshape(weights.shape), rows.sum(0)))
        if weights.ndim == 2:
            spread = (error @ weights).reshape(x.shape)
        else:
            spread, (height, width) = np.zeros_like(x), error.shape[1:3]
            for row, column in np.ndindex(weights.shape[1:3]):
                spread[:, row : row + height, column : column + width] += error @ weights[:, row, column]
        error = spread * (x > 0)
    return result[::-1]


def train(images, digits, random):
    layers = [(random.normal(0, np.sqrt(1 / np.prod(shape[1:])), shape), np.zeros(shape[0])) for shape in WEIGHT_SHAPES]
    parameters = [array for layer in layers for array in layer]
    velocities = [np.zeros_like(array) for array in parameters]
    for epoch in range(EPOCHS):
        for batch in np.array_split(random.permutation(len(images)), len(images) // BATCH):
            noisy = images[batch] + random.normal(0, NOISE, images[batch].shape)
            slopes = [array for layer in gradients(layers, noisy, digits[batch]) for array in layer]
            for parameter, velocity, slope in zip(parameters, velocities, slopes, strict=True):
                velocity[:] = MOMENTUM * velocity + slope
                parameter -= LEARNING_RATE * (1 - epoch / EPOCHS) * velocity
    return layers


def record(kind, **fields):
    stored = getattr(schema, f"{kind}T")()
    vars(stored).update(fields)
    return stored


def quantized_model(layers, calibration):
    """Activations take the range that they have on the calibration images, and weights one scale a channel."""
    tensors, buffers, operators, codes = [], [record("Buffer")], [], []

    def tensor(name, shape, scale, zero_point=0, data=None, type=schema.TensorType.INT8):
        scales = np.ravel(scale).astype(np.float32)
        quantization = record("QuantizationParameters", scale=scales, zeroPoint=[zero_point] * len(scales))
        tensors.append(record("Tensor", name=name, shape=list(shape), type=type, quantization=quantization))
        if data is not None:
            tensors[-1].buffer = len(buffers)
            buffers.append(record("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))
        return len(tensors) - 1

    def activation(name, seen):
        low, high = min(seen.min(), 0), max(seen.max(), 0)
        scale = (high - low) / 255
        return tensor(name, (1, *seen.shape[1:]), scale, round(-128 - low / scale))

    def operator(name, inputs, output, table, **fields):
        code = getattr(schema.BuiltinOperator, name)
        codes.append(record("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code))
        options = {"builtinOptions": record(table, **fields), "builtinOptionsType": vars(schema.BuiltinOptions)[table]}
        operators.append(record("Operator", opcodeIndex=len(codes) - 1, inputs=inputs, outputs=[output], **options))
        return output

    x = image = tensor("image", (1, 8, 8, 1), 2 / 255, -1)
    seen = forward(layers, calibration)[1:]
    for name, (weights, bias), outputs in zip(["edges", "strokes", "logits"], layers, seen, strict=True):
        scale = np.abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True) / 127
        bias_scale = scale.ravel().astype(np.float32) * tensors[x].quantization.scale
        bias_codes = np.rint(bias / bias_scale).astype(np.int32)
        inputs = [
            x,
            tensor(f"{name}/weights", weights.shape, scale, data=np.rint(weights / scale).astype(np.int8)),
            tensor(f"{name}/bias", bias.shape, bias_scale, data=bias_codes, type=schema.TensorType.INT32),
        ]
        if weights.ndim == 4:
            fields = {"padding": schema.Padding.VALID, "fusedActivationFunction": schema.ActivationFunctionType.RELU}
            x = operator("CONV_2D", inputs, activation(name, outputs), "Conv2DOptions", strideH=1, strideW=1, **fields)
        else:
            x = operator("FULLY_CONNECTED", inputs, activation(name, outputs), "FullyConnectedOptions")
    x = operator("SOFTMAX", [x], tensor("digit", (1, 10), 1 / 256, -128), "SoftmaxOptions", beta=1.0)

    subgraph = record("SubGraph", tensors=tensors, operators=operators, inputs=[image], outputs=[x])
    builder = flatbuffers.Builder()
    model = record("Model", version=3, operatorCodes=codes, subgraphs=[subgraph], buffers=buffers)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def classify_with_litert(model, pixels):
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    for image in pixels:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], (image[None] - 128).astype(np.int8))
        interpreter.invoke()
        yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).argmax()


def draw_seven():
    """A seven with a bar, as most of the data's writers made it."""
    picture = Image.new("L", (256, 256), "white")
    pen = ImageDraw.Draw(picture)
    pen.line([(68, 26), (186, 22), (156, 125), (98, 246)], "black", 40, joint="curve")
    pen.line([(66, 136), (212, 128)], "black", 34)
    return picture.reduce(4)


def main():
    random, data = np.random.default_rng(0), load_digits()
    pixels = np.rint(255 * (1 - data.images[..., None] / 16))
    images = pixels / 127.5 - 1
    held_out, training = np.split(random.permutation(len(images)), [HELD_OUT])
    layers = train(images[training], data.target[training], random)
    model = quantized_model(layers, images[training])

    (HERE / "digits.tflite").write_bytes(model)
    (HERE / "digits.txt").write_text("".join(f"{name}\n" for name in NAMES))
    draw_seven().save(HERE / "seven.png")
    answers = {
        "float": forward(layers, images[held_out])[-1].argmax(1),
        "int8": list(classify_with_litert(model, pixels[held_out])),
    }
    for precision, guesses in answers.items():
        print(f"{precision}: {(data.target[held_out] == guesses).sum()} of {HELD_OUT} held-out digits are right")


if __name__ == "__main__":
    main()
