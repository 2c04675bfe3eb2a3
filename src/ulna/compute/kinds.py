"""ACL's names for types, in which its rules are stated, and the way to real numbers and back."""

from __future__ import annotations

from collections.abc import Sequence

from ulna.builder import Tensor
from ulna.builder.tensor import value_of
from ulna.graph import Element, Quantization, require

EIGHTHS = Quantization(0.125)
"""Of every quantized coordinate."""
_PLAIN = {
    "uint8": "U8",
    "uint16": "U16",
    "int16": "S16",
    "uint32": "U32",
    "int32": "S32",
    "float16": "F16",
    "float32": "F32",
}
_QUANTIZED = {"uint8": "QASYMM8", "int8": "QASYMM8_SIGNED", "uint16": "QASYMM16", "int16": "QSYMM16"}


def kind_among(type: Element, allowed: Sequence[str], what: str) -> str:
    """The type's name, which must be one of those allowed."""
    kind = (_QUANTIZED if type.quantization else _PLAIN).get(type.dtype.name, str(type))
    require(kind in allowed, f"for {what}, {kind} is none of {', '.join(allowed)}")
    require(kind != "QSYMM16" or not type.zero_point, f"QSYMM16 has no zero point, but {type} does")
    return kind


def require_kind(what: str, x: Tensor, *allowed: str) -> None:
    kind_among(value_of(x).element, allowed, what)


def require_eighths(what: str, x: Tensor, kind: str) -> None:
    require_kind(what, x, kind)
    require(x.quantization == EIGHTHS, f"{what} must have a scale of 0.125 and no offset, not {x.quantization}")


def real(x: Tensor) -> Tensor:
    """As float32."""
    return x.dequantize() if x.quantization else x.astype("float32")


def stored_like(model: Tensor, numbers: Tensor, quantization: Quantization | None = None) -> Tensor:
    """Real numbers in the type of `model`, with its quantization unless another is given."""
    require(model.quantization or not quantization, f"`quantization=` needs a quantized input, not {model.dtype}")
    if model.quantization:
        return numbers.quantize(model.dtype, quantization or model.quantization)
    return numbers.astype(model.dtype)
