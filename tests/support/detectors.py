"""Detectors and segmenters whose outputs are constants."""

import numpy as np
import onnx

from support.onnx_files import build

SIDE = 64
NAMES = "{0: 'nut', 1: 'bolt'}"


def fixed(properties=None, **outputs):
    """An ONNX model. With `properties`, it is an export from Ultralytics."""
    body = " ".join(f"{name} = Identity({name}_data)" for name in outputs)
    constants = {f"{name}_data": array for name, array in outputs.items()}
    model = build(f"float[1, 3, {SIDE}, {SIDE}] images", body, ", ".join(outputs), **constants)
    if properties is not None:
        onnx.helper.set_model_props(model, {"author": "Ultralytics", "task": "detect", "names": NAMES} | properties)
    return model.SerializeToString()


def table(*rows):
    """[1, 120, columns], of which most rows are zeros."""
    return np.pad(np.array(rows, np.float32), ((0, 120 - len(rows)), (0, 0)))[None]


RAW = table([20, 28, 16, 12, 0, 0.9], [21, 28, 16, 12, 0, 0.8], [21, 28, 16, 12, 0.5, 0], [9, 30, 4, 4, 0.2, 0])
"""A bolt, its double, a nut in the same place, and a weak nut."""
RAW_IN_A_WIDE_PHOTO = [("bolt", 0.9, [24, 12, 56, 36]), ("nut", 0.5, [26, 12, 58, 36])]
"""Of 64 rows by 128 columns, letterboxed."""
