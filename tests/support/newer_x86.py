"""Running the code for AVX-512 and VNNI on a processor that has only AVX2, since no emulator has them.

LLVM splits wide vectors by itself. Each intrinsic that AVX2 lacks gets a body here, from Intel's definition of it.
So this checks the kernels and their recipes, but not LLVM's choice of instructions.
"""

import re

from ulna.backends.cpu import llvm, targets

_HALVES = {
    "pmaddw.d.512": ("avx2.pmadd.wd", 2),
    "pmaddubs.w.512": ("avx2.pmadd.ub.sw", 2),
    "packssdw.512": ("avx2.packssdw", 2),
    "min.ps.512": ("avx.min.ps.256", 2),
    "max.ps.512": ("avx.max.ps.256", 2),
    "mask.cvtps2dq.512": ("avx.cvt.ps2dq.256", 1),
}
"""Those that do in each half what an older one does, and how many operands that takes. The rest are always neutral."""


def pretend(monkeypatch, name):
    """This machine now passes for the target of that name."""
    avx2, (triple, core, _) = targets.named("x86-64-v3").machine, llvm.host()
    machine, shared = llvm._new_machine, llvm._machine(*avx2)
    monkeypatch.setattr(llvm, "host", lambda: (triple, core, targets.named(name).features))
    monkeypatch.setattr(llvm, "_new_machine", lambda *_: machine(*avx2))
    monkeypatch.setattr(llvm, "_machine", lambda *_: shared)
    monkeypatch.setattr(llvm, "_tuned", lambda text, *_: _for_avx2(text))


def _for_avx2(text):
    declarations = set()

    def definition(match):
        returned, name, types = match[1], match[2], match[3].split(", ")
        operands = [f"{kind} %a{number}" for number, kind in enumerate(types)]
        if name in _HALVES:
            body = _in_halves(returned, operands, *_HALVES[name], declarations)
        else:
            body = _permutation() if name == "permvar.sf.512" else _dot(returned, name.split(".")[0])
        return "\n".join([f"define internal {returned} @{name}({', '.join(operands)}) {{", *body, "}"])

    text = re.sub(r"declare (<.*?>) @llvm\.x86\.avx512\.([\w.]+)\((.*)\)", definition, text)
    text = text.replace("@llvm.x86.avx512.", "@")
    return "\n".join([text, *(line for line in declarations if line not in text)])


def _lanes(kind):
    return int(re.match(r"<(\d+)", kind)[1])


def _half(kind):
    return re.sub(r"\d+", str(_lanes(kind) // 2), kind.partition(" %")[0], count=1)


def _shuffle(left, right, lanes):
    return f"shufflevector {left}, {right}, <{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


def _in_halves(returned, operands, older, count, declarations):
    operands, half = operands[:count], _half(returned)
    declarations.add(f"declare {half} @llvm.x86.{older}({', '.join(map(_half, operands))})")
    for side in range(2):
        for number, operand in enumerate(operands):
            lanes = _lanes(operand) // 2
            yield f"%h{side}{number} = {_shuffle(operand, operand, range(side * lanes, (side + 1) * lanes))}"
        halves = ", ".join(f"{_half(operand)} %h{side}{number}" for number, operand in enumerate(operands))
        yield f"%r{side} = call {half} @llvm.x86.{older}({halves})"
    yield f"%r = {_shuffle(f'{half} %r0', f'{half} %r1', range(_lanes(returned)))}"
    yield f"ret {returned} %r"


def _dot(sums, name):
    depth, extensions = {"vpdpbusd": (4, ("zext", "sext")), "vpdpwssd": (2, ("sext", "sext"))}[name]
    count = _lanes(sums) * depth
    narrow, wide = f"<{count} x i{32 // depth}>", f"<{count} x i32>"
    for number, extension in enumerate(extensions, 1):
        yield f"%n{number} = bitcast {sums} %a{number} to {narrow}"
        yield f"%w{number} = {extension} {narrow} %n{number} to {wide}"
    yield f"%p = mul {wide} %w1, %w2"
    for step in range(depth):
        yield f"%p{step} = {_shuffle(f'{wide} %p', f'{wide} %p', range(step, count, depth))}"
        yield f"%s{step + 1} = add {sums} {f'%s{step}' if step else '%a0'}, %p{step}"
    yield f"ret {sums} %s{depth}"


def _permutation():
    for lane in range(16):
        yield f"%i{lane} = extractelement <16 x i32> %a1, i32 {lane}"
        yield f"%j{lane} = and i32 %i{lane}, 15"
        yield f"%e{lane} = extractelement <16 x float> %a0, i32 %j{lane}"
        yield f"%r{lane + 1} = insertelement <16 x float> {f'%r{lane}' if lane else '%a0'}, float %e{lane}, i32 {lane}"
    yield "ret <16 x float> %r16"
