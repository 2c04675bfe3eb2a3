"""The processors that code is generated for. A target is data; `recipes` has what differs in their code."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass, replace

from ulna import system
from ulna.backends.cpu import llvm
from ulna.errors import Error

NATIVE = "native"
"""The name of the processor at hand."""


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    """LLVM's name of the core whose pipeline the code is scheduled for."""
    features: frozenset[str]
    """LLVM's names of the extensions that the code may use, whatever the core, and that an export checks for.

    Those that another implies are listed too.
    """
    name: str = NATIVE
    found_in: str = ""
    level_2_cache_bytes: int = 256 << 10
    """What one core can usually count on. An export is planned for this; a load asks the host."""

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def machine(self) -> tuple[str, str, str]:
        """As `llvm` takes it."""
        switches = [f"+{feature}" for feature in sorted(self.features)]
        return self.triple, self.cpu, ",".join([*switches, *_SWITCHES.get(self.architecture, ())])

    def without(self, features: frozenset[str]) -> Target:
        return replace(self, features=self.features - features)


def _features(names: str) -> frozenset[str]:
    return frozenset(names.split())


_SWITCHES = {
    "x86_64": ["+fast-variable-perlane-shuffle"],
    # Without the first two a multiplication and its addition stay apart, and need a register between them.
    # This backend takes a core's extensions with its name, so the one that Linux cannot report is turned off.
    # The last brings the scheduler that the other backends have. The older one cannot take `Function.keep_order`.
    "armv7": ["-slowfpvmlx", "-vmlx-hazards", "-mp", "+use-misched"],
}

_X86_V2 = _features("sse3 ssse3 sse4.1 sse4.2 popcnt")
_X86_V3 = _X86_V2 | _features("avx avx2 fma f16c bmi bmi2 lzcnt")
_AVX512 = _features("avx512f avx512bw avx512cd avx512dq avx512vl")
_X86_V4 = _X86_V3 | _AVX512

_ARM_V8 = _features("neon")
_ARM_V8_2 = _ARM_V8 | _features("lse rdm rcpc fullfp16 dotprod")
_ARM_V8_4 = _ARM_V8_2 | _features("rcpc-immo complxnum fp16fml")
_ARM_MATRIX = _ARM_V8_4 | _features("i8mm")
ARM_CAPABILITY_BITS = {
    "neon": 1,
    "lse": 8,
    "fullfp16": 10,
    "rdm": 12,
    "complxnum": 14,
    "rcpc": 15,
    "dotprod": 20,
    "fp16fml": 23,
    "rcpc-immo": 26,
    "i8mm": 64 + 13,
}
"""In AT_HWCAP, and from 64 on in AT_HWCAP2. LLVM reads /proc/cpuinfo, which an emulator may not supply."""

UNPROVEN = (_features("avx512vnni"), _AVX512, _features("avxvnni"))
"""Extensions whose machine code no emulator lets the tests run, in the order in which a host gives them up."""


def _x86(name: str, features: frozenset[str], cache_kib: int, found_in: str) -> Target:
    # A core's name would bring all of its extensions with it, even those that a hypervisor has turned off.
    return Target("x86_64-unknown-linux-gnu", "x86-64", features, name, found_in, cache_kib << 10)


def _arm(name: str, features: frozenset[str], cache_kib: int, found_in: str, cpu: str = "") -> Target:
    return Target("aarch64-unknown-linux-gnu", cpu or name, features, name, found_in, cache_kib << 10)


def _arm32(name: str, features: str, found_in: str) -> Target:
    return Target("armv7-unknown-linux-gnueabihf", name, _features(features), name, found_in)


NAMED = {
    target.name: target
    for target in (
        _arm("armv8-a", _ARM_V8, 256, "any 64-bit Arm core", cpu="generic"),
        _arm("cortex-a35", _ARM_V8, 128, "i.MX 8X, RK3308"),
        _arm("cortex-a53", _ARM_V8, 256, "Raspberry Pi 3 and Zero 2, i.MX 8M"),
        _arm("cortex-a55", _ARM_V8_2, 128, "RK3566, RK3568, i.MX 93"),
        _arm("cortex-a57", _ARM_V8, 512, "Jetson Nano"),
        _arm("cortex-a72", _ARM_V8, 256, "Raspberry Pi 4, RK3399, Graviton"),
        _arm("cortex-a73", _ARM_V8, 256, "Amlogic S922X and A311D"),
        _arm("cortex-a76", _ARM_V8_2, 512, "Raspberry Pi 5, RK3588"),
        _arm("cortex-a78", _ARM_V8_2, 256, "Genio 1200, QCS6490"),
        _arm("cortex-a78ae", _ARM_V8_2, 256, "Jetson Orin"),
        _arm("cortex-x1", _ARM_V8_2, 1024, "phones"),
        _arm("cortex-a510", _ARM_MATRIX, 128, "phones"),
        _arm("cortex-a710", _ARM_MATRIX, 512, "phones"),
        _arm("cortex-a720", _ARM_MATRIX, 512, "phones"),
        _arm("neoverse-n1", _ARM_V8_2, 1024, "Graviton2, Ampere Altra"),
        _arm("neoverse-n2", _ARM_MATRIX, 1024, "Cobalt 100"),
        _arm("neoverse-v1", _ARM_MATRIX, 1024, "Graviton3"),
        _arm("neoverse-v2", _ARM_MATRIX, 1024, "Graviton4, Grace, Axion"),
        _arm32("cortex-a7", "neon vfp4 hwdiv-arm", "Raspberry Pi 2, STM32MP1; later cores with a 32-bit system"),
        _x86("x86-64-v2", _X86_V2, 256, "Nehalem, Atom since Silvermont"),
        _x86("x86-64-v3", _X86_V3, 512, "Haswell, Zen"),
        _x86("x86-64-v3-vnni", _X86_V3 | {"avxvnni"}, 1024, "Alder Lake, Intel N100, Zen 5"),
        _x86("x86-64-v4", _X86_V4, 1024, "Skylake Xeon"),
        _x86("x86-64-v4-vnni", _X86_V4 | {"avx512vnni"}, 1024, "Cascade Lake, Ice Lake, Zen 4"),
    )
}


def named(name: str) -> Target:
    if not isinstance(name, str) or name not in NAMED:
        raise Error(f"there is no target {name!r}; the targets are {', '.join([NATIVE, *NAMED])}")
    return NAMED[name]


@functools.cache
def host() -> Target:
    """The processor at hand, with every extension that it has and that a recipe may use."""
    triple, core, features = llvm.host()
    cpu = "generic"
    if triple.startswith("x86_64"):
        # Recipes may count on a whole level, so a part of one is not used.
        level = next((level for level in (_X86_V4, _X86_V3, _X86_V2) if level <= features), frozenset())
        extras = {_X86_V4: {"avxvnni", "avx512vnni"}, _X86_V3: {"avxvnni"}}.get(level, set())
        cpu, features = "x86-64", level | features & extras
    elif triple.startswith("aarch64"):
        first, second = system.hardware_capabilities()
        features = frozenset(name for name, bit in ARM_CAPABILITY_BITS.items() if (second << 64 | first) >> bit & 1)
        if core in NAMED and NAMED[core].triple.startswith("aarch64") and NAMED[core].features <= features:
            cpu = core
    else:
        features = frozenset()
    cache_bytes = system.level_2_cache_bytes(NAMED.get(core, NAMED["armv8-a"]).level_2_cache_bytes)
    return Target(triple, cpu, features, NATIVE, "this machine", cache_bytes)


def check_float16(target: Target) -> None:
    """Say in the log if that option can have no effect."""
    if "fullfp16" not in target.features:
        logging.getLogger("ulna").info("target %s has no float16 arithmetic, so it computes in float32", target.name)


def proven(target: Target) -> Target:
    """The target with only those extensions whose code the tests have run."""
    return target.without(frozenset().union(*UNPROVEN))


def obstacle(target: Target) -> str | None:
    """Why this machine cannot run the target's code, if it cannot."""
    if target.architecture != host().architecture:
        return f"it is {target.architecture}, and this machine is {host().architecture}"
    needed = target.features | (_X86_V2 if target.architecture == "x86_64" else frozenset())
    missing = needed - host().features
    return f"this processor lacks {', '.join(sorted(missing))}" if missing else None
