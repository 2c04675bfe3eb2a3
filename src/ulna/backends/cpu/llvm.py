"""Every call into LLVM: naming the host, compiling IR to an object, and loading an object."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import llvmlite
import llvmlite.binding as binding

from ulna import forking

_LIBRARIES_A_LINKER = 16
"""A linker keeps some kilobytes for each library that it ever had, so each serves a few and ends with the last."""
_library_numbers = itertools.count()
_lock = binding.ffi.lib._lock
"""llvmlite holds this through each of its calls, including those that the garbage collector makes."""
forking.hold_across_forks(_lock)


def version() -> str:
    return f"llvmlite {llvmlite.__version__}, LLVM {binding.llvm_version_info}"


@functools.cache
def host() -> tuple[str, str, frozenset[str]]:
    """The triple, CPU name and features of this machine, as far as LLVM can tell."""
    try:
        features = frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    except RuntimeError:
        features = frozenset()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def compile_object(text: str, triple: str, cpu: str, features: str) -> bytes:
    """Position-independent machine code for a module of IR."""
    machine = _machine(triple, cpu, features)
    with _prepared(_tuned(text, triple, cpu), machine) as module:
        return machine.emit_object(module)


def compile_object_unlocked(text: str, triple: str, cpu: str, features: str) -> bytes:
    """The same, from several threads at once. The caller must see that the process does not fork meanwhile.

    LLVM is safe for threads that share no context and no machine, but llvmlite has one lock around all its calls.
    This makes the one long call without it.
    """
    native = binding.ffi.lib
    with _new_machine(triple, cpu, features) as machine, _prepared(_tuned(text, triple, cpu), machine) as module:
        with binding.ffi.OutputString() as problem:
            if not (buffer := native.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, problem)):
                raise RuntimeError(str(problem))
        code = ctypes.string_at(native.LLVMPY_GetBufferStart(buffer), native.LLVMPY_GetBufferSize(buffer))
        native.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


def assembly(text: str, triple: str, cpu: str, features: str) -> str:
    machine = _machine(triple, cpu, features)
    with _prepared(_tuned(text, triple, cpu), machine) as module:
        return machine.emit_assembly(module)


class Library:
    """Objects, loaded into this process for as long as this lives."""

    def __init__(self, images: Iterable[bytes], symbols: Iterable[str]) -> None:
        builder = binding.JITLibraryBuilder().add_current_process()
        for image in images:
            builder.add_object_img(image)
        for symbol in symbols:
            builder.export_symbol(symbol)
        with _lock:
            number = next(_library_numbers)
            linker = _linker(number // _LIBRARIES_A_LINKER)
            self._tracker = builder.link(linker, f"ulna{number}")
        weakref.finalize(self, _unload, self._tracker, linker).atexit = False

    def address(self, symbol: str) -> int:
        return self._tracker[symbol]


def _unload(tracker: Any, linker: Any) -> None:
    """The linker is an argument so that it lives until now."""
    tracker.close()


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()


def _new_machine(triple: str, cpu: str, features: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple)
    # A 64-bit Arm core's name would bring extensions that are not in `features`, and that nothing checks for.
    base = "generic" if triple.startswith("aarch64") else cpu
    return target.create_target_machine(base, features, opt=2, reloc="pic", codemodel="small")


_machine = functools.cache(_new_machine)


def _tuned(text: str, triple: str, cpu: str) -> str:
    """Have every function scheduled for the core that `_new_machine` leaves out. That permits no more instructions."""
    return re.sub(r"(?m)^(define .*) \{$", rf'\1 "tune-cpu"="{cpu}" {{', text) if triple.startswith("aarch64") else text


@contextlib.contextmanager
def _prepared(text: str, machine: Any) -> Iterator[Any]:
    """Kernels come vectorized and tiled, so all they need is their variables in registers."""
    # The global context would keep every constant that it has seen.
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        yield module
