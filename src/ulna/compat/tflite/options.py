"""The options of Arm NN's delegate."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from ulna.compat.engine import Settings, ignore_precision_hint, present_backends, tuning_level

_PRECISION_HINTS = ("enable-fast-math", "reduce-fp32-to-fp16", "reduce-fp32-to-bf16")
_NEEDLESS = """
    allow-expanded-dims cached-network-filepath counter-capture-period dynamic-backends-path
    file-only-external-profiling gpu-mlgo-tuning-file incoming-capture-file
    infer-output-shape internal-profiling-detail memory-import outgoing-capture-file profiling-file-format
    save-cached-network
""".split()  # noqa: SIM905
"""Ulna always does what these ask for, or they qualify another option."""
_REPORTS = dict.fromkeys(
    (
        "enable-internal-profiling",
        "enable-external-profiling",
        "gpu-enable-profiling",
        "gpu-kernel-profiling-enabled",
        "timeline-profiling",
    ),
    "ulna execute-network -e",
) | {"debug-data": "ulna execute-network -p"}
"""Reports that the delegate does not write, and the command that does."""
_LEVELS = {"trace": "DEBUG", "debug": "DEBUG", "info": "INFO", "warning": "WARNING", "error": "ERROR", "fatal": "FATAL"}
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class DelegateOptions:
    settings: Settings
    allows_fallback: bool
    dot_path: str | None


def parse(options: Mapping[str, object] | None) -> DelegateOptions:
    """Raises `ValueError` for an unknown key or value, and `ulna.Error` if no backend is present."""
    given = {str(key): str(value) for key, value in (options or {}).items()}

    def flag(key: str) -> bool:
        if (value := given.pop(key, "false").lower()) not in _FLAGS:
            raise ValueError(f"the option {key} is true or false, not {value!r}")
        return _FLAGS[value]

    for key in filter(flag, _PRECISION_HINTS):
        ignore_precision_hint(key)
    for key in filter(flag, _REPORTS):
        warnings.warn(f"the delegate ignores {key}; `{_REPORTS[key]}` gives that report", stacklevel=4)
    names = [name.strip() for name in given.pop("backends", "CpuAcc").split(",")]
    if not (threads := given.pop("number-of-threads", "0")).isdecimal():
        raise ValueError(f"the option number-of-threads is a count, not {threads!r}")
    if (severity := given.pop("logging-severity", None)) is not None:
        if severity.lower() not in _LEVELS:
            raise ValueError(f"the option logging-severity is one of {', '.join(_LEVELS)}, not {severity!r}")
        logging.getLogger("ulna").setLevel(_LEVELS[severity.lower()])
    tuning = tuning_level(given.pop("gpu-tuning-level", 0)), given.pop("gpu-tuning-file", None)
    settings = Settings(present_backends(names), int(threads) or None, *tuning)
    parsed = DelegateOptions(settings, not flag("disable-tflite-runtime-fallback"), given.pop("serialize-to-dot", None))
    if unknown := sorted(given.keys() - _NEEDLESS):
        raise ValueError(f"the delegate has no option {', '.join(unknown)}")
    return parsed
