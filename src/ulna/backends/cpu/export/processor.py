"""Code by which an exported model finds out whether the processor has the extensions that it was compiled for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ulna.backends.cpu.ir import INT32, INT64, Function, Value
from ulna.backends.cpu.targets import ARM_CAPABILITY_BITS, Target

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM32_CAPABILITY_BITS = {"neon": 12, "vfp4": 16, "hwdiv-arm": 17}

_EAX, _EBX, _ECX = range(3)
_CPUID_BITS = {
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8}
    | {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vnni": 11},
    (7, 1, _EAX): {"avxvnni": 4},
    (0x80000001, 0, _ECX): {"lzcnt": 5},
}
"""By leaf, subleaf and register."""
_CPUID_PLACES = {name: (place, bit) for place, bits in _CPUID_BITS.items() for name, bit in bits.items()}
_X86_FLAGS = {"sse3": "pni", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "bmi": "bmi1", "lzcnt": "abm"}
_X86_FLAGS |= {"avx512vnni": "avx512_vnni", "avxvnni": "avx_vnni"}
"""The kernel's names, where they are not LLVM's."""
_HAS_XGETBV = 1 << 27
_SAVES_AVX, _SAVES_AVX512 = 0x06, 0xE6

_CPUID_CODE = bytes.fromhex(
    "53"  # push rbx
    "4989d0"  # mov r8, rdx
    "89f8"  # mov eax, edi
    "89f1"  # mov ecx, esi
    "0fa2"  # cpuid
    "418900"  # mov [r8], eax
    "41895804"  # mov [r8 + 4], ebx
    "41894808"  # mov [r8 + 8], ecx
    "5b"  # pop rbx
    "c3"  # ret
)
"""cpuid(leaf, subleaf, registers). LLVM has no intrinsic for it, and llvmlite no assembler for another machine."""


def shortfalls(function: Function, target: Target) -> Iterator[Value]:
    """Conditions, each of which means that the code cannot run. One is safe to test once those before are false."""
    if target.architecture == "x86_64":
        return _x86_shortfalls(function, target.features)
    if target.architecture == "aarch64":
        return _arm_shortfalls(function, [ARM_CAPABILITY_BITS[name] for name in target.features], INT64)
    return _arm_shortfalls(function, [_ARM32_CAPABILITY_BITS[name] for name in target.features], INT32)


def system_marks(target: Target) -> dict[str, int | str]:
    """How Linux reports each of the target's extensions: as a bit on Arm, and by a name on x86."""
    if target.architecture == "x86_64":
        return {name: _X86_FLAGS.get(name, name) for name in sorted(target.features)}
    bits = ARM_CAPABILITY_BITS if target.architecture == "aarch64" else _ARM32_CAPABILITY_BITS
    return {name: bits[name] for name in sorted(target.features)}


def _lacks(word: Value, mask: int) -> Value:
    return (word & mask).differs(mask)


def _arm_shortfalls(function: Function, bits: list[int], long: np.dtype[np.signedinteger]) -> Iterator[Value]:
    masks: dict[int, int] = defaultdict(int)
    for bit in sorted(bits):
        masks[_AT_HWCAP2 if bit >= 64 else _AT_HWCAP] |= 1 << bit % 64
    for entry, mask in masks.items():
        key = function.constant(entry, long)
        function.declarations.add(f"declare {key.type} @getauxval({key.type})")
        yield _lacks(function.call("getauxval", long, 1, key), mask)


def _x86_shortfalls(function: Function, features: frozenset[str]) -> Iterator[Value]:
    code = "".join(f"\\{byte:02x}" for byte in _CPUID_CODE)
    function.declarations.add(
        f'define internal i32 @cpuid(i32, i32, ptr) naked nounwind prologue [{len(_CPUID_CODE)} x i8] c"{code}"'
        " { unreachable }"
    )
    with function.at_entry():
        registers = function.pointer("alloca i32, i32 3", np.dtype(np.uint32))

    def cpuid(leaf: int, subleaf: int, register: int) -> Value:
        function.call("cpuid", INT32, 1, f"i32 {leaf}", f"i32 {subleaf}", registers)
        return (registers + register).load()

    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for place, bit in sorted(_CPUID_PLACES[name] for name in features):
        masks[place] |= 1 << bit
    for place, mask in masks.items():
        yield _lacks(cpuid(*place), mask)
    if "avx" in features:  # The operating system must also save the wide registers.
        yield _lacks(cpuid(1, 0, _ECX), _HAS_XGETBV)
        saved = function.call("llvm.x86.xgetbv", INT64, 1, "i32 0")
        yield _lacks(saved, _SAVES_AVX512 if "avx512f" in features else _SAVES_AVX)
