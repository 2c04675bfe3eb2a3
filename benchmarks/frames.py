"""Preparing a 1280x720 frame: compiled into the model, beside OpenCV and NumPy doing the same. One thread each.

The model is a float 1x1 convolution with a stride of 8, which costs next to nothing and reads its input as a real
first layer does. A time is the median from the frame to that model's output, so both sides include it.
"""

import argparse
import statistics
import time

import cv2
import numpy as np

import ulna
from ulna import builder as nn

HEIGHT, WIDTH = 720, 1280
IMAGENET = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
CASES = [
    ("bgr", "stretch", 224, "nchw", "imagenet"),
    ("bgr", "crop", 224, "nhwc", "signed"),
    ("bgr", "stretch", 300, "nhwc", None),
    ("bgr", "letterbox", 320, "nchw", "unit"),
    ("bgr", "letterbox", 640, "nchw", "unit"),
    ("grey", "stretch", 224, "nhwc", "signed"),
    ("nv12", "stretch", 224, "nchw", "imagenet"),
    ("nv12", "letterbox", 640, "nchw", "unit"),
]
"""The frame, the fit, the model's side, its layout, and its normalization. With none, it takes uint8."""
TURNS = 5


def first_layer(side, layout, normalize):
    if layout == "nchw":
        x = nn.input("image", [1, 3, side, side]).transpose(0, 2, 3, 1)
    else:
        x = nn.input("image", [1, side, side, 3], "float32" if normalize else "uint8").astype("float32")
    return nn.graph(nn.conv(x, np.eye(8, 3).reshape(8, 1, 1, 3), padding=1, strides=8))


def by_opencv(frame, colours, fit, side, layout, normalize):
    """In the cheapest order: colours are converted after shrinking where they can be, and arithmetic is in place."""
    if colours == "nv12":
        frame = cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12)
    if fit == "crop":
        frame = frame[:, (WIDTH - HEIGHT) // 2 : (WIDTH + HEIGHT) // 2]
    height = side * HEIGHT // WIDTH if fit == "letterbox" else side
    image = cv2.resize(frame, (side, height))
    if colours != "nv12":
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB if colours == "bgr" else cv2.COLOR_GRAY2RGB)
    if border := (side - height) // 2:
        image = cv2.copyMakeBorder(image, border, border, 0, 0, cv2.BORDER_CONSTANT, value=(114, 114, 114))
    if not normalize:
        return image[None]
    values = (image.transpose(2, 0, 1) if layout == "nchw" else image).astype(np.float32, order="C")
    if normalize == "unit":
        values *= 1 / 255
    else:
        mean, std = (each[:, None, None] for each in IMAGENET) if normalize == "imagenet" else (127.5, 127.5)
        values -= mean
        values *= 1 / std
    return values[None]


def medians(runs, seconds):
    """In milliseconds. The runs take turns, so that a machine whose speed drifts treats them alike."""
    times = [[] for _ in runs]
    for _ in range(TURNS):
        for run, samples in zip(runs, times, strict=True):
            deadline = time.perf_counter() + seconds / TURNS
            while (start := time.perf_counter()) < deadline or not samples:
                run()
                samples.append(time.perf_counter() - start)
    return [1000 * statistics.median(samples) for samples in times]


def compare(case, seconds):
    colours, fit, side, layout, normalize = case
    shape = {"bgr": (HEIGHT, WIDTH, 3), "grey": (HEIGHT, WIDTH), "nv12": (HEIGHT * 3 // 2, WIDTH)}[colours]
    blotches = np.random.default_rng(0).integers(96 if colours == "nv12" else 0, 160, (9, 16, *shape[2:]), np.uint8)
    frame = cv2.resize(blotches, shape[1::-1])
    source = first_layer(side, layout, normalize)
    plain = ulna.load(source, threads=1)
    whole = ulna.load(ulna.preprocess(source, colours, fit=fit, normalize=normalize), backends=["cpu"], threads=1)
    runs = [lambda: whole.run(frame), lambda: plain.run(by_opencv(frame, *case))]
    ours, theirs = (run()["output"] for run in runs)
    if np.linalg.norm(ours - theirs) > 0.02 * np.linalg.norm(theirs):
        raise SystemExit(f"the results differ for {case}")
    return medians(runs, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="for each side of each case")
    parser.add_argument("--cases", type=int, nargs="*", default=range(len(CASES)), help="their numbers, from 0")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    print("| Frame | Input | Ulna, ms | OpenCV and NumPy, ms | Speed-up |\n|---|---|--:|--:|--:|")
    for case in (CASES[number] for number in arguments.cases):
        (colours, fit, side, layout, normalize), (ours, theirs) = case, compare(case, arguments.seconds)
        input = f"{side}x{side} {layout}, {normalize or 'uint8'}"
        print(f"| {colours}, {fit} | {input} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
