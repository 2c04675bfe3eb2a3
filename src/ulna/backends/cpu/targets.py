"""The processors that code is generated for. A target is data; `recipes` has what differs in their code."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ulna import system
from ulna.backends.cpu import llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    """LLVM's name of the core whose pipeline the code is scheduled for."""
    features: frozenset[str]
    """LLVM's names of the extensions that the code may use."""

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def machine(self) -> tuple[str, str, str]:
        """As `llvm` takes it."""
        return self.triple, self.cpu, ",".join(f"+{feature}" for feature in sorted(self.features))


_X86_FEATURES = frozenset({"sse4.2", "popcnt", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt"})
_X86_TUNING = frozenset({"fast-variable-perlane-shuffle"})
_ARM_CAPABILITY_BITS = {"neon": 1, "dotprod": 20}


@functools.cache
def host() -> Target:
    triple, _, features = llvm.host()
    if triple.startswith("x86_64"):
        # A core's name would bring all of its extensions with it, even those that a hypervisor has turned off.
        return Target(triple, "x86-64", features & _X86_FEATURES | _X86_TUNING)
    if triple.startswith("aarch64"):
        capabilities, _ = system.hardware_capabilities()
        return Target(
            triple, "generic", frozenset(n for n, bit in _ARM_CAPABILITY_BITS.items() if capabilities >> bit & 1)
        )
    return Target(triple, "generic", frozenset())
