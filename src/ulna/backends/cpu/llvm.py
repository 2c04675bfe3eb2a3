"""Every call into LLVM: naming the host, compiling IR to an object, and loading an object."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import llvmlite
import llvmlite.binding as binding

_library_numbers = itertools.count()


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
    return machine.emit_object(_prepared(text, machine))


def assembly(text: str, triple: str, cpu: str, features: str) -> str:
    machine = _machine(triple, cpu, features)
    return machine.emit_assembly(_prepared(text, machine))


class Library:
    """An object, loaded into this process for as long as this lives."""

    def __init__(self, image: bytes, symbols: Iterable[str]) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(image).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        self._tracker = builder.link(_linker(), f"ulna{next(_library_numbers)}")

    def address(self, symbol: str) -> int:
        return self._tracker[symbol]


@functools.cache
def _linker() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


def _prepared(text: str, machine: Any) -> Any:
    """Kernels come vectorized and tiled, so all they need is their variables in registers."""
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module
