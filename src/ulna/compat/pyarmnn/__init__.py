"""In place of `pyarmnn`: its interface of 20.08, and what later versions added. Names are spelled as there."""

import typing

from ulna.compat.pyarmnn import descriptors, enumerations, network, options, parsers, profiler, runtime, tensors

ARMNN_VERSION = __version__ = "32.1.0"
"""Of the last interface that this follows."""


def GetVersion() -> str:
    return ARMNN_VERSION


def GetMajorVersion() -> str:
    return ARMNN_VERSION.split(".")[0]


def GetMinorVersion() -> str:
    return ARMNN_VERSION.split(".")[1]


_EXPORTS: dict[str, typing.Any] = {
    **enumerations.CONSTANTS,
    **descriptors.CLASSES,
    **{
        name: getattr(module, name)
        for module in (descriptors, network, options, parsers, profiler, runtime, tensors)
        for name in module.__all__
    },
}
globals().update(_EXPORTS)
__all__ = ["ARMNN_VERSION", "GetMajorVersion", "GetMinorVersion", "GetVersion"]
__all__ += list(_EXPORTS)
