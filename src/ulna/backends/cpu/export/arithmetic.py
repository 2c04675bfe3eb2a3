"""The 64-bit arithmetic for which LLVM calls libgcc on 32-bit Arm, so that an object needs only libc and libm.

Each routine does its work in an integer too wide for any library, which LLVM then expands in place.
"""

from __future__ import annotations

_WIDE = "i160"


def _division(name: str, extend: str, divide: str) -> str:
    """The quotient and the remainder come back in four registers."""
    return f"""define internal arm_aapcscc {{i64, i64}} @{name}(i64 %left, i64 %right) nounwind {{
  %dividend = {extend} i64 %left to {_WIDE}
  %divisor = {extend} i64 %right to {_WIDE}
  %wide = {divide} {_WIDE} %dividend, %divisor
  %quotient = trunc {_WIDE} %wide to i64
  %whole = mul i64 %quotient, %right
  %remainder = sub i64 %left, %whole
  %first = insertvalue {{i64, i64}} poison, i64 %quotient, 0
  %both = insertvalue {{i64, i64}} %first, i64 %remainder, 1
  ret {{i64, i64}} %both
}}"""


def _conversion(name: str, source: str, into: str, out_of: str, result: str) -> str:
    return f"""define internal arm_aapcscc {result} @{name}({source} %given) nounwind {{
  %wide = {into} {source} %given to {_WIDE}
  %result = {out_of} {_WIDE} %wide to {result}
  ret {result} %result
}}"""


def _routines() -> dict[str, str]:
    routines = {}
    for prefix, sign, extend in (("", "s", "sext"), ("u", "u", "zext")):
        name = f"__aeabi_{prefix}ldivmod"
        routines[name] = _division(name, extend, f"{sign}div")
        for letter, real in (("f", "float"), ("d", "double")):
            name = f"__aeabi_{prefix}l2{letter}"
            routines[name] = _conversion(name, "i64", extend, f"{sign}itofp", real)
            name = f"__aeabi_{letter}2{prefix}lz"
            routines[name] = _conversion(name, real, f"fpto{sign}i", "trunc", "i64")
    return routines


def definitions_for(code: bytes) -> str:
    """IR for the routines that an object names."""
    return "\n".join(text for name, text in _routines().items() if name.encode() in code)
