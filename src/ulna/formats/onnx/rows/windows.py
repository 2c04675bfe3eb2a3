"""The attributes with which convolutions and pools describe their windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ulna.formats.onnx.rows.call import Call
from ulna.graph import Shape, require
from ulna.ops.windows import Window


def explicit_window(call: Call, size: Sequence[int]) -> Window:
    """With the `pads` that the node states."""
    require(list(call.attribute("kernel_shape", size)) == list(size), f"the kernel's shape is {list(size)}")
    window = Window.valid(size, call.attribute("strides", ()), call.attribute("dilations", ()))
    pads = call.attribute("pads", None) or [0] * 2 * len(size)
    require(len(pads) == 2 * len(size), f"{len(size)} spatial axes need {2 * len(size)} pads, not {len(pads)}")
    require(not any(pads) or call.attribute("auto_pad", "NOTSET") in ("NOTSET", ""), "it has both pads and auto_pad")
    return replace(window, padding=tuple(zip(pads, pads[len(size) :], strict=False)))


def automatic_padding(call: Call) -> str | None:
    """Which end gets the odd element, "SAME_UPPER" or "SAME_LOWER", if the padding is automatic."""
    meanings = {"NOTSET": None, "": None, "VALID": None, "SAME_UPPER": "SAME_UPPER", "SAME_LOWER": "SAME_LOWER"}
    return call.choice("auto_pad", meanings, "NOTSET")


def window_over(call: Call, space: Shape, size: Sequence[int]) -> Window:
    window, automatic = explicit_window(call, size), automatic_padding(call)
    return window.padded_to_same(space, extra_first=automatic == "SAME_LOWER") if automatic else window
