"""The 64-bit arithmetic for which LLVM calls libgcc on 32-bit Arm, so that an object needs only libc and libm."""

from __future__ import annotations

_TWO_TO_32 = "4294967296.0"


def _division(sign: str) -> str:
    """LLVM expands in place a division that is too wide for any library. Both results come back in registers."""
    extend = "sext" if sign == "s" else "zext"
    return f"""
  %dividend = {extend} i64 %left to i160
  %divisor = {extend} i64 %right to i160
  %wide = {sign}div i160 %dividend, %divisor
  %quotient = trunc i160 %wide to i64
  %whole = mul i64 %quotient, %right
  %remainder = sub i64 %left, %whole
  %first = insertvalue {{i64, i64}} poison, i64 %quotient, 0
  %both = insertvalue {{i64, i64}} %first, i64 %remainder, 1
  ret {{i64, i64}} %both"""


def _as_double(sign: str, number: str) -> str:
    """Into %double. Both halves convert exactly, so only their sum is rounded."""
    return f"""
  %shifted = lshr i64 {number}, 32
  %high = trunc i64 %shifted to i32
  %low = trunc i64 {number} to i32
  %upper = {sign}itofp i32 %high to double
  %lower = uitofp i32 %low to double
  %scaled = fmul double %upper, {_TWO_TO_32}
  %double = fadd double %scaled, %lower"""


def _to_double(sign: str) -> str:
    return f"{_as_double(sign, '%given')}\n  ret double %double"


def _to_float(sign: str) -> str:
    """A number too long for a double first folds its last 11 bits into the one above, so it is rounded only once."""
    return f"""
  %tail = and i64 %given, 2047
  %carry = add i64 %tail, 2047
  %sticky = or i64 %given, %carry
  %odd = and i64 %sticky, -2048
  %moved = add i64 %given, {2**53 if sign == "s" else 0}
  %fits = icmp ult i64 %moved, {2**54 if sign == "s" else 2**53}
  %exact = select i1 %fits, i64 %given, i64 %odd{_as_double(sign, "%exact")}
  %float = fptrunc double %double to float
  ret float %float"""


def _to_integer(real: str) -> str:
    """For both signednesses, since a number that does not fit may give anything."""
    return f"""
  %double = {"fpext" if real == "float" else "bitcast"} {real} %given to double
  %negative = fcmp olt double %double, 0.0
  %opposite = fneg double %double
  %magnitude = select i1 %negative, double %opposite, double %double
  %scaled = fdiv double %magnitude, {_TWO_TO_32}
  %high = fptoui double %scaled to i32
  %upper = uitofp i32 %high to double
  %taken = fmul double %upper, {_TWO_TO_32}
  %rest = fsub double %magnitude, %taken
  %low = fptoui double %rest to i32
  %long_high = zext i32 %high to i64
  %long_low = zext i32 %low to i64
  %shifted = shl i64 %long_high, 32
  %whole = or i64 %shifted, %long_low
  %negated = sub i64 0, %whole
  %result = select i1 %negative, i64 %negated, i64 %whole
  ret i64 %result"""


def definitions_for(code: bytes, linkage: str = "internal") -> str:
    """IR for the routines that an object names."""
    routines = []
    for prefix, sign in (("", "s"), ("u", "u")):
        routines += [
            (f"__aeabi_{prefix}ldivmod", "{i64, i64}", "i64 %left, i64 %right", _division(sign)),
            (f"__aeabi_{prefix}l2d", "double", "i64 %given", _to_double(sign)),
            (f"__aeabi_{prefix}l2f", "float", "i64 %given", _to_float(sign)),
            (f"__aeabi_d2{prefix}lz", "i64", "double %given", _to_integer("double")),
            (f"__aeabi_f2{prefix}lz", "i64", "float %given", _to_integer("float")),
        ]
    return "\n".join(
        f"define {linkage} arm_aapcscc {result} @{name}({parameters}) nounwind {{{body}\n}}"
        for name, result, parameters, body in routines
        if name.encode() in code
    )
