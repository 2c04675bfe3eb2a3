"""Every call into LLVM: naming the host, and compiling IR to an object."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as binding

from ulna import forking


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
    with forking.postponed(), Module(text, triple, cpu, features) as module:
        return _machine(triple, cpu, features).emit_object(module.handle)


def assembly(text: str, triple: str, cpu: str, features: str) -> str:
    with forking.postponed(), Module(text, triple, cpu, features) as module:
        return _machine(triple, cpu, features).emit_assembly(module.handle)


class Module(contextlib.ExitStack):
    """IR that is ready for the code generator. Kernels come vectorized and tiled, so all they need is SROA."""

    def __init__(self, text: str, triple: str, cpu: str, features: str) -> None:
        super().__init__()
        machine = _machine(triple, cpu, features)
        context = self.enter_context(binding.create_context())  # The global one would keep every constant.
        self.handle = module = self.enter_context(binding.parse_assembly(_tuned(text, triple, cpu), context))
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))


class Generator:
    """One thread's code generator. The caller must see that the process does not fork while it works.

    LLVM is safe for threads that share no context and no machine, but llvmlite has one lock around all its calls.
    This makes the long call without that lock, which is Ulna's only use of a private name.
    """

    def __init__(self, triple: str, cpu: str, features: str) -> None:
        self._machine = _new_machine(triple, cpu, features)
        self._emit = binding.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn

    def start(self, module: Module) -> Callable[[], bytes]:
        """Does the work. What it returns fetches the object, which any thread may do, once."""
        buffer = self._emit(self._machine, module.handle, 1, ctypes.byref(problem := ctypes.c_char_p()))

        def fetch() -> bytes:
            native = binding.ffi.lib
            if not buffer:
                raise RuntimeError(problem.value)
            code = ctypes.string_at(native.LLVMPY_GetBufferStart(buffer), native.LLVMPY_GetBufferSize(buffer))
            native.LLVMPY_DisposeMemoryBuffer(buffer)
            return code

        return fetch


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
