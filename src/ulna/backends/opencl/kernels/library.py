"""The scalar functions in OpenCL C that kernels call. They need neither float64 nor float16."""

from __future__ import annotations

from ulna.backends.opencl.devices import ARM_ACCUMULATING_DOT, ARM_DOT, KHRONOS_DOT, Device

FUNCTIONS = {
    # round((double)x * ratio) with ties away from zero, for a ratio of mantissa * 2^(exponent - 64).
    # The float64 product is rounded itself. That matters only where it lands on a tie from below, so it is
    # enough to add half of its last place before the final rounding.
    "round_product": """
int round_product(long x, ulong mantissa, int exponent) {
  ulong magnitude = abs(x);
  int dropped = max(11 - (int)clz(magnitude), 0);
  ulong low_bits = (1UL << dropped) - 1;
  magnitude = (magnitude + ((low_bits + ((magnitude >> dropped) & 1)) >> 1)) & ~low_bits;
  int zeros = (int)clz(magnitude);
  ulong product = mul_hi(magnitude << zeros, mantissa) >> 1;
  product += min(product >> 61, 2UL) << 8;
  int shift = zeros - exponent - 2;
  ulong halves = shift > 63 ? 0UL : product >> max(shift, 0);
  int rounded = (int)min((halves + 1) >> 1, 1UL << 30);
  return x < 0 ? -rounded : rounded;
}
""",
    # OpenCL's quotient may be 2.5 places off. One Newton step brings it next to the true one, and the exact
    # remainders of the two neighbours decide. Tiny operands are scaled so that those cannot underflow.
    "corrected_quotient": """
float corrected_quotient(float a, float b, float estimate) {
  if (!isnormal(estimate)) return estimate;
  float scale = fabs(a) < 0x1p-64f ? 0x1p64f : 1.0f;
  a *= scale;
  b *= scale;
  float q = estimate + fma(-estimate, b, a) / b;
  float rest = fma(-q, b, a);
  float other = as_float(as_int(q) + ((rest < 0) == (a < 0) ? 1 : -1));
  return fabs(fma(-other, b, a)) < fabs(rest) ? other : q;
}
""",
    # Likewise. A root r is the nearest if x lies between its products with its two neighbours.
    "corrected_root": """
float corrected_root(float x, float estimate) {
  if (!isnormal(estimate)) return estimate;
  bool is_tiny = x < 0x1p-64f;
  x *= is_tiny ? 0x1p64f : 1.0f;
  estimate *= is_tiny ? 0x1p32f : 1.0f;
  float r = estimate + fma(-estimate, estimate, x) / (2 * estimate);
  float below = as_float(as_int(r) - 1), above = as_float(as_int(r) + 1);
  r = fma(-r, below, x) <= 0 ? below : fma(-r, above, x) > 0 ? above : r;
  return r * (is_tiny ? 0x1p-32f : 1.0f);
}
""",
    "floor_divide": """
long floor_divide(long a, long b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
""",
}

_DOT_PRODUCTS = {
    ARM_ACCUMULATING_DOT: (ARM_ACCUMULATING_DOT, "arm_dot_acc(as_char4(a), as_char4(b), sum)"),
    ARM_DOT: (ARM_DOT, "arm_dot(as_char4(a), as_char4(b)) + sum"),
    KHRONOS_DOT: ("__opencl_c_integer_dot_product_input_4x8bit_packed", "dot_4x8packed_ss_int(a, b) + sum"),
}
"""For each extension, the macro that says that the compiler declares its function, and a call of that."""

# A sum, plus the dot product of two words of four signed bytes. A driver may list an extension and not declare it.
_DOT_ADD = """
#ifdef {macro}
#pragma OPENCL EXTENSION {extension} : enable
#endif
int dot_add(uint a, uint b, int sum) {{
#ifdef {macro}
  return {call};
#else
  int4 products = convert_int4(as_char4(a)) * convert_int4(as_char4(b));
  return products.x + products.y + products.z + products.w + sum;
#endif
}}
"""


def prelude(kernels: str, device: Device) -> str:
    """What must precede the text of some kernels."""
    extensions = ["cl_khr_fp64"] * device.float64 + ["cl_khr_fp16"] * device.float16
    pragmas = ["#pragma OPENCL FP_CONTRACT OFF", *(f"#pragma OPENCL EXTENSION {name} : enable" for name in extensions)]
    functions = dict(FUNCTIONS)
    if device.dot_product:
        macro, call = _DOT_PRODUCTS[device.dot_product]
        functions["dot_add"] = _DOT_ADD.format(extension=device.dot_product, macro=macro, call=call)
    return "\n".join([*pragmas, *(text for name, text in functions.items() if f"{name}(" in kernels), ""])
