"""In place of `onnxruntime`."""

from ulna.compat.onnxruntime.description import ModelMetadata, NodeArg
from ulna.compat.onnxruntime.errors import (
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from ulna.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ulna.compat.onnxruntime.session import PROVIDER, InferenceSession
from ulna.compat.onnxruntime.values import IOBinding, OrtValue

__version__ = "1.32.0"
__all__ = [
    "EPFail",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_build_info() -> str:
    return f"ORT Build Info: Ulna, in place of ONNX Runtime {__version__}"


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def _needless(*arguments: object, **keywords: object) -> None:
    """Ulna has no telemetry and no libraries to preload, and logs through `logging`."""


get_all_providers = get_available_providers
disable_telemetry_events = enable_telemetry_events = preload_dlls = _needless
set_default_logger_severity = set_default_logger_verbosity = _needless
