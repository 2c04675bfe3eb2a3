"""Both ends of `runtime-alone`: `compile FOLDER TARGET...`, and on a device `run FOLDER OWN_TARGET OTHER_TARGET`."""

import sys
from pathlib import Path

import numpy as np

import ulna

DIGITS = Path(__file__).parents[1] / "examples/digits.tflite"
CARRY = {"past": "present"}


def feeds(name):
    random = np.random.default_rng(0)
    if name == "digits":
        return [{"image": random.integers(-128, 128, (1, 8, 8, 1), np.int8)}]
    runs = [{"x": random.random((1, height, 40, 8), np.float32)} for height in (90, 1, 7, 120)]
    return [runs[0] | {"past": np.zeros((1, 0, 40, 16), np.float32)}, *runs[1:]]


def compile_files(folder, targets):
    nn = ulna.builder
    x, past = nn.input("x", [1, "height", 40, 8]), nn.input("past", [1, "before", 40, 16])
    rows = nn.conv(x, np.random.default_rng(1).random((16, 1, 3, 8), np.float32), padding="same")
    present = nn.concatenate([past, nn.tanh(rows / 20)], 1)
    growing = nn.graph({"total": present.sum(1), "present": present})
    for name, source, carry in (("digits", DIGITS, {}), ("growing", growing, CARRY)):
        model = ulna.load(source, backends=["reference"], carry=carry)
        np.savez(folder / f"{name}.npz", *(array for feed in feeds(name) for array in model.run(feed).values()))
        for target in targets:
            ulna.compile(source, folder / f"{name}.{target}", target=target, carry=carry)


def refusal(action):
    try:
        action()
    except ulna.Error as error:
        return str(error)
    raise AssertionError("it was not refused")


def run_files(folder, own, other):
    for name in ("digits", "growing"):
        model = ulna.load_compiled(folder / f"{name}.{own}", threads=2)
        results = [array for feed in feeds(name) for array in model.run(feed).values()]
        for got, expected in zip(results, np.load(folder / f"{name}.npz").values(), strict=True):
            np.testing.assert_allclose(got, expected, 1e-5)
    assert "compile it again" in refusal(lambda: ulna.load_compiled(folder / f"digits.{other}"))
    assert "pip install" in refusal(lambda: ulna.compile(DIGITS, folder / "refused"))
    assert ulna.vision.Decoder
    print(f"{own}: the compiled files run")


if __name__ == "__main__":
    action, folder, *targets = sys.argv[1:]
    compile_files(Path(folder), targets) if action == "compile" else run_files(Path(folder), *targets)
