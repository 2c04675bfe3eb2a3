"""Checking the options that loading, compiling and exporting share."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from ulna.backends import TUNING_LEVELS, Backend, Options, choosing
from ulna.errors import Error, InputError
from ulna.runtime.options import thread_count


def backends_for(keywords: Mapping[str, Any]) -> list[Backend]:
    """From those of `load`."""
    options = checked_options(keywords["threads"], keywords["target"], keywords["float16"])
    options = _with_device_options(options, keywords["device"], keywords["tuning"], keywords["tuning_file"])
    return create_backends(keywords["backends"], options)


def create_backends(names: Sequence[str], options: Options) -> list[Backend]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if not listed or not all(isinstance(name, str) for name in listed):
        raise Error(f'backends must be a list of names, such as ["cpu", "reference"], not {names!r}')
    return [choosing.create(name, options) for name in dict.fromkeys(listed)]


def checked_options(threads: int | None, target: str, float16: bool) -> Options:
    if not isinstance(target, str):
        raise Error(f'target must be the name of a processor, such as "cortex-a76", not {target!r}')
    if not isinstance(float16, bool):
        raise Error(f"float16 must be True or False, not {float16!r}")
    return Options(thread_count(threads), target, float16)


def _with_device_options(options: Options, device: Any, tuning: Any, tuning_file: Any) -> Options:
    if not isinstance(device, int | str | None) or isinstance(device, bool):
        raise Error(f"device must be a number from `ulna devices` or a part of a name, not {device!r}")
    if not isinstance(tuning, str) or tuning not in TUNING_LEVELS:
        raise Error(f"tuning must be one of {', '.join(TUNING_LEVELS)}, not {tuning!r}")
    if not isinstance(tuning_file, str | os.PathLike | None):
        raise Error(f"tuning_file must be a path, not {tuning_file!r}")
    path = None if tuning_file is None else os.path.abspath(tuning_file)
    return replace(options, device=device, tuning=tuning, tuning_file=path)


def checked_names(names: Any) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (None,)
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"extra_outputs must be a list of tensors' names, not {names!r}")
    return tuple(map(str, listed))


def checked_shapes(shapes: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(shapes, Mapping) or not all(
        isinstance(shape, Iterable) and all(isinstance(size, Integral) and int(size) >= 0 for size in shape)
        for shape in shapes.values()
    ):
        raise InputError(f"shapes must map input names to lists of sizes, not {shapes!r}")
    return {name: tuple(map(int, shape)) for name, shape in shapes.items()}


def checked_carry(carry: Any) -> dict[str, str]:
    if not isinstance(carry, Mapping) or not all(isinstance(name, str) for pair in carry.items() for name in pair):
        raise InputError(f"carry must map the names of inputs to those of the outputs that feed them, not {carry!r}")
    return dict(carry)


def checked_signature(signature: Any) -> str | None:
    if not isinstance(signature, str | None):
        raise Error(f"signature must be a name, not {signature!r}")
    return signature
